"""What each command does. The unary calls and the stream share these."""

import functools
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import Error, ResourceExhaustedError
from tensord.ir.graph import Node, tensor_types
from tensord.ir.types import Name, Type, leaves, parse_name
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import values
from tensord.wire.framing import MAX_MESSAGE_BYTES, Attachments
from tensord.wire.graphs import decode_attributes, decode_nodes
from tensord_server.engine.engine import Engine
from tensord_server.engine.memory import Buffer, format_bytes
from tensord_server.sessions.graphs import Lowerings, tensors_of
from tensord_server.sessions.registry import Registry
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Value, Visitor

# These work on a durable session that is not in memory, or is too damaged to load.
NEED_NO_VARIABLES = ("close_session", "delete_session")
# A number in a list takes up to this many bytes.
_NUMBER_BYTES = 10


@dataclass(slots=True)
class Context:
    """Who sent a command, with what, and where its reply's tensors go."""

    tenant: str
    # The rest is empty for a unary call.
    client: str = ""
    attachments: Attachments | None = None
    received: Sequence[HostArray] = ()
    # Ends the reservation for `received`, once buffers are about to count for it.
    release_upload: Callable[[], None] | None = None
    mode: str = ""
    visitor: Visitor | None = None
    # The buffers behind the reply's attachments.
    keeps: tuple[Any, ...] = ()

    def inline(self, tensor: Buffer) -> bytes:
        """The tensor's elements, or nothing if it becomes the reply's next attachment."""
        if self.attachments is None:
            return to_bytes(tensor.host())
        if not (data := self.attachments.inline(tensor.host())):
            self.keeps = (tensor.share(), self.keeps)
        return data

    def elements(self, tensor: Buffer) -> dict[str, Any]:
        """The field of a Tensor that holds them."""
        if (data := self.inline(tensor)) or self.attachments is None or not tensor.type.size:
            return {"data": data}
        return {"attachment": len(self.attachments.arrays) - 1}


class Actions:
    """A method that takes a session runs as a job in that session's queue."""

    def __init__(self, registry: Registry, engine: Engine) -> None:
        self._registry, self._engine = registry, engine
        self._store = registry.durability.store
        self._lowerings = Lowerings(engine)

    def for_server(
        self, action: str, session: str
    ) -> Callable[[Context, Any], Coroutine[Any, Any, Any]] | None:
        """The method for an action that waits in no session's queue."""
        if action == "get_stats" and not session:
            return self.get_server_stats
        is_for_server = action in ("create_session", "list_sessions", "list_cache")
        return getattr(self, action) if is_for_server else None

    # The server

    async def create_session(
        self, context: Context, request: pb.CreateSessionRequest
    ) -> pb.CreateSessionResponse:
        ttl = request.ttl_seconds if request.HasField("ttl_seconds") else None
        session = await self._registry.open(
            context.tenant, request.name, request.parent, request.must_exist, ttl, request.compile
        )
        if context.client:
            self._registry.clients.visitor(session, context.client).opens += 1
        listing = functools.partial(
            self.list_variables, context, session, pb.ListVariablesRequest()
        )
        listed = await self._registry.in_turn(session, listing)
        return pb.CreateSessionResponse(session=session.id, variables=listed.variables)

    async def list_sessions(self, context: Context, _: object) -> pb.ListSessionsResponse:
        response = pb.ListSessionsResponse()
        sessions = self._registry.of_tenant(context.tenant)
        totals = {s.id: (len(s.types), s.variable_bytes) for s in sessions if s.is_resident}
        if unloaded := [session.id for session in sessions if session.id not in totals]:
            stored = await self._engine.in_thread(self._store.reader.totals, unloaded)
            totals |= zip(unloaded, stored, strict=True)
        for session in sessions:
            response.sessions.add(
                id=session.id,
                name=session.name,
                parent=session.parent,
                ttl_seconds=session.ttl,
                variables=totals[session.id][0],
                variable_bytes=totals[session.id][1],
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
        counters = {
            "sessions": len(sessions),
            "variable_bytes": sum(storage.nbytes for storage in storages),
            "commits": self._store.transactions,
            "cache_entries": len(self._engine.cache.entries),
        }
        return pb.GetStatsResponse(counters={**self._engine.cache.counters, **counters})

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
        if not session.name:
            await self._registry.end(session, "was closed")
        elif context.visitor is not None:
            self._registry.leave(session, context.visitor)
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
        session.write({parse_name(request.name): self._decode(context, request.value)})
        return pb.AssignVariableResponse()

    async def read_variable(
        self, context: Context, session: Session, request: pb.ReadVariableRequest
    ) -> pb.ReadVariableResponse:
        value = session.read(parse_name(request.name))
        _check_reply_size(context, [value.type], request.as_numbers)
        return pb.ReadVariableResponse(value=_encode(context, value, request.as_numbers))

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
        nodes, outputs = decode_nodes(request.graph.nodes), request.graph.outputs
        results = await self._run(
            context, session, nodes, outputs, request.inputs, request.as_numbers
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
            parse_name(x.variable) if x.HasField("variable") else self._decode(context, x.value)
            for x in operands
        ]
        runnable, types = await self._lowerings.get(session, tuple(nodes), tuple(outputs), inputs)
        _check_reply_size(context, types, as_numbers)
        results = iter(await session.run(self._engine, runnable, tensors_of(inputs), context.mode))
        return [_encode(context, Value.take(type_, results), as_numbers) for type_ in types]

    def _decode(self, context: Context, message: pb.Value) -> Value:
        type_, arrays = values.decode_value(message, context.received)
        memory = self._engine.memory
        if not context.received:
            memory.check(sum(array.nbytes for array in arrays), type_)
        return Value(
            type_, [Buffer.of(t, x, memory) for t, x in zip(leaves(type_), arrays, strict=True)]
        )


def _encode(context: Context, value: Value, as_numbers: bool) -> pb.Value:
    if as_numbers:
        return values.encode_value(value.type, (values.as_numbers(x.host()) for x in value.tensors))
    return values.encode_value(value.type, map(context.elements, value.tensors))


def _check_reply_size(context: Context, types: Sequence[Type], as_numbers: bool) -> None:
    """Call it before the step: an error afterwards would hide that it had applied."""
    if context.attachments is None or as_numbers:
        tensors = tensor_types(types)
        size = sum(max(t.nbytes, t.size * _NUMBER_BYTES * as_numbers) for t in tensors)
        if size > MAX_MESSAGE_BYTES:
            raise ResourceExhaustedError(
                f"the reply would take {format_bytes(size)}, above a message's limit "
                f"of {format_bytes(MAX_MESSAGE_BYTES)}; the Execute stream has none"
            )
