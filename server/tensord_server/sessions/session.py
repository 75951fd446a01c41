"""One session. Everything here is called from a job in its queue, on the event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tensord.ir.errors import InvalidArgumentError, NotFoundError, StaleError
from tensord.ir.graph import Program
from tensord.ir.types import Name, TensorType, Type, check_assignable, leaves
from tensord.tracing.scope import uninitialized
from tensord.wire.framing import Packet
from tensord_server.engine.engine import Engine, Runnable
from tensord_server.engine.memory import Buffer
from tensord_server.sessions.serial import SerialQueue

MAX_NAME_LENGTH = 1024


@dataclass(slots=True)
class Value:
    type: Type
    tensors: Sequence[Buffer]

    def share(self) -> "Value":
        return Value(self.type, [tensor.share() for tensor in self.tensors])


@dataclass(slots=True)
class Visitor:
    """What a session keeps for one client."""

    handles: dict[int, Buffer] = field(default_factory=dict)
    # The last command applied, and the replies that the client has not acknowledged.
    sequence: int = 0
    replies: dict[int, Packet] = field(default_factory=dict)
    broken_chains: tuple[int, ...] = ()
    # How many times the client has opened the session and not closed it.
    opens: int = 0

    def handle(self, id_: int) -> Buffer:
        if id_ not in self.handles:
            raise NotFoundError(
                f"the tensor under handle {id_} is gone: the step that made it failed, "
                "its variable was deleted before it was read, or the server restarted"
            )
        return self.handles[id_]


class Session:
    def __init__(
        self, id_: str, tenant: str, name: str, parent: str, ttl: float | None, compile: str
    ) -> None:
        self.id, self.tenant, self.name = id_, tenant, name
        self.parent, self.ttl, self.compile = parent, ttl, compile
        self.variables: dict[Name, Value] = {}
        self.types: dict[Name, Type] = {}
        self.visitors: dict[str, Visitor] = {}
        self.queue = SerialQueue()
        self.counters: Counter[str] = Counter()
        self.last_used = time.monotonic()
        self.expiry: asyncio.TimerHandle | None = None
        # Once it has ended: why, as commands that come later are told.
        self.fate: str | None = None

    def __str__(self) -> str:
        return f"session {self.name!r}" if self.name else f"session {self.id}"

    def check_alive(self) -> None:
        if self.fate is not None:
            raise NotFoundError(self.fate)

    def read(self, name: Name) -> Value:
        if name not in self.variables:
            raise uninitialized(name)
        return self.variables[name]

    def write(self, values: dict[Name, Value], deletes: Sequence[Name] = ()) -> None:
        self._check_write({name: value.type for name, value in values.items()}, deletes)
        self._commit(values, deletes)

    async def run(
        self, engine: Engine, runnable: Runnable, arguments: Sequence[Buffer], mode: str
    ) -> list[Buffer]:
        """Runs a program as a transaction, and returns its results."""
        program = runnable.program
        if not program.holds_for(self.types):
            raise StaleError(self._why_stale(program))
        if program.deletes or not program.writes.items() <= self.types.items():
            self._check_write(program.writes, program.deletes)
        inputs = self.inputs_of(program, arguments)
        outputs = iter(await engine.run(runnable, inputs, mode or self.compile, self.counters))
        values = {}
        for name, type_ in program.writes.items():
            values[name] = take_value(type_, outputs)
        self._commit(values, program.deletes)
        return list(outputs)

    def inputs_of(self, program: Program, arguments: Sequence[Buffer]) -> list[Buffer]:
        inputs: list[Buffer] = []
        for name in program.reads:
            inputs += self.variables[name].tensors
        inputs += arguments
        return inputs

    def _check_write(self, types: dict[Name, Type], deletes: Sequence[Name]) -> None:
        for name in deletes:
            self.read(name)
        for name, type_ in types.items():
            if name == "" or len(str(name)) > MAX_NAME_LENGTH:
                raise InvalidArgumentError(
                    f"a variable's name has 1 to {MAX_NAME_LENGTH} characters"
                )
            if name in self.types and name not in deletes:
                check_assignable(name, self.types[name], type_)

    def _commit(self, values: dict[Name, Value], deletes: Sequence[Name]) -> None:
        for name in deletes:
            del self.variables[name], self.types[name]
        for name, value in values.items():
            self.variables[name], self.types[name] = value, value.type

    def _why_stale(self, program: Program) -> str:
        assumed: dict[Name, Type | None] = {**program.reads, **dict.fromkeys(program.absent)}
        for name, type_ in assumed.items():
            if (now := self.types.get(name)) != type_:
                before, after = (f"{t}" if t else "unset" for t in (type_, now))
                return (
                    f"variable {name!r} was {before} when the step was traced, but is {after} now"
                )
        return "the session's set of variables has changed since the step was traced"

    def tensors(self) -> Iterable[Buffer]:
        return (tensor for value in self.variables.values() for tensor in value.tensors)

    @property
    def variable_bytes(self) -> int:
        return sum(tensor.storage.nbytes for tensor in self.tensors())


def take_value(type_: Type, tensors: Iterator[Buffer]) -> Value:
    """A value from as many of the tensors as its type has."""
    if type(type_) is TensorType:
        return Value(type_, (next(tensors),))
    return Value(type_, [next(tensors) for _ in leaves(type_)])
