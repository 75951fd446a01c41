"""The performance page, whose figures stand between pairs of comments such as `<!-- peers -->`."""

import os
import platform
import re
from pathlib import Path

from benchmarks.harness.worker import ROOT

PAGE = ROOT / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")


def _block(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)


def has_block(name: str) -> bool:
    return _block(name).search(PAGE.read_text()) is not None


def rewrite(name: str, markdown: str) -> None:
    PAGE.write_text(_block(name).sub(lambda _: f"\n{markdown}\n\n", PAGE.read_text()))


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    cores = len(os.sched_getaffinity(0))
    return f"Measured on {cores} cores ({processor}) with Python {platform.python_version()}."
