"""What a server holds, by its own account and by the system's."""

import re
import time
import urllib.request
from pathlib import Path

import psutil

from servers import PATIENCE_SECONDS


def of_process(server):
    process = psutil.Process(server.process.pid)
    memory = process.memory_info()
    return {
        # Without the pages of its libraries, which the system takes and gives back as it likes.
        "private MiB": (memory.rss - memory.shared) >> 20,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10


def accounted_bytes(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{server.http_address}/metrics", timeout=PATIENCE_SECONDS) as reply:
        return int(float(re.search(rb"\ntensord_memory_bytes (\S+)", reply.read())[1]))


def check_accounted_bytes(server, expected):
    """A stream's end may reach the server a little after it has reached its client."""
    deadline = time.monotonic() + 10
    while left := accounted_bytes(server) - expected:
        assert time.monotonic() < deadline, f"{left} bytes are counted with no session left"
        time.sleep(0.02)
