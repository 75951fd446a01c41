"""Neither side holds a second copy of a large tensor on its way."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

import tensord as td
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Result, Target


def ones(size: int) -> np.ndarray:
    # Not zeros, whose pages are never resident.
    return np.ones(size // 4, np.float32)


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def measure_peaks(client: td.Client, size: int) -> dict[str, int]:
    """Each side's peak over its idle memory. The tensor itself counts, so `size` is the floor."""
    this = psutil.Process()
    sides = {"client": [this], "server": this.children(recursive=True)}

    def take_peaks() -> dict[str, int]:
        peaks = {side: sum(peak_bytes(p.pid) for p in group) for side, group in sides.items()}
        for process in sides["client"] + sides["server"]:
            reset_peak(process.pid)
        return peaks

    with client.session() as s:
        # What the first transfer imports and starts belongs to the baseline.
        s["small"] = ones(1 << 20)
        s["small"].numpy()
        take_peaks()
        idle = take_peaks()
        s["large"] = ones(size)
        assigning = take_peaks()
        value = s["large"].numpy()
        reading = take_peaks()
    assert value.nbytes == size
    assert value.min() == value.max() == 1
    phases = {"assigning": assigning, "reading": reading}
    return {f"{side} {name}": phases[name][side] - idle[side] for name in phases for side in sides}


def peak(bench: Bench) -> Iterator[Result]:
    size = 128 << 20 if bench.quick else 1 << 30
    for measure, used in bench.run_fresh("tensord", measure_peaks, size=size).items():
        source = f"{used >> 20:,} MiB / {size >> 20:,} MiB"
        yield Result(f"Peak of the {measure} / size", used / size, Target("under", 1.3), source)


ROWS = {"peak": peak}
