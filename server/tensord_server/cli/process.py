"""The server as a process: its event loop, its signals and its log."""

import asyncio
import ctypes
import gc
import logging
import os
import platform
import signal
import sys
import threading

import uvloop

from tensord_server.rpc.server import Settings, serving
from tensord_server.sizes import format_bytes

_log = logging.getLogger("tensord")
# XLA's compiler recurses along chains of ops.
_THREAD_STACK_BYTES = 256 << 20


def run_until_stopped(settings: Settings, *, supervised: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    threading.stack_size(_THREAD_STACK_BYTES)
    _keep_freed_memory()
    uvloop.run(_serve(settings, supervised))
    logging.shutdown()
    # All that matters is finished. A normal exit would wait for any compile under way.
    os._exit(0)


def _keep_freed_memory() -> None:
    """Sets glibc's thresholds to the most that it would reach by itself.

    Else a step with a few large intermediates gets fresh pages from the kernel on every run, which
    can take several times as long as its arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 64 << 20)


async def _serve(settings: Settings, supervised: bool) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with serving(settings) as addresses:
        # The libraries' many objects never die, so spare each collection from walking them.
        gc.freeze()
        _log.info(
            "serving gRPC on %s and health on http://%s/readyz, with %s of memory; "
            "try `tensord health %s`",
            addresses.grpc,
            addresses.http,
            format_bytes(settings.max_memory),
            addresses.grpc,
        )
        if supervised:
            print(addresses.grpc, flush=True)
            loop.add_reader(sys.stdin, stop.set)
        await stop.wait()
        if supervised:
            loop.remove_reader(sys.stdin)
        _log.info("stopping once the steps under way have finished")
