"""scikit-learn and SciPy run on tensors through their Array API support."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["never", "strict"])
def test_estimators_and_statistics_give_their_numpy_results(mode):
    command = [sys.executable, "-P", Path(__file__).with_name("libraries.py"), mode]
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.stdout == "9 agree\n", finished.stderr
