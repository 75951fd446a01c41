"""TFLite models, on LiteRT's interpreter."""

import copy
import itertools
import re
import threading
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.ports import Port
from tensord.ir.types import TensorType
from tensord_server.models.network import Arrays, Network, State
from tensord_server.models.tflite_file import Flatbuffer, Variable, integers, text

_TYPE_NAMES = {
    code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()
}
_NO_DELEGATES = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


class _Runner:
    """One signature on an interpreter of its own. It serves one thread at a time."""

    def __init__(
        self, content: bytes, key: str, subgraph: int, resolver: Any, threads: int = 1
    ) -> None:
        self._interpreter = Interpreter(
            model_content=content, num_threads=threads, experimental_op_resolver_type=resolver
        )
        self._signature = self._interpreter.get_signature_runner(key)
        self._subgraph = subgraph

    def __call__(self, inputs: Arrays) -> dict[str, HostArray]:
        try:
            results = self._signature(**inputs)
        except (ValueError, RuntimeError) as error:
            # The run succeeded, but LiteRT can't return a tensor that has no elements.
            if str(error) != "Invalid tensor size.":
                raise InvalidArgumentError(_cause(error)) from None
            details = self._signature.get_output_details()
            results = {name: self._read(tensor) for name, tensor in details.items()}
        return {name: _as_array(result) for name, result in results.items()}

    def _read(self, tensor: dict[str, Any]) -> Any:
        if 0 in tensor["shape"]:
            return np.empty(tensor["shape"], dtypes.as_dtype(tensor["dtype"]))
        return self._interpreter.get_tensor(tensor["index"], self._subgraph)


class TfliteNetwork(Network):
    platform = "litert_tflite"

    def __init__(self, path: Path, threads: int, signature: str | None) -> None:
        self._content, self._threads = path.read_bytes(), threads
        self._idle: list[_Runner] = []
        self._lock = threading.Lock()
        if self._content[4:8] != b"TFL3":
            raise InvalidArgumentError(f"cannot load {path.name}: it is not a TFLite model")
        try:
            # LiteRT verifies the bytes, which the schema's classes would take on trust.
            Interpreter(model_content=self._content)
            self._prepare(Flatbuffer(self._content), signature)
        except (ValueError, RuntimeError, LookupError) as error:
            raise InvalidArgumentError(f"cannot load {path.name}: {_cause(error)}") from None

    def run(self, inputs: Arrays) -> dict[str, HostArray]:
        if self.hidden_state:
            with self._lock:
                self._idle = self._idle or [self._new_runner()]
                return self._idle[0](inputs)
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = self._new_runner()
        # One that fails is dropped, since it may be left half resized.
        outputs = runner(inputs)
        self._idle.append(runner)
        return outputs

    def instance(self) -> Self:
        if not self.hidden_state:
            return self
        twin = copy.copy(self)
        # A pool of threads for each session would be too many.
        twin._idle, twin._lock, twin._threads = [], threading.Lock(), 1
        return twin

    def _prepare(self, file: Flatbuffer, key: str | None) -> None:
        signature = _choose(file.signatures, key)
        index = self._index = signature.subgraphIndex if signature else 0
        subgraph = file.subgraphs[index]
        self.hidden_state = file.hidden_state(index)
        variables = {} if self.hidden_state else file.lift(index)
        if signature:
            inputs, outputs = _by_name(signature.inputs), _by_name(signature.outputs)
        else:
            inputs = _by_tensor_name(subgraph, subgraph.inputs, "input")
            outputs = _by_tensor_name(subgraph, subgraph.outputs, "output")
        values = _initial_values(self._content, index) if variables else {}
        self.state = []
        for variable, (first, last) in variables.items():
            name = _unused(text(variable[1]) or "variable", inputs)
            output = _unused(f"next_{name}", outputs)
            inputs[name], outputs[output] = first, last
            initial = _start(name, subgraph.tensors[first], values.get(variable))
            self.state.append(State(name, output, initial))
        self.inputs = [_port(name, subgraph.tensors[i]) for name, i in inputs.items()]
        self.outputs = [_port(name, subgraph.tensors[i]) for name, i in outputs.items()]
        is_resized = bool(self.hidden_state) and file.resize_reads()
        # XNNPACK would keep such a variable at its placeholder's size.
        self._resolver = _NO_DELEGATES if is_resized else OpResolverType.AUTO
        if signature and not (variables or is_resized):
            self._key = text(signature.signatureKey)
        else:
            self._key = file.expose(index, inputs, outputs)
            self._content = file.to_bytes()
        if index == 0:
            self._check_operators()

    def _check_operators(self) -> None:
        try:
            Interpreter(
                model_content=self._content, experimental_op_resolver_type=self._resolver
            ).allocate_tensors()
        except RuntimeError as error:
            # The file's placeholders for open sizes need not make sense, so only this is final.
            if "unresolved custom op" in str(error) or "Flex" in str(error):
                raise

    def _new_runner(self) -> _Runner:
        return _Runner(self._content, self._key, self._index, self._resolver, self._threads)


