"""What callers see of a model, whatever is behind it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from tensord.ir.errors import InvalidArgumentError
from tensord.ir.ports import Port
from tensord.ir.types import Name, TensorType
from tensord_server.engine.demand import Demand
from tensord_server.engine.memory import Buffer
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Value

Tensors: TypeAlias = dict[str, Buffer]
# Called with the outputs' types before anything is written, and may refuse them.
Vet: TypeAlias = Callable[[Iterable[TensorType]], None]


class ModelCall(NamedTuple):
    """Made when a call arrives, and used when its turn comes."""

    model: "Model"
    session: Session | None
    demand: Demand
    # The variables of the model's parent session, if the call may need them.
    parent: asyncio.Future[dict[Name, Value]] | None = None

    async def run(self, inputs: Tensors, mode: str = "", vet: Vet | None = None) -> Tensors:
        """Call it from a job in the session's queue."""
        return await self.model.run(self, inputs, mode, vet)

    async def reset(self) -> None:
        await self.model.reset(self)


class Model(ABC):
    name: str
    platform: str
    # Those that callers give and get, by name, and those that the session keeps.
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    state: dict[str, Port]
    batches = False
    hidden_state = ""

    @property
    def is_stateful(self) -> bool:
        return bool(self.state or self.hidden_state)

    def bind(self, session: Session | None, demand: Demand, *, resets: bool = False) -> ModelCall:
        """Call it before queueing the job that will use the result."""
        return ModelCall(self, session, demand)

    @abstractmethod
    async def run(
        self, call: ModelCall, inputs: Tensors, mode: str, vet: Vet | None
    ) -> Tensors: ...

    @abstractmethod
    async def reset(self, call: ModelCall) -> None: ...

    def _check_inputs(self, inputs: Tensors, ports: dict[str, Port]) -> None:
        problem = None
        for name, tensor in inputs.items():
            if name not in ports:
                problem = f"has no input {name!r:.60}"
            elif not ports[name].fits(tensor.type):
                problem = f"cannot take {tensor.type} as {name!r}"
        if problem is None and len(inputs) < len(ports):
            missing = (
                name for name, port in ports.items() if not (name in inputs or port.is_optional)
            )
            problem = next((f"lacks the input {name!r}" for name in missing), None)
        if problem is not None:
            expected = ", ".join(map(str, ports.values())) or "none"
            raise InvalidArgumentError(f"model {self.name!r} {problem}; it expects {expected}")

    def _needs_session(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"model {self.name!r} keeps state, so a call needs a session or a sequence_id"
        )
