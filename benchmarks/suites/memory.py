"""Large tensors move fast, and neither side holds a second copy on the way."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import tensord as td
from benchmarks.contenders import Call
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, duration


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


@contextmanager
def transfer(client: td.Client, size: int, direction: str) -> Iterator[Call]:
    value = ones(size)
    with client.session() as s:

        def up() -> None:
            s["value"] = value

        def down() -> np.ndarray:
            return s["value"].numpy()

        up()
        np.testing.assert_array_equal(down(), value)
        yield {"up": up, "down": down}[direction]


def peak(bench: Bench) -> Iterator[Result]:
    size = 128 << 20 if bench.quick else 1 << 30
    for measure, used in bench.run_fresh("tensord", measure_peaks, size=size).items():
        source = f"{used >> 20:,} MiB / {size >> 20:,} MiB"
        yield Result(f"peak of {measure} / size", used / size, Target("under", 1.3), source)


def bandwidth(bench: Bench) -> Iterator[Result]:
    size = 64 << 20
    cases = {way: Case("tensord", transfer, size=size, direction=way) for way in ("up", "down")}
    for way, seconds in bench.time(cases).items():
        source = f"{size >> 20} MiB / {duration(seconds)}"
        yield Result(way, size / seconds / 1e9, source=source, unit=" GB/s")


ROWS = {"peak": peak, "bandwidth": bandwidth}
