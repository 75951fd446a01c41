"""One session. Everything here is called from a job in its queue, on the event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Sequence

from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError, StaleError
from tensord.ir.graph import Program
from tensord.ir.types import Name, Type, check_assignable
from tensord.tracing.scope import uninitialized
from tensord_server.engine.demand import Demand
from tensord_server.engine.engine import Engine
from tensord_server.engine.memory import Buffer
from tensord_server.engine.runnable import Runnable
from tensord_server.models.network import Network
from tensord_server.sessions.journal import Journal
from tensord_server.sessions.serial import SerialQueue
from tensord_server.sessions.state import Change, Value, Visitor
from tensord_server.store.changes import Description
from tensord_server.store.patches import Selection

MAX_NAME_LENGTH = 1024


class Session:
    def __init__(self, description: Description) -> None:
        self.id, self.tenant, self.name, self.parent, self.ttl, self.compile, self.created = (
            description
        )
        self.variables: dict[Name, Value] = {}
        self.types: dict[Name, Type] = {}
        # Rises whenever `types` changes.
        self.layout = 0
        self.visitors: dict[str, Visitor] = {}
        self.queue = SerialQueue()
        self.counters: Counter[str] = Counter()
        self.last_used = time.monotonic()
        self.expiry: asyncio.TimerHandle | None = None
        # Once it has ended: why, as commands that come later are told.
        self.fate: str | None = None
        # A named session is durable. It has a journal while its variables are in memory.
        self.journal: Journal | None = None
        # By model: the networks that hold state of this session outside its variables.
        self.instances: dict[str, Network] = {}
        # What the running job did, for the journal.
        self.change: Change | None = None

    def __str__(self) -> str:
        return f"session {self.name!r}" if self.name else f"session {self.id}"

    @property
    def description(self) -> Description:
        return Description(
            self.id, self.tenant, self.name, self.parent, self.ttl, self.compile, self.created
        )

    @property
    def is_resident(self) -> bool:
        """Whether `variables` can be trusted."""
        return not self.name or (self.journal is not None and self.journal.log.error is None)

    def reset(self, variables: dict[Name, Value], journal: Journal | None) -> None:
        """Replaces all that it has in memory, without any commit."""
        self.variables, self.journal, self.change = variables, journal, None
        self.types = {name: value.type for name, value in variables.items()}

    def snapshot(self) -> dict[Name, Value]:
        """What a fork starts with."""
        for model, network in self.instances.items():
            raise FailedPreconditionError(
                f"{self} cannot be forked or saved, because model {model!r} keeps its state "
                f"outside variables ({network.hidden_state}); reset the model first"
            )
        return {name: value.share() for name, value in self.variables.items()}

    def read(self, name: Name) -> Value:
        if name not in self.variables:
            raise uninitialized(name)
        return self.variables[name]

    def write(self, values: dict[Name, Value], deletes: Sequence[Name] = ()) -> None:
        self._check_write({name: value.type for name, value in values.items()}, deletes)
        self._apply(values, deletes)
        if self.journal is not None:
            self.change = Change(values, deletes, {})

    async def run(
        self,
        engine: Engine,
        runnable: Runnable,
        arguments: Sequence[Buffer],
        mode: str,
        demand: Demand,
    ) -> list[Buffer]:
        """Runs a program as a transaction, and returns its results."""
        program = runnable.program
        if not program.holds_for(self.types):
            raise StaleError(self._why_stale(program))
        if program.deletes or not program.writes.items() <= self.types.items():
            self._check_write(program.writes, program.deletes)
        inputs = self.inputs_of(program, arguments)
        try:
            outputs = await engine.run(
                runnable, inputs, mode or self.compile, self.counters, demand
            )
        except Exception:
            if self.journal is not None and self.is_resident:
                for name in program.writes.keys() & program.reads.keys():
                    self.journal.unchanged(name, self.variables[name])
            raise
        values, rest = {}, iter(outputs)
        for name, type_ in program.writes.items():
            values[name] = Value.take(type_, rest, demand.memory)
        self._apply(values, program.deletes)
        if self.journal is not None and (values or program.deletes):
            selections: dict[int, list[Selection]] = {
                position: [
                    (key, [outputs[i].host().copy() for i in indices]) for key, indices in places
                ]
                for position, places in runnable.plan.places.items()
            }
            self.change = Change(values, program.deletes, selections)
        return [*rest][: len(program.result_types)]

    async def run_with(
        self,
        added: dict[Name, Value],
        engine: Engine,
        runnable: Runnable,
        arguments: Sequence[Buffer],
        mode: str,
        demand: Demand,
    ) -> list[Buffer]:
        """Adds variables that are unset, and runs a program, as one transaction."""
        self._apply(added, ())
        try:
            results = await self.run(engine, runnable, arguments, mode, demand)
        except Exception:
            self._apply({}, list(added))
            raise
        if added and self.journal is not None:
            writes, deletes, selections = self.change or Change({}, (), {})
            rest = {name: value for name, value in added.items() if name not in (*writes, *deletes)}
            self.change = Change(writes | rest, deletes, selections)
        return results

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

    def _apply(self, values: dict[Name, Value], deletes: Sequence[Name]) -> None:
        for name in deletes:
            del self.variables[name], self.types[name]
            self.layout += 1
        for name, value in values.items():
            self.variables[name] = value
            if self.types.get(name) != value.type:
                self.types[name] = value.type
                self.layout += 1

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
        return sum(value.nbytes for value in self.variables.values())
