"""A published function: a program whose state is whichever variables it writes."""

from tensord.ir.errors import InvalidArgumentError, NotFoundError
from tensord.ir.graph import Program
from tensord.ir.ports import Port
from tensord.ir.types import Name, TensorType, named_leaves, spell
from tensord.remote.model import PUBLISHED
from tensord_server.engine.demand import Demand
from tensord_server.engine.engine import Engine
from tensord_server.engine.runnable import Runnable
from tensord_server.serving.model import Model, ModelCall, Tensors, Vet
from tensord_server.sessions.registry import Registry
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Value
from tensord_server.store.changes import Description


class PublishedFunction(Model):
    platform = PUBLISHED

    def __init__(
        self,
        name: str,
        runnable: Runnable,
        inputs: list[str],
        outputs: list[str],
        parent: str,
        registry: Registry,
        engine: Engine,
    ) -> None:
        self.name, self.parent = name, parent
        self._runnable, self._registry, self._engine = runnable, registry, engine
        program = self._program = runnable.program
        self.inputs = _ports("parameters", inputs, program.parameters)
        self.outputs = _ports("results", outputs, program.result_types)
        self.state = {
            path: Port(path, *leaf)
            for variable, type_ in program.writes.items()
            for path, leaf in named_leaves(type_, spell(variable), ".")
        }
        if program.reads and not parent:
            raise InvalidArgumentError(f"{name!r} reads variables, so it needs a parent session")
        _check_repeatable(name, program)

    @property
    def is_stateful(self) -> bool:
        return bool(self._program.writes or self._program.deletes)

    def bind(self, session: Session | None, demand: Demand, *, resets: bool = False) -> ModelCall:
        is_ready = session is not None and self._program.reads.keys() <= session.types.keys()
        if not self.parent or (is_ready and not resets):
            return ModelCall(self, session, demand)
        if (parent := self._registry.lookup(self._runnable.tenant, self.parent)) is None:
            # A durable session that isn't loaded yet may turn out to have all that it needs.
            return ModelCall(self, session, demand)
        # Queue at the parent now rather than from the job, which could deadlock: see `Call`.
        return ModelCall(self, session, demand, self._registry.snapshot(parent))

    async def run(self, call: ModelCall, inputs: Tensors, mode: str, vet: Vet | None) -> Tensors:
        if call.session is None and self.is_stateful:
            raise self._needs_session()
        self._check_inputs(inputs, self.inputs)
        if vet is not None:
            vet(self._program.result_types)
        passing = Description("", self._runnable.tenant, "", "", None, "auto", 0)
        session = call.session or Session(passing)
        inherited = {}
        if not self._program.reads.keys() <= session.types.keys():
            variables = await self._from_parent(call)
            inherited = {n: value for n, value in variables.items() if n not in session.types}
        arguments = [inputs[name] for name in self.inputs]
        results = await session.run_with(
            inherited, self._engine, self._runnable, arguments, mode, call.demand
        )
        return dict(zip(self.outputs, results, strict=True))

    async def reset(self, call: ModelCall) -> None:
        assert call.session is not None
        original = await self._from_parent(call) if self.parent else {}
        written = self._program.writes
        present = [variable for variable in written if variable in call.session.variables]
        call.session.write({n: original[n] for n in written if n in original}, present)

    async def _from_parent(self, call: ModelCall) -> dict[Name, Value]:
        if call.parent is None:
            raise NotFoundError(
                f"{self.name!r} needs the variables of its parent, session {self.parent!r}, "
                "which is gone"
            )
        return await call.parent


def _ports(kind: str, names: list[str], types: tuple[TensorType, ...]) -> dict[str, Port]:
    if len(set(names) - {""}) != len(types) or len(names) != len(types):
        raise InvalidArgumentError(f"the {len(types)} {kind} need a name each, not {names!r:.200}")
    return {name: Port(name, *type_) for name, type_ in zip(names, types, strict=True)}


def _check_repeatable(name: str, program: Program) -> None:
    """Nobody can trace it again, so its own writes must not make it stale."""
    for variable in (*program.writes, *program.deletes):
        before, after = program.reads.get(variable), program.writes.get(variable)
        if (before is not None or variable in program.absent) and before != after:
            raise InvalidArgumentError(
                f"{name!r} could run only once in a session: it turns variable {variable!r} from "
                f"{before or 'unset'} into {after or 'unset'}. Give the parent the latter"
            )
