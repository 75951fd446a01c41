"""Runs a target for many inputs, and reports what broke."""

import json
import subprocess
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from abuse.fuzz.dice import Dice
from abuse.fuzz.subject import CAP_BYTES, CAP_SECONDS

_ROUNDS_A_SWEEP = 100
_MAX_FINDINGS = 20


class Report(NamedTuple):
    outcomes: Counter[str]
    findings: list[str]


def through_server(target, subject, inputs, seed=0):
    """Plays rounds with one seed after another. The server starts again after a finding."""
    outcomes, findings = Counter(), []
    while outcomes.total() < inputs and len(findings) < _MAX_FINDINGS:
        try:
            outcomes.update(target(Dice(seed), subject))
            if seed % _ROUNDS_A_SWEEP == 0 or outcomes.total() >= inputs:
                subject.check_memory()
        except Exception:
            outcomes["finding"] += 1
            problem = traceback.format_exc(-1)
            findings.append(f"{target.__name__} with seed {seed}: {problem}{subject.autopsy()}")
            print(findings[-1], file=sys.stderr, flush=True)
            subject.restart()
        seed += 1
    return Report(outcomes, findings)


def guided_by_coverage(target, inputs, seed, crashes: Path):
    """In a process of its own, which libFuzzer ends at the first finding."""
    crashes.mkdir(parents=True, exist_ok=True)
    flags = {
        "seed": seed + 1,  # With 0 it would pick one.
        "timeout": CAP_SECONDS,
        "rss_limit_mb": CAP_BYTES >> 20,
        "max_len": 512,
        "len_control": 0,
        "artifact_prefix": crashes / f"{target.__name__}-",
    }
    command = [sys.executable, "-m", "abuse.fuzz.guided", target.__name__, str(inputs)]
    command += [f"-{name}={setting}" for name, setting in flags.items()]
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if ended.returncode == 0:
        return Report(Counter(json.loads(ended.stdout.splitlines()[-1])), [])
    finding = f"{target.__name__}: {ended.stderr[-2000:]}{ended.stdout[-4000:]}"
    print(finding, file=sys.stderr, flush=True)
    return Report(Counter(finding=1), [finding])
