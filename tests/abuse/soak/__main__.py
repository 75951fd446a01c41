"""`make soak`."""

import argparse
import sys
import tempfile
from pathlib import Path

from abuse.soak.run import soak

parser = argparse.ArgumentParser("make soak", description="Keeps one server busy, and watches it.")
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--clients", type=int, default=200)
parser.add_argument("--pause", type=float, default=3, help="a client's mean rest, in seconds")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory(prefix="tensord-soak-") as folder:
    report = soak(Path(folder), arguments.minutes * 60, arguments.clients, arguments.pause)
for name, count in report.done.items():
    print(f"{name:22}{count:9,}")
print(f"{sum(report.done.values()):,} activities, all right; {report.kills} processes killed")
for name, levels in report.levels.items():
    spread = max(levels) / min(levels) - 1
    print(f"{name:14}{''.join(f'{level:8.0f}' for level in levels)}   within {spread:.1%}")
sys.exit(f"not level: {', '.join(report.uneven)}" if report.uneven else 0)
