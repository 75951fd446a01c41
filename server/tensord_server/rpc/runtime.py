"""The Runtime service."""

import secrets

import grpc

from tensord_server.engine.engine import Engine
from tensord_server.rpc.actions import Actions
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.commands import Commands
from tensord_server.rpc.execute import Stream
from tensord_server.rpc.gate import Ending, Gate, Rpc, headers_of
from tensord_server.rpc.unary import SERVICE, UnaryCalls
from tensord_server.rpc.wires import GrpcWire
from tensord_server.serving.library import Library
from tensord_server.sessions.registry import Registry


class Runtime:
    def __init__(self, registry: Registry, engine: Engine, library: Library, gate: Gate) -> None:
        self._registry, self._engine, self._gate = registry, engine, gate
        actions = Actions(registry, engine, library)
        self._unary = UnaryCalls(actions, registry, engine, gate)
        self._commands = Commands(actions, registry, engine)

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = self._unary.handlers()
        handlers["Execute"] = self._gate.stream("execute", self._execute)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )

    async def _execute(self, rpc: Rpc, caller: Caller, ending: Ending) -> None:
        headers = headers_of(rpc)
        client = f"{caller.tenant} {headers.get('tensord-client') or secrets.token_hex(16)}"
        demand = self._engine.demand(caller.tenant)
        stream = Stream(GrpcWire(rpc), headers, caller, client, self._commands, demand)
        self._registry.clients.connected(client)
        try:
            await stream.serve(ending)
        except grpc.aio.BaseError:
            pass  # The client went away.
        finally:
            self._registry.clients.disconnected(client)
