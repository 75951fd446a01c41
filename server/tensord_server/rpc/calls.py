"""Calls of programs that a stream has defined: the Python client's usual command."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Sequence

from tensord.ir.errors import (
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    StaleError,
)
from tensord.ir.types import TensorType, parse_name
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import MAX_DEFINED_WEIGHT, count_nodes, decode_program
from tensord.wire.values import decode_elements
from tensord_server.engine.budget import Charge, Memory
from tensord_server.engine.engine import Engine
from tensord_server.engine.memory import Buffer
from tensord_server.engine.runnable import Runnable
from tensord_server.rpc.context import Context
from tensord_server.sessions.registry import Registry
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Visitor

# A program up to this size is decoded on the event loop.
_QUICK_BYTES = 4096
# As in `Program.weight`.
_BYTES_A_WEIGHT = 512
# A stream may define this much however short memory is, so that it can free some.
_SPARED_WEIGHT = 1000


class Definition:
    """A program as it arrived. It is checked at its first call, whose error it then is."""

    def __init__(self, message: pb.Program, memory: Memory) -> None:
        # As bytes: the parsed form would keep alive the whole message that it came in.
        self._data = message.SerializeToString()
        self.weight = 1 + max(count_nodes(message), len(self._data) // _BYTES_A_WEIGHT)
        self._charge = Charge(memory, self.weight * _BYTES_A_WEIGHT)
        self.runnable: Runnable | None = None

    async def load(self, engine: Engine, tenant: str) -> Runnable:
        data = self._data

        def prepare() -> Runnable:
            return Runnable(decode_program(pb.Program.FromString(data)), tenant)

        self.runnable = (
            prepare()
            if len(data) <= _QUICK_BYTES
            else await engine.in_thread(prepare, tenant=tenant)
        )
        self._data = b""
        return self.runnable


class Definitions:
    """The programs of one stream."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._by_id: dict[int, Definition] = {}
        self._weight = 0

    def define(self, id_: int, message: pb.Program) -> None:
        self.forget(id_)
        if self._weight > _SPARED_WEIGHT:
            self._memory.check_overdraft("another program")
        definition = self._by_id[id_] = Definition(message, self._memory)
        self._weight += definition.weight
        if self._weight > MAX_DEFINED_WEIGHT:
            raise ResourceExhaustedError(
                f"the stream's programs have over {MAX_DEFINED_WEIGHT} nodes; forget some"
            )

    def forget(self, id_: int) -> None:
        if (definition := self._by_id.pop(id_, None)) is not None:
            self._weight -= definition.weight

    def get(self, id_: int) -> Definition | NotFoundError:
        return self._by_id.get(id_) or NotFoundError(f"program {id_} is not defined on this stream")


class Call:
    """Made when the command arrives, and performed when its turn comes."""

    __slots__ = ("_definition", "_loans", "_message", "_references")

    def __init__(
        self, message: pb.Call, definition: Definition, context: Context, registry: Registry
    ) -> None:
        self._message, self._definition, self._references = message, definition, message.references
        self._loans: list[asyncio.Future[dict[int, Buffer]]] = []
        if self._references:
            # Queue at the lenders now. Every session then sees commands in one order, that of
            # their arrival, so two sessions that borrow from each other cannot deadlock.
            wanted: dict[str, list[pb.Call.Reference]] = defaultdict(list)
            for reference in self._references:
                if reference.session:
                    wanted[reference.session].append(reference)
            for lender, references in wanted.items():
                session = registry.find(context.tenant, lender)
                lend = functools.partial(_lend, context.client, references, session)
                self._loans.append(registry.read(session, lend))

    async def perform(
        self, engine: Engine, context: Context, session: Session, reply: pb.Reply
    ) -> None:
        message, visitor, memory = self._message, context.visitor, context.demand.memory
        assert visitor is not None
        runnable = self._definition.runnable or await self._definition.load(engine, context.tenant)
        program, keep = runnable.program, message.keep
        if keep and len(keep) != len(program.result_types):
            raise InvalidArgumentError(
                f"{len(keep)} handles for {len(program.result_types)} results"
            )

        types: Sequence[TensorType] = program.parameters
        sent_bytes = runnable.parameter_bytes
        resident: dict[int, Buffer] = {}
        if self._references:
            resident = await self._resident(visitor, types)
            # A lender may have had to take back an earlier command of this stream.
            context.demand.check()
            types = [type_ for position, type_ in enumerate(types) if position not in resident]
            sent_bytes = sum(type_.nbytes for type_ in types)
        memory.check(sent_bytes, "the call")
        arguments = []
        for position, x in enumerate(
            decode_elements(types, message.arguments[:], context.received)
        ):
            arguments.append(Buffer.of(types[position], x, memory))
        for position in sorted(resident) if resident else ():
            arguments.insert(position, resident[position])

        results = await session.run(engine, runnable, arguments, context.mode, context.demand)
        if keep:
            visitor.handles |= {
                handle: x for handle, x in zip(keep, results, strict=True) if handle
            }
            withheld = set(message.withhold)
            results = [x for position, x in enumerate(results) if position not in withheld]
        for result in results:
            reply.results.append(context.inline(result))

    async def _resident(self, visitor: Visitor, types: Sequence[TensorType]) -> dict[int, Buffer]:
        found = {r.parameter: visitor.handle(r.handle) for r in self._references if not r.session}
        while self._loans:
            found |= await self._loans.pop()
        for position, tensor in found.items():
            if position >= len(types):
                raise InvalidArgumentError(f"the program has no parameter {position}")
            if tensor.type != types[position]:
                raise StaleError(
                    f"a tensor that was read as {types[position]} had become {tensor.type}"
                )
        return found


def _lend(client: str, wanted: list[pb.Call.Reference], lender: Session) -> dict[int, Buffer]:
    def tensor(reference: pb.Call.Reference) -> Buffer:
        if reference.handle:
            return lender.visitors.get(client, Visitor()).handle(reference.handle)
        value = lender.read(name := parse_name(reference.variable))
        if reference.leaf >= len(value.tensors):
            raise StaleError(f"variable {name!r} of {lender} has become {value.type}")
        return value.tensors[reference.leaf]

    return {reference.parameter: tensor(reference).share() for reference in wanted}
