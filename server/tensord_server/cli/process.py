"""The server as a process: its event loop, its signals and its log."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading

import uvloop

from tensord_server.engine.memory import format_bytes
from tensord_server.rpc.server import Settings, serving

_log = logging.getLogger("tensord")
# XLA's compiler recurses along chains of ops.
_THREAD_STACK_BYTES = 256 << 20


def run_until_stopped(settings: Settings, *, supervised: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    threading.stack_size(_THREAD_STACK_BYTES)
    uvloop.run(_serve(settings, supervised))
    logging.shutdown()
    # All that matters is finished. A normal exit would wait for any compile under way.
    os._exit(0)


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
