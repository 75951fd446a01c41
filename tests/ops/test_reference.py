"""The op reference is generated from the code."""

import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "op_reference.py"


def test_the_op_reference_is_current():
    script = runpy.run_path(str(SCRIPT))
    assert script["PAGE"].read_text() == script["page"](), "run python scripts/op_reference.py"
