"""A model from the operator's file. Its state is the session's variables "<model>/<state>"."""

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import FailedPreconditionError
from tensord.ir.types import TensorType
from tensord_server.engine.budget import Memory
from tensord_server.engine.engine import Engine
from tensord_server.engine.memory import Buffer
from tensord_server.models.files import Loaded
from tensord_server.models.network import Network
from tensord_server.serving.batcher import Batcher
from tensord_server.serving.model import Model, ModelCall, Tensors, Vet
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Value


class FileModel(Model):
    def __init__(self, name: str, loaded: Loaded, engine: Engine) -> None:
        network = self._network = loaded.network
        self.name, self.platform, self.hidden_state = name, network.platform, network.hidden_state
        self.batches = bool(loaded.batch_axes) and not network.hidden_state
        self._all_inputs = {port.name: port for port in network.inputs}
        self._states = {f"{name}/{state.input}": state for state in loaded.state}
        self.state = {state.input: self._all_inputs[state.input] for state in loaded.state}
        self.inputs = {n: port for n, port in self._all_inputs.items() if n not in self.state}
        kept = {state.output for state in loaded.state}
        self.outputs = {port.name: port for port in network.outputs if port.name not in kept}
        self._batcher = Batcher(network, loaded.batch_axes, engine)

    async def run(self, call: ModelCall, inputs: Tensors, mode: str, vet: Vet | None) -> Tensors:
        session, memory = call.session, call.demand.memory
        # A caller without a session may carry the state itself, as the file has it.
        if session is None and (self.hidden_state or not self.state.keys() <= inputs.keys()):
            raise self._needs_session()
        self._check_inputs(inputs, self._all_inputs if session is None else self.inputs)
        arrays = {name: tensor.host() for name, tensor in inputs.items()}
        instance = None
        if session is not None:
            for variable, state in self._states.items():
                value = session.variables.get(variable)
                arrays[state.input] = state.initial if value is None else self._fed(variable, value)
            if self.hidden_state:
                instance = self._instance(session)

        results = await self._batcher.run(arrays, call.demand, instance)
        memory.check(sum([x.nbytes for x in results.values()]), "the model's result")
        tensors = {name: _buffer(array, memory) for name, array in results.items()}
        outputs = tensors if session is None else {name: tensors[name] for name in self.outputs}
        if vet is not None:
            vet(tensor.type for tensor in outputs.values())
        if session is not None:
            session.counters["model_runs"] += 1
        if session is not None and self._states:
            new = {variable: tensors[state.output] for variable, state in self._states.items()}
            session.write({variable: Value(x.type, (x.share(),)) for variable, x in new.items()})
        return outputs

    async def reset(self, call: ModelCall) -> None:
        assert call.session is not None
        session, memory = call.session, call.demand.memory
        initial = {v: _buffer(state.initial.copy(), memory) for v, state in self._states.items()}
        present = [variable for variable in initial if variable in session.variables]
        session.write({variable: Value(x.type, (x,)) for variable, x in initial.items()}, present)
        session.instances.pop(self.name, None)

    def _fed(self, variable: str, value: Value) -> HostArray:
        port = self.state[self._states[variable].input]
        if not (isinstance(value.type, TensorType) and port.fits(value.type)):
            raise FailedPreconditionError(
                f"variable {variable!r} is {value.type}, but model {self.name!r} expects {port}; "
                "assign it, or reset the model"
            )
        return value.tensors[0].host()

    def _instance(self, session: Session) -> Network:
        if session.name:
            raise FailedPreconditionError(
                f"model {self.name!r} cannot run in a durable session, because it keeps its state "
                f"outside variables ({self.hidden_state}); use a scratch session"
            )
        if self.name not in session.instances:
            session.instances[self.name] = self._network.instance()
        return session.instances[self.name]


def _buffer(array: HostArray, memory: Memory) -> Buffer:
    return Buffer.of(TensorType(array.dtype, array.shape), array, memory)
