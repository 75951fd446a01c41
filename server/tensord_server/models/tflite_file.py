"""Reads and rewrites a TFLite flatbuffer, so that its resource variables are inputs and outputs.

A subgraph's operators run in order. So a read of a variable is the tensor last assigned to it, or
a new input if there is none, and the last of these is a new output.
"""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

Op = schema.BuiltinOperator
# A container and a name in it.
Variable: TypeAlias = tuple[bytes, bytes]

_VARIABLE_OPS = (Op.VAR_HANDLE, Op.READ_VARIABLE, Op.ASSIGN_VARIABLE)
_ALIGNMENT = 16
# An offset above this says that the data follows the flatbuffer instead of being in it.
_NO_OFFSET = 1


class Lifted(NamedTuple):
    """The tensors that hold a variable's value when a subgraph starts, and when it ends."""

    first: int
    last: int


class Flatbuffer:
    """A model as mutable objects of LiteRT's schema."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._model = schema.ModelT.InitFromPackedBuf(content, 0)
        self.subgraphs: list[Any] = self._model.subgraphs
        self.signatures: list[Any] = self._model.signatureDefs or []
        for subgraph in self.subgraphs:
            subgraph.operators = subgraph.operators or []
            for holder in (subgraph, *subgraph.operators):
                holder.inputs, holder.outputs = integers(holder.inputs), integers(holder.outputs)

    def hidden_state(self, index: int) -> str:
        """Why a subgraph's state cannot be lifted, or "" if it can."""
        subgraph = self.subgraphs[index]
        for caller, called in self._called(subgraph):
            if any(self._code(op) in _VARIABLE_OPS for op in called.operators):
                return f"it uses a variable inside {_op_name(self._code(caller))}"
        for graph in (subgraph, *(called for _, called in self._called(subgraph))):
            for tensor in graph.tensors or ():
                if tensor.isVariable:
                    return f"an operator updates the tensor {text(tensor.name)!r} in place"
        handles = {op.outputs[0] for op in self._ops(subgraph, Op.VAR_HANDLE)}
        for op in subgraph.operators:
            if self._code(op) not in _VARIABLE_OPS and handles.intersection(op.inputs):
                return f"it passes a variable to {_op_name(self._code(op))}"
        return ""

    def initializers(self, index: int) -> list[int]:
        """The subgraphs that run once, before this one first does."""
        calls = self._ops(self.subgraphs[index], Op.CALL_ONCE)
        return [op.builtinOptions.initSubgraphIndex for op in calls]

    def lift(self, index: int) -> dict[Variable, Lifted]:
        """Removes a subgraph's variable operators. Its tensors keep their indices."""
        subgraph = self.subgraphs[index]
        handles: dict[int, Variable] = {}
        first: dict[Variable, int] = {}
        last: dict[Variable, int] = {}
        aliases: dict[int, int] = {}
        for op in subgraph.operators:
            op.inputs = [aliases.get(i, i) for i in op.inputs]
            match self._code(op):
                case Op.VAR_HANDLE:
                    options = op.builtinOptions
                    handles[op.outputs[0]] = (options.container or b"", options.sharedName or b"")
                case Op.READ_VARIABLE:
                    variable, read = handles[op.inputs[0]], op.outputs[0]
                    first.setdefault(variable, read)
                    aliases[read] = last.setdefault(variable, read)
                case Op.ASSIGN_VARIABLE:
                    variable, value = handles[op.inputs[0]], op.inputs[1]
                    if variable not in first:
                        first[variable] = _add_tensor_like(subgraph, value)
                    last[variable] = value
        subgraph.operators = [o for o in subgraph.operators if self._code(o) not in _VARIABLE_OPS]
        subgraph.outputs = [aliases.get(i, i) for i in subgraph.outputs]
        for signature in self.signatures:
            if signature.subgraphIndex == index:
                for output in signature.outputs or ():
                    output.tensorIndex = aliases.get(output.tensorIndex, output.tensorIndex)
        return {variable: Lifted(first[variable], last[variable]) for variable in first}

    def resize_reads(self) -> bool:
        """Makes each read of a variable with an open size take its size, and says if there are any.

        LiteRT does that only for a tensor without a shape. Else it copies as many bytes as the
        file's placeholder has, and crashes on a variable that is empty.
        """
        reads = [
            g.tensors[op.outputs[0]]
            for g in self.subgraphs
            for op in self._ops(g, Op.READ_VARIABLE)
        ]
        open_reads = [tensor for tensor in reads if -1 in integers(tensor.shapeSignature)]
        for tensor in open_reads:
            tensor.shape = tensor.shapeSignature = None
        return bool(open_reads)

    def expose(self, index: int, inputs: dict[str, int], outputs: dict[str, int]) -> str:
        """Makes these tensors a subgraph's ports and the model's one signature; returns its key."""
        subgraph = self.subgraphs[index]
        subgraph.inputs = list(dict.fromkeys([*subgraph.inputs, *inputs.values()]))
        subgraph.outputs = list(dict.fromkeys(outputs.values()))
        signature = schema.SignatureDefT()
        signature.signatureKey, signature.subgraphIndex = "main", index
        signature.inputs, signature.outputs = _tensor_maps(inputs), _tensor_maps(outputs)
        self._model.signatureDefs = self.signatures = [signature]
        return "main"

    def to_bytes(self) -> bytes:
        model = self._model
        for buffer in model.buffers or ():
            if buffer.offset > _NO_OFFSET:
                buffer.data = self._slice(buffer.offset, buffer.size)
                buffer.offset = buffer.size = 0
        for op in (op for subgraph in self.subgraphs for op in subgraph.operators):
            if (offset := op.largeCustomOptionsOffset) > _NO_OFFSET:
                op.customOptions = self._slice(offset, op.largeCustomOptionsSize)
                op.largeCustomOptionsOffset = op.largeCustomOptionsSize = 0
        # This one orders operators by their positions, which lifting changes.
        model.metadata = [
            m for m in model.metadata or () if m.name != b"model_control_dependencies"
        ]
        builder = _AligningBuilder(min(len(self._content) + (1 << 16), 1 << 31))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _slice(self, offset: int, size: int) -> Any:
        return np.frombuffer(self._content, np.uint8, size, offset)

    def _code(self, op: Any) -> int:
        code = self._model.operatorCodes[op.opcodeIndex]
        return int(max(code.builtinCode, code.deprecatedBuiltinCode))

    def _ops(self, subgraph: Any, code: int) -> list[Any]:
        return [op for op in subgraph.operators if self._code(op) == code]

    def _called(self, subgraph: Any) -> Iterator[tuple[Any, Any]]:
        """Each subgraph that control flow reaches from this one, with the operator that does."""
        for op in subgraph.operators:
            options = op.builtinOptions or op.builtinOptions2
            if options is None or self._code(op) == Op.CALL_ONCE:
                continue
            for field, value in vars(options).items():
                if "subgraph" in field.lower() and value is not None:
                    for index in np.ravel(value):
                        yield op, self.subgraphs[index]
                        yield from self._called(self.subgraphs[index])


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """The schema aligns weights, and kernels count on it, but the generated Python doesn't."""

    def CreateNumpyVector(self, x: Any) -> Any:
        self.Prep(_ALIGNMENT, x.nbytes)
        return super().CreateNumpyVector(x)


def text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def integers(vector: Any) -> list[int]:
    return [] if vector is None else [int(i) for i in vector]


def _add_tensor_like(subgraph: Any, index: int) -> int:
    tensor = copy.copy(subgraph.tensors[index])
    tensor.buffer = 0
    subgraph.tensors.append(tensor)
    return len(subgraph.tensors) - 1


def _tensor_maps(tensors: dict[str, int]) -> list[Any]:
    maps = [schema.TensorMapT() for _ in tensors]
    for entry, (name, index) in zip(maps, tensors.items(), strict=True):
        entry.name, entry.tensorIndex = name, index
    return maps


def _op_name(code: int) -> str:
    return next(str(name) for name, number in vars(Op).items() if number == code)
