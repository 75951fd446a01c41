"""`make fuzz`."""

import argparse
import contextlib
import functools
import math
import sys
import tempfile
import time
from pathlib import Path

from abuse.fuzz import campaign, decoders, served
from abuse.fuzz.subject import Subject

TARGETS = {target.__name__: target for target in (*decoders.TARGETS, *served.TARGETS)}

parser = argparse.ArgumentParser("make fuzz", description="Fuzzes the decoders and a real server.")
parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
parser.add_argument("--scale", type=float, default=1, help="multiplies the number of inputs")
parser.add_argument("--seed", type=int, default=0, help="that of a finding makes it come first")
arguments = parser.parse_args()
if unknown := set(arguments.targets) - TARGETS.keys():
    parser.error(f"there is no target {min(unknown)}")

total = findings = 0
with contextlib.ExitStack() as stack:

    @functools.cache
    def subject():
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensord-fuzz-"))
        return stack.enter_context(Subject(Path(folder)))

    for name in arguments.targets or TARGETS:
        target, start = TARGETS[name], time.monotonic()
        inputs = math.ceil((decoders.TARGETS | served.TARGETS)[target] * arguments.scale)
        if target in served.TARGETS:
            report = campaign.through_server(target, subject(), inputs, arguments.seed)
        else:
            report = campaign.guided_by_coverage(target, inputs, arguments.seed, Path("build/fuzz"))
        count, seconds = report.outcomes.total(), time.monotonic() - start
        outcomes = ", ".join(f"{n:,} {outcome}" for outcome, n in report.outcomes.most_common())
        print(f"{name:20}{count:9,} in {seconds:4.0f} s: {outcomes}", flush=True)
        total, findings = total + count, findings + len(report.findings)
print(f"{total:,} inputs, {findings} findings")
sys.exit(bool(findings))
