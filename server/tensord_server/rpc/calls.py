"""Calls of programs that a stream has defined: the Python client's usual command."""

import asyncio
import functools
from collections import defaultdict

from tensord.ir.errors import (
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    StaleError,
)
from tensord.ir.types import parse_name
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import MAX_DEFINED_WEIGHT, decode_program
from tensord.wire.values import decode_payload
from tensord_server.engine.engine import Engine, Runnable
from tensord_server.engine.memory import Buffer
from tensord_server.rpc.actions import Context
from tensord_server.sessions.registry import Registry, in_turn
from tensord_server.sessions.session import Session, Visitor

# A program up to this size is decoded on the event loop.
_QUICK_BYTES = 4096
# As in `Program.weight`.
_BYTES_A_WEIGHT = 512


class Definition:
    """A program as it arrived. It is checked at its first call, whose error it then is."""

    def __init__(self, message: pb.Program) -> None:
        # As bytes: the parsed form would keep alive the whole message that it came in.
        self._data = message.SerializeToString()
        self.weight = 1 + max(len(message.graph.nodes), len(self._data) // _BYTES_A_WEIGHT)
        self.runnable: Runnable | None = None

    async def load(self, engine: Engine, tenant: str) -> Runnable:
        data = self._data

        def prepare() -> Runnable:
            return Runnable(decode_program(pb.Program.FromString(data)), tenant)

        self.runnable = prepare() if len(data) <= _QUICK_BYTES else await engine.in_thread(prepare)
        self._data = b""
        return self.runnable


class Definitions:
    """The programs of one stream."""

    def __init__(self) -> None:
        self._by_id: dict[int, Definition] = {}
        self._weight = 0

    def define(self, id_: int, message: pb.Program) -> None:
        self.forget(id_)
        definition = self._by_id[id_] = Definition(message)
        self._weight += definition.weight
        if self._weight > MAX_DEFINED_WEIGHT:
            raise ResourceExhaustedError(
                f"the stream's programs have over {MAX_DEFINED_WEIGHT} nodes; forget some"
            )

    def forget(self, id_: int) -> None:
        if (definition := self._by_id.pop(id_, None)) is not None:
            self._weight -= definition.weight

    def get(self, id_: int) -> Definition:
        if id_ not in self._by_id:
            raise NotFoundError(f"program {id_} is not defined on this stream")
        return self._by_id[id_]


class Call:
    """Made when the command arrives, and performed when its turn comes."""

    def __init__(
        self, message: pb.Call, definition: Definition, context: Context, registry: Registry
    ) -> None:
        self._message, self._definition = message, definition
        self._sources = [argument.WhichOneof("source") for argument in message.arguments]
        self._loans: list[asyncio.Future[dict[int, Buffer]]] = []
        if "shared" in self._sources:
            # Queue at the lenders now. Every session then sees commands in one order, that of
            # their arrival, so two sessions that borrow from each other cannot deadlock.
            wanted: dict[str, dict[int, pb.Payload.Shared]] = defaultdict(dict)
            for position, argument in enumerate(message.arguments):
                if self._sources[position] == "shared":
                    wanted[argument.shared.session][position] = argument.shared
            for lender, tensors in wanted.items():
                session = registry.find(context.tenant, lender)
                self._loans.append(
                    in_turn(session, functools.partial(_lend, context.client, tensors))
                )

    async def perform(
        self, engine: Engine, context: Context, session: Session, reply: pb.Reply
    ) -> None:
        message, visitor = self._message, context.visitor
        assert visitor is not None
        runnable = self._definition.runnable or await self._definition.load(engine, context.tenant)
        types, result_count = runnable.program.parameters, len(runnable.program.result_types)
        if len(self._sources) != len(types) or len(message.keep) not in (0, result_count):
            raise InvalidArgumentError(
                f"the program takes {len(types)} arguments and has {result_count} results, but the "
                f"call has {len(self._sources)} arguments and {len(message.keep)} handles"
            )
        borrowed: dict[int, Buffer] = {}
        while self._loans:
            borrowed |= await self._loans.pop()
        arguments = []
        for position, (argument, type_) in enumerate(zip(message.arguments, types, strict=True)):
            if (source := self._sources[position]) not in ("handle", "shared"):
                array = decode_payload(argument, type_, context.received)
                if source == "data":
                    engine.memory.check(array.nbytes, type_)
                arguments.append(Buffer.of(type_, array, engine.memory))
                continue
            tensor = visitor.handle(argument.handle) if source == "handle" else borrowed[position]
            if tensor.type != type_:
                raise StaleError(f"a tensor that was read as {type_} had become {tensor.type}")
            arguments.append(tensor)

        results = await session.run(engine, runnable, arguments, context.mode)
        if message.keep:
            visitor.handles |= {h: x for h, x in zip(message.keep, results, strict=True) if h}
        withheld = set(message.withhold) if message.withhold else ()
        for position, result in enumerate(results):
            if position not in withheld:
                reply.results.add(**context.elements(result))


def _lend(client: str, wanted: dict[int, pb.Payload.Shared], lender: Session) -> dict[int, Buffer]:
    def tensor(shared: pb.Payload.Shared) -> Buffer:
        if shared.handle:
            return lender.visitors.get(client, Visitor()).handle(shared.handle)
        value = lender.read(name := parse_name(shared.variable))
        if shared.leaf >= len(value.tensors):
            raise StaleError(f"variable {name!r} of {lender} has become {value.type}")
        return value.tensors[shared.leaf]

    return {position: tensor(shared).share() for position, shared in wanted.items()}
