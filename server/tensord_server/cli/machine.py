"""What this process may use of the machine: a container's limits, or else all of it."""

import contextlib
import math
import os
import re
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def cpus(cgroup: Path = _CGROUP) -> int:
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(n) for file in files for n in (cgroup / file).read_text().split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def memory(cgroup: Path = _CGROUP) -> int:
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            size = min(size, int((cgroup / limit).read_text()))
    return size


def parse_size(text: str) -> int:
    """Bytes, from text such as "8GiB", "512Mi" or "1.5 GB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if match is None or float(match[1]) == 0:
        raise ValueError(f"{text!r} is no size; write it like 512MiB or 8GiB")
    number, unit, binary = match.groups("")
    return int(float(number) * (1024 if binary else 1000) ** _UNITS[unit])
