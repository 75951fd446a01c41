"""The Runtime service."""

import contextlib
import functools
import secrets
from collections.abc import Mapping

import grpc

from tensord.ir.errors import Error
from tensord.v1 import runtime_pb2 as pb
from tensord_server.engine.engine import Engine
from tensord_server.rpc.actions import Actions
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.commands import Commands
from tensord_server.rpc.execute import Stream
from tensord_server.rpc.gate import Ending, Gate, Rpc, add_service, headers_of
from tensord_server.rpc.lookups import ReplicaCommands
from tensord_server.rpc.shortcut import Shortcuts
from tensord_server.rpc.span import Span
from tensord_server.rpc.unary import SERVICE, UnaryCalls, parse
from tensord_server.rpc.wires import GrpcWire, Wire
from tensord_server.serving.library import Library
from tensord_server.sessions.registry import Registry


class Runtime:
    def __init__(self, registry: Registry, engine: Engine, library: Library, gate: Gate) -> None:
        self._registry, self._engine, self._gate = registry, engine, gate
        actions = Actions(registry, engine, library)
        self._unary = UnaryCalls(actions, registry, engine, gate)
        commands = ReplicaCommands if registry.replica else Commands
        self._commands = commands(actions, registry, engine)
        self.shortcuts = Shortcuts(self._take_shortcut)

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = self._unary.handlers()
        handlers["Execute"] = self._gate.stream("execute", self._execute)
        handlers["OpenShortcut"] = self._gate.unary("unary", "open_shortcut", self._open_shortcut)
        add_service(server, SERVICE.full_name, handlers)

    async def _execute(self, rpc: Rpc, caller: Caller, ending: Ending) -> None:
        with contextlib.suppress(grpc.aio.BaseError):  # The client went away.
            await self._serve(GrpcWire(rpc), headers_of(rpc), caller, ending)

    async def _open_shortcut(self, rpc: Rpc, _: Span, data: bytes) -> bytes:
        request: pb.OpenShortcutRequest = parse(pb.OpenShortcutRequest, data)
        return self.shortcuts.offer(request.address, headers_of(rpc)).SerializeToString()

    async def _take_shortcut(self, wire: Wire, headers: Mapping[str, str]) -> Error | None:
        serve = functools.partial(self._serve, wire, headers)
        return await self._gate.pass_stream("execute", headers, "a shortcut", serve)

    async def _serve(
        self, wire: Wire, headers: Mapping[str, str], caller: Caller, ending: Ending
    ) -> None:
        client = f"{caller.tenant} {headers.get('tensord-client') or secrets.token_hex(16)}"
        demand = self._engine.demand(caller.tenant)
        stream = Stream(wire, headers, caller, client, self._commands, demand)
        self._registry.clients.connected(client)
        try:
            await stream.serve(ending)
        finally:
            self._registry.clients.disconnected(client)