def _choose(signatures: list[Any], key: str | None) -> Any:
    """The signature to serve, or None for a file that has none."""
    by_key = {text(signature.signatureKey): signature for signature in signatures}
    if key is None:
        primary = min(signatures, key=lambda signature: signature.subgraphIndex, default=None)
        return by_key.get("serving_default", primary)
    if key not in by_key:
        known = ", ".join(map(repr, by_key)) or "none"
        raise InvalidArgumentError(f"it has no signature {key!r}; it has {known}")
    return by_key[key]


def _initial_values(content: bytes, index: int) -> dict[Variable, HostArray]:
    """What a subgraph's initializers assign, found by lifting and running them too."""
    values: dict[Variable, HostArray] = {}
    for initializer in Flatbuffer(content).initializers(index):
        file = Flatbuffer(content)
        variables = file.lift(initializer)
        outputs = {str(last): last for _, last in variables.values()}
        key = file.expose(initializer, {}, outputs)
        # A delegate would prepare every other subgraph too.
        results = _Runner(file.to_bytes(), key, initializer, _NO_DELEGATES)({})
        values |= {variable: results[str(last)] for variable, (_, last) in variables.items()}
    return values


def _start(name: str, tensor: Any, initial: HostArray | None) -> HostArray:
    """A variable's first value: zeros if the file gives none."""
    port = _port(name, tensor)
    if initial is None:
        initial = np.full(
            integers(tensor.shape), b"" if port.dtype == dtypes.string else 0, port.dtype
        )
    if not port.fits(TensorType(port.dtype, initial.shape)):
        raise InvalidArgumentError(f"the variable {port} starts as {list(initial.shape)}")
    initial.flags.writeable = False
    return initial


def _port(name: str, tensor: Any) -> Port:
    type_name = _TYPE_NAMES[tensor.type]
    if type_name not in dtypes.BY_NAME:
        raise InvalidArgumentError(
            f"{name!r} is {type_name}, but inputs and outputs must be tensors of"
            f" {', '.join(dtypes.BY_NAME)}"
        )
    sizes = integers(tensor.shapeSignature) or integers(tensor.shape)
    shape = tuple(None if n < 0 else n for n in sizes) if sizes or tensor.hasRank else None
    return Port(name, dtypes.BY_NAME[type_name], shape)


def _as_array(result: Any) -> HostArray:
    return np.asarray(result, dtypes.string if isinstance(result, bytes) else None)


def _by_name(tensor_maps: Iterable[Any] | None) -> dict[str, int]:
    return {text(entry.name): entry.tensorIndex for entry in tensor_maps or ()}


def _by_tensor_name(subgraph: Any, indices: list[int], default: str) -> dict[str, int]:
    named: dict[str, int] = {}
    for index in indices:
        named[_unused(text(subgraph.tensors[index].name) or default, named)] = index
    return named


def _unused(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _cause(error: Exception) -> str:
    return " ".join(re.sub(r"\S+\.(?:cc|h):\d+ ", "", str(error)).split())
