"""What each command does. The unary calls and the stream share these."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from tensord.ir.errors import Error
from tensord.ir.graph import Node
from tensord.ir.types import Name, parse_name
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import values
from tensord.wire.graphs import decode_attributes, decode_nodes
from tensord_server.engine.engine import Engine
from tensord_server.rpc.context import Context
from tensord_server.rpc.model_actions import ModelActions
from tensord_server.serving.library import Library
from tensord_server.sessions.graphs import Lowerings, tensors_of
from tensord_server.sessions.registry import Opening, Registry
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Value
from tensord_server.telemetry.metrics import EVENTS

# These work on a durable session that is not in memory, or is too damaged to load.
NEED_NO_VARIABLES = ("close_session", "delete_session")
# These compute, so they are refused under overload.
STEPS = frozenset(["call", "run", "run_op", "call_model"])
_FOR_SERVER = {
    "create_session",
    "list_sessions",
    "list_cache",
    "list_models",
    "load_model",
    "unload_model",
    "publish",
}
# Sessions can be many, and listing them must not hold up the event loop.
_LISTED_A_TURN = 512
# A graph up to this size is decoded on the event loop.
_QUICK_GRAPH_BYTES = 16 << 10
# The methods for actions that may also come without a session.
_ALONE = {"get_stats": "get_server_stats", "run": "run_alone", "call_model": "call_model_alone"}


class Actions(ModelActions):
    """A method that takes a session runs as a job in that session's queue."""

    def __init__(self, registry: Registry, engine: Engine, library: Library) -> None:
        super().__init__(engine, library)
        self._registry = registry
        self._lowerings = Lowerings(engine)

    def for_server(
        self, action: str, session: str
    ) -> Callable[[Context, Any], Coroutine[Any, Any, Any]] | None:
        """The method for an action that waits in no session's queue."""
        method = action if action in _FOR_SERVER else None if session else _ALONE.get(action)
        return None if method is None else getattr(self, method)

    def is_ready(self, tenant: str, action: str, request: Any, sessions: Sequence[str]) -> bool:
        """Whether the sessions and the model that a command names need no `get_ready`."""
        for reference in sessions:
            if self._registry.is_missing(tenant, reference):
                return False
        return self.renewal(tenant, action, request) is None

    async def get_ready(
        self, tenant: str, action: str, request: Any, sessions: Sequence[str]
    ) -> None:
        if (renewal := self.renewal(tenant, action, request)) is not None:
            await renewal
        for reference in sessions:
            await self._registry.fetch(tenant, reference)

    # The server

    async def create_session(
        self, context: Context, request: pb.CreateSessionRequest
    ) -> pb.CreateSessionResponse:
        if request.parent:
            context.demand.memory.check_overdraft("the fork")
        ttl = request.ttl_seconds if request.HasField("ttl_seconds") else None
        opening = Opening(
            request.name, request.parent, request.must_exist, ttl, request.compile, request.route
        )
        session = await self._registry.open(context.tenant, opening)
        if context.client:
            is_new = context.client not in session.visitors
            visitor = self._registry.clients.visitor(session, context.client)
            visitor.opens += 1
            visitor.is_guest = visitor.is_guest or (is_new and bool(request.name))
        variables = await self._registry.read(session, lambda: values.encode_types(session.types))
        return pb.CreateSessionResponse(session=session.id, variables=variables)

    async def list_sessions(self, context: Context, _: object) -> pb.ListSessionsResponse:
        response = pb.ListSessionsResponse()
        for description, totals, session in await self._registry.listing(context.tenant):
            if len(response.sessions) % _LISTED_A_TURN == 0:
                await asyncio.sleep(0)
            response.sessions.add(
                id=description.id,
                name=description.name,
                parent=description.parent,
                ttl_seconds=description.ttl,
                created=description.created,
                variables=totals.variables,
                variable_bytes=totals.variable_bytes,
                counters={**session.counters, "queued": len(session.queue)} if session else {},
            )
        return response

    async def list_cache(self, context: Context, _: object) -> pb.ListCacheResponse:
        response = pb.ListCacheResponse()
        for entry in reversed(self._engine.cache.entries.values()):
            if entry.tenant == context.tenant:
                response.entries.add(
                    key=entry.signature.key,
                    program=entry.signature.name,
                    signature=str(entry.signature),
                    hits=entry.hits,
                    tier=entry.tier,
                    compile_seconds=entry.compile_seconds,
                    from_disk=entry.from_disk,
                    miss=entry.miss,
                )
        return response

    async def get_server_stats(self, context: Context, _: object) -> pb.GetStatsResponse:
        sessions = self._registry.of_tenant(context.tenant)
        storages = {tensor.storage for session in sessions for tensor in session.tensors()}
        cache = self._engine.cache
        counters = {
            "sessions": len(sessions),
            "variable_bytes": sum(storage.nbytes for storage in storages),
            "commits": EVENTS[context.tenant]["commits"],
            "cache_entries": sum(e.tenant == context.tenant for e in cache.entries.values()),
        }
        return pb.GetStatsResponse(counters={**EVENTS[context.tenant], **counters})

    # Sessions

    async def get_stats(self, context: Context, session: Session, _: object) -> pb.GetStatsResponse:
        counters = {
            "runs": session.counters["interpreted_runs"] + session.counters["compiled_runs"],
            "variable_bytes": session.variable_bytes,
            "handles": sum(len(visitor.handles) for visitor in session.visitors.values()),
        }
        return pb.GetStatsResponse(counters={**session.counters, **counters})

    async def close_session(
        self, context: Context, session: Session, _: object
    ) -> pb.CloseSessionResponse:
        visitor = context.visitor
        if visitor is not None and (session.name or visitor.is_guest or visitor.opens > 1):
            self._registry.leave(session, visitor)
        elif not session.name:
            await self._registry.end(session, "was closed")
        return pb.CloseSessionResponse()

    async def delete_session(
        self, context: Context, session: Session, _: object
    ) -> pb.DeleteSessionResponse:
        await self._registry.end(session, "was deleted")
        return pb.DeleteSessionResponse()

    # Variables

    async def assign_variable(
        self, context: Context, session: Session, request: pb.AssignVariableRequest
    ) -> pb.AssignVariableResponse:
        session.write({parse_name(request.name): context.decode(request.value)})
        return pb.AssignVariableResponse()

    async def read_variable(
        self, context: Context, session: Session, request: pb.ReadVariableRequest
    ) -> pb.ReadVariableResponse:
        value = session.read(parse_name(request.name))
        context.check_reply_size([value.type], request.as_numbers)
        return pb.ReadVariableResponse(value=context.encode(value, request.as_numbers))

    async def delete_variable(
        self, context: Context, session: Session, request: pb.DeleteVariableRequest
    ) -> pb.DeleteVariableResponse:
        session.write({}, [parse_name(request.name)])
        return pb.DeleteVariableResponse()

    async def list_variables(
        self, context: Context, session: Session, request: pb.ListVariablesRequest
    ) -> pb.ListVariablesResponse:
        types = session.types
        if request.names:
            types = {name: types[name] for name in map(parse_name, request.names) if name in types}
        return pb.ListVariablesResponse(variables=values.encode_types(types))

    # Running

    async def run_op(
        self, context: Context, session: Session, request: pb.RunOpRequest
    ) -> pb.RunOpResponse:
        result = len(request.operands)
        nodes = [Node(request.op, tuple(range(result)), decode_attributes(request.attributes))]
        outputs = [result]
        if request.HasField("assign_to"):
            nodes.append(Node("assign_variable", (outputs.pop(),), (("name", request.assign_to),)))
        try:
            results = await self._run(
                context, session, nodes, outputs, request.operands, request.as_numbers
            )
        except Error as error:
            raise type(error)(error.message.removeprefix("node 0: ")) from None
        return pb.RunOpResponse(value=results[0] if results else None)

    async def run(
        self, context: Context, session: Session, request: pb.RunRequest
    ) -> pb.RunResponse:
        if request.model:
            return await self.run_model(context, session, request)
        graph = request.graph
        if graph.ByteSize() <= _QUICK_GRAPH_BYTES:
            nodes = decode_nodes(graph.nodes)
        else:
            nodes = await self._engine.in_thread(decode_nodes, graph.nodes, tenant=context.tenant)
        results = await self._run(
            context, session, nodes, graph.outputs, request.inputs, request.as_numbers
        )
        return pb.RunResponse(outputs=results)

    async def _run(
        self,
        context: Context,
        session: Session,
        nodes: Sequence[Node],
        outputs: Sequence[int],
        operands: Sequence[pb.Operand],
        as_numbers: bool,
    ) -> list[pb.Value]:
        inputs: list[Value | Name] = [
            parse_name(x.variable) if x.HasField("variable") else context.decode(x.value)
            for x in operands
        ]
        runnable, types = await self._lowerings.get(session, tuple(nodes), tuple(outputs), inputs)
        context.check_reply_size(types, as_numbers)
        results = iter(
            await session.run(
                self._engine, runnable, tensors_of(inputs), context.mode, context.demand
            )
        )
        return [
            context.encode(Value.take(type_, results, context.demand.memory), as_numbers)
            for type_ in types
        ]
