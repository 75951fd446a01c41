"""The server as a process: its threads, its signals and its event loop.

Its imports wait until they are needed, since what it sets must be in place before they load.
"""

import contextlib
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING

from tensord_server.sizes import format_bytes

if TYPE_CHECKING:
    from tensord_server.rpc.settings import Settings

# XLA's compiler recurses along chains of ops.
_THREAD_STACK_BYTES = 256 << 20
# The event loop waits this long for each interpreted step that wants the GIL, after every system
# call. Python's default is ten times as much.
_SWITCH_SECONDS = 0.0005
_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT

_log = logging.getLogger(__name__)


def exit_on_signals(reloads: bool) -> None:
    """Until it serves, it has nothing to finish. Without a handler, process 1 would ignore them."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    if reloads:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def budget_threads(cpus: int) -> None:
    """Left alone, each library sizes its pool by the host's cores rather than the container's."""
    # OpenBLAS and MKL both fall back on the first, and XLA reads the second.
    for name in ("OMP_NUM_THREADS", "PJRT_NPROC"):
        os.environ.setdefault(name, str(cpus))
    # Else OpenBLAS's idle threads spin on cores that gRPC needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")


def run_until_stopped(settings: "Settings", *, supervised: bool) -> None:
    import threading

    import uvloop

    threading.stack_size(_THREAD_STACK_BYTES)
    sys.setswitchinterval(_SWITCH_SECONDS)
    _allow_connections()
    _tune_malloc(settings.cpus)
    uvloop.run(_serve(settings, supervised))
    logging.shutdown()
    # All that matters is finished. A normal exit would wait for any compile under way.
    os._exit(0)


def _allow_connections() -> None:
    """A client takes one descriptor, or two with its shortcut, and a usual limit is 1,024."""
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS calls it unlimited, and refuses that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _tune_malloc(cpus: int) -> None:
    import ctypes
    import platform

    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        libc = ctypes.CDLL(None)
        # The most that glibc would reach by itself. Else a step with a few large intermediates
        # gets fresh pages on every run, which can take several times as long as its arithmetic.
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 64 << 20)
        # Its own default, but by the container's cores. Each arena keeps freed memory.
        libc.mallopt(arena_max, 8 * cpus)


async def _serve(settings: "Settings", supervised: bool) -> None:
    import asyncio
    import gc

    from tensord_server.rpc.listener import Listener
    from tensord_server.telemetry.logs import announce

    listener = Listener(settings)
    # Only now, since JAX takes a second to load.
    from tensord_server.rpc.server import serving

    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def reload() -> None:
        for files in listener.watched:
            files.reload_now()

    async with serving(settings, listener):
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
        if listener.watched:
            loop.add_signal_handler(signal.SIGHUP, reload)
        # The libraries' many objects never die, so spare each collection from walking them.
        gc.freeze()
        announce(
            f"serving gRPC on {listener.address}, and http://{listener.http_address}/readyz and "
            f"/metrics; try `tensord top --address {_nearby(listener.address)}`",
            memory=format_bytes(settings.max_memory),
            cpus=settings.cpus,
            tokens="required" if settings.token_file else "none",
            tls="mutual" if settings.tls_client_ca else "on" if settings.tls_cert else "off",
            data=settings.data,
        )
        if supervised:
            print(listener.address, flush=True)
            loop.add_reader(sys.stdin, stop.set)
        await stop.wait()
        if supervised:
            loop.remove_reader(sys.stdin)
        _log.info("stopping once the steps under way have finished")
    listener.close()


def _nearby(address: str) -> str:
    """An address to call from this machine."""
    host, _, port = address.rpartition(":")
    return f"localhost:{port}" if host in ("0.0.0.0", "[::]") else address
