"""The Runtime service."""

import asyncio
import secrets
from typing import Any

import grpc

from tensord_server.engine.engine import Engine
from tensord_server.rpc.actions import Actions
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.commands import Commands
from tensord_server.rpc.execute import Stream
from tensord_server.rpc.gate import Ending, Gate, Rpc
from tensord_server.rpc.unary import SERVICE, UnaryCalls
from tensord_server.serving.library import Library
from tensord_server.sessions.registry import Registry


class Runtime:
    def __init__(self, registry: Registry, engine: Engine, library: Library, gate: Gate) -> None:
        self._registry, self._engine, self._gate = registry, engine, gate
        actions = Actions(registry, engine, library)
        self._unary = UnaryCalls(actions, registry, gate)
        self._commands = Commands(actions, registry, engine)

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = self._unary.handlers()
        handlers["Execute"] = self._gate.stream("execute", self._execute)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )

    async def _execute(self, rpc: Rpc, caller: Caller, ending: Ending) -> None:
        name = dict(rpc.invocation_metadata() or ()).get("tensord-client")
        client = f"{caller.tenant} {name or secrets.token_hex(16)!s}"
        stream = Stream(rpc, caller, client, self._commands, self._engine.memory)
        self._registry.clients.connected(client)
        reading = asyncio.ensure_future(stream.read_commands())
        try:
            ends: list[asyncio.Future[Any]] = [reading, ending]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            stream.is_accepting = False
            await stream.wait_until_unanswered(0)
            if not reading.done():
                raise ending.result()
            reading.result()
        except grpc.aio.BaseError:
            pass  # The client went away.
        finally:
            reading.cancel()
            self._registry.clients.disconnected(client)
