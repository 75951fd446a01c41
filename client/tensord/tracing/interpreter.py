"""Graphs built by tensor index, in the manner of TensorFlow Lite."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensord.array import catalog
from tensord.array.host import from_host
from tensord.array.variants import Value, fetch, flatten, to_host
from tensord.ir.constant import Constant
from tensord.ir.dtypes import NAMES, as_dtype
from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError
from tensord.ir.graph import Node
from tensord.ir.shapes import as_shape
from tensord.ir.types import TensorType, Type, checked_shape
from tensord.tracing import lowering
from tensord.tracing.backend import HostValue
from tensord.tracing.transaction import Transaction
from tensord.tracing.variables import Variables
from tensord.tracing.workspace import Workspace


class _Step(NamedTuple):
    op: str
    inputs: list[int]
    outputs: list[int]
    attributes: dict[str, Any]


class _Plan(NamedTuple):
    # The tensors that are sent: the inputs, and the constants set with `set_tensor`.
    sent: list[int]
    nodes: list[Node]
    # For each node, the step that it comes from.
    origins: list[int]
    outputs: list[int]


class Interpreter:
    """Add tensors and nodes, `allocate_tensors()`, then set inputs, `invoke()` and get outputs.

    Nodes run in the order added, and each invoke is one transaction on the session. Any op of
    `Session.run` can be a node, and so can `assign_variable` (id, value), `accumulate_variable`
    (id, value) and `read_variable` (id), whose id is an int32 tensor.
    """

    def __init__(self, session: Variables) -> None:
        if not isinstance(workspace := session._writable, Workspace):
            raise InvalidArgumentError("an Interpreter cannot be used inside a td.function")
        self._workspace = workspace
        self._types: list[Type | None] = []
        self._inputs: list[int] = []
        self._outputs: list[int] = []
        self._steps: list[_Step] = []
        self._given: dict[int, HostValue] = {}
        self._computed: dict[int, HostValue] = {}
        self._plan: _Plan | None = None

    def add_tensors(self, count: int) -> int:
        """Adds tensors, and returns the index of the first."""
        first = len(self._types)
        self._types += [None] * checked_shape(as_shape(count))[0]
        return first

    def set_tensor_type(self, index: int, dtype: Any, shape: Sequence[int]) -> None:
        """Inputs and constants need one. A result's shape is inferred, and its dtype checked."""
        self._retype(index, TensorType(as_dtype(dtype), checked_shape(as_shape(shape))))

    def set_inputs(self, indices: Iterable[int]) -> None:
        self._inputs, self._plan = self._checked(indices), None

    def set_outputs(self, indices: Iterable[int]) -> None:
        self._outputs, self._plan = self._checked(indices), None

    def add_node(
        self, op: str, inputs: Iterable[int], outputs: Iterable[int], **attributes: Any
    ) -> int:
        """Adds a node, and returns its index. `allocate_tensors` checks it."""
        settings = {key: _frozen(key, setting) for key, setting in attributes.items()}
        self._steps.append(_Step(op, list(inputs), list(outputs), settings))
        self._plan = None
        return len(self._steps) - 1

    def resize_input(self, index: int, shape: Sequence[int]) -> None:
        """A new shape drops the input's value, and calls for `allocate_tensors`."""
        type_ = self._types[self._checked([index])[0]]
        if index not in self._inputs or not isinstance(type_, TensorType):
            raise InvalidArgumentError(f"tensor {index} is not an input with a type")
        self.set_tensor_type(index, type_.dtype, shape)

    def allocate_tensors(self) -> None:
        """Checks the graph, and raises for its first bad node."""
        self._plan = None
        produced = {index for step in self._steps for index in step.outputs}
        used = {index for step in self._steps for index in step.inputs} | {*self._outputs}
        constants = [i for i, t in enumerate(self._types) if t and i in used and i not in produced]
        sent = list(dict.fromkeys([*self._inputs, *constants]))
        transaction = Transaction({})
        # For each tensor, its value's number in the graph, and a stand-in unless its type depends
        # on a variable, which only an invoke can tell.
        known: dict[int, tuple[int, Value]] = {}
        for number, index in enumerate(sent):
            if (type_ := self._types[index]) is None:
                raise InvalidArgumentError(f"input {index} has no type; call set_tensor_type")
            known[index] = number, lowering.parameter(transaction, type_)
        nodes: list[Node] = []
        origins: list[int] = []

        def add(op: str, inputs: Iterable[int], attributes: dict[str, Any]) -> int:
            nodes.append(Node(op, tuple(inputs), tuple(attributes.items())))
            origins.append(position)
            return len(sent) + len(nodes) - 1

        with transaction.recording():
            for position, step in enumerate(self._steps):
                with lowering.blaming(position):
                    operands = [self._defined(known, index) for index in step.inputs]
                    results = self._results(step, [stand_in for _, stand_in in operands])
                whole = add(step.op, [number for number, _ in operands], step.attributes)
                has_items = len(results) > 1 or step.op in ("broadcast_arrays", "unstack")
                for item, (index, result) in enumerate(zip(step.outputs, results, strict=True)):
                    number = add("list_get", [whole], {"index": item}) if has_items else whole
                    if result is None and isinstance(declared := self._types[index], TensorType):
                        number = add("check_dtype", [number], {"dtype": NAMES[declared.dtype]})
                    known[index] = number, result
        outputs = [self._defined(known, index)[0] for index in self._outputs]
        self._plan = _Plan(sent, nodes, origins, outputs)

    def set_tensor(self, index: int, value: Value) -> None:
        """Sets an input or a constant. It is copied, and must have the tensor's type."""
        declared = self._types[self._checked([index])[0]]
        type_, exprs = flatten(value, declared)
        if isinstance(declared, TensorType) and type_ != declared:
            is_resized = isinstance(type_, TensorType) and type_.dtype == declared.dtype
            remedy = "resize_input for a new shape" if is_resized else "astype or set_tensor_type"
            raise InvalidArgumentError(
                f"tensor {index} is {declared}, but the value is {type_}; use {remedy}"
            )
        self._retype(index, type_)
        self._given[index] = type_, fetch(exprs)

    def invoke(self) -> None:
        if self._plan is None:
            raise FailedPreconditionError("the graph has changed; call allocate_tensors first")
        sent, nodes, origins, outputs = self._plan
        if missing := [index for index in sent if index not in self._given]:
            raise FailedPreconditionError(f"tensor {missing[0]} has no value; call set_tensor")
        self._computed = {}
        with lowering.renumbering(origins):
            results = self._workspace.run_graph(nodes, outputs, [self._given[i] for i in sent])
        self._computed = dict(zip(self._outputs, results, strict=True))

    def get_tensor(self, index: int) -> Any:
        """A copy of an output of the last invoke, or of what `set_tensor` set."""
        self._checked([index])
        if (found := self._computed.get(index) or self._given.get(index)) is None:
            raise FailedPreconditionError(
                f"tensor {index} has no value: only outputs get one, from invoke"
            )
        return to_host(found[0], (array.copy() for array in found[1]))

    def _retype(self, index: int, type_: Type) -> None:
        if self._types[self._checked([index])[0]] != type_:
            self._types[index], self._plan = type_, None
            self._given.pop(index, None)

    def _checked(self, indices: Iterable[int]) -> list[int]:
        checked = [operator.index(index) for index in indices]
        for index in checked:
            if not 0 <= index < len(self._types):
                raise InvalidArgumentError(f"there is no tensor {index} among {len(self._types)}")
        return checked

    def _defined(self, known: dict[int, tuple[int, Value]], index: int) -> tuple[int, Value]:
        if self._checked([index])[0] not in known:
            raise InvalidArgumentError(f"tensor {index} is no input, constant or earlier result")
        return known[index]

    def _results(self, step: _Step, operands: list[Value]) -> list[Value]:
        """Stand-ins for the node's outputs."""
        op, outputs = step.op, self._checked(step.outputs)
        is_unknown = any(operand is None for operand in operands)
        if op in lowering.VARIABLE_OPS:
            if not operands or operands[0] is not None:
                lowering.variable_of(op, operands, step.attributes)
            results: list[Value] = [None] if op == "read_variable" else []
        elif is_unknown:
            catalog.check_op(op)
            return [None] * len(outputs)
        else:
            result = catalog.apply(op, operands, step.attributes)
            results = list(result) if isinstance(result, tuple) else [result]
        if len(results) != len(outputs):
            raise InvalidArgumentError(f"{op}: has {len(results)} outputs, not {len(outputs)}")
        for index, result in zip(outputs, results, strict=True):
            if result is not None and isinstance(declared := self._types[index], TensorType):
                catalog.apply("check_dtype", [result], {"dtype": declared.dtype})
        return results


def _frozen(key: str, setting: Any) -> Any:
    """An attribute that later changes don't reach, and whose dtype survives the wire."""
    is_scalar_data = key in ("value", "fill_value") and isinstance(setting, np.generic | bytes)
    if not (is_scalar_data or isinstance(setting, np.ndarray)):
        return setting
    data = from_host(setting).data
    assert data is not None
    return Constant.of(data)
