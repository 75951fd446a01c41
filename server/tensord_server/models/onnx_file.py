"""What ONNX Runtime doesn't tell or do: open ranks, external data, and safe integer division."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

# The data of larger tensors tells nothing about types, and would only slow their inference.
_OUTLINE_BYTES = 1024


class OnnxFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._outline = self._read()
        for graph in _graphs(self._outline.graph):
            for _, tensor in _constants(graph):
                if len(tensor.raw_data) > _OUTLINE_BYTES:
                    tensor.ClearField("raw_data")

    def _read(self) -> onnx.ModelProto:
        return onnx.load(self._path, format="protobuf", load_external_data=False)

    def ranked_ports(self) -> set[str]:
        """The inputs and outputs whose rank the file declares."""
        return {
            port.name
            for port in (*self._outline.graph.input, *self._outline.graph.output)
            for type_ in (port.type, port.type.optional_type.elem_type)
            if type_.tensor_type.HasField("shape")
        }

    def external_files(self) -> set[str]:
        """The files that hold the model's weights, relative to its folder."""
        return {
            entry.value
            for graph in _graphs(self._outline.graph)
            for _, tensor in _constants(graph)
            for entry in tensor.external_data
            if entry.key == "location"
        }

    def guarded(self) -> bytes | None:
        """The model with its risky divisions made safe, if it has any.

        The processor traps when the least int32 or int64 is divided by -1, and ONNX Runtime lets
        that end the process. So one caller's input could stop the server.
        """
        risky = self._risky_divisions()
        if not risky:
            return None
        model = self._read()
        # Inner graphs first, since rebuilding a graph copies those inside it.
        for graph in reversed(list(_graphs(model.graph))):
            nodes = [
                replacement
                for node in graph.node
                for replacement in (
                    _safe_division(node, risky[node.output[0]])
                    if node.op_type == "Div" and node.output[0] in risky
                    else [node]
                )
            ]
            graph.ClearField("node")
            graph.node.extend(nodes)
        data: bytes = model.SerializeToString()
        return data

    def _risky_divisions(self) -> dict[str, int]:
        """The element type of each, by the name of its result."""
        if not any(n.op_type == "Div" for g in _graphs(self._outline.graph) for n in g.node):
            return {}
        graphs = list(_graphs(onnx.shape_inference.infer_shapes(self._outline).graph))
        values = [value for g in graphs for value in (*g.input, *g.value_info, *g.output)]
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        inputs = {value.name for graph in graphs for value in graph.input}
        constants = {n: t for graph in graphs for n, t in _constants(graph) if n not in inputs}
        types |= {name: tensor.data_type for name, tensor in constants.items()}
        risky = {}
        for node in (node for graph in graphs for node in graph.node if node.op_type == "Div"):
            type_ = next(filter(None, map(types.get, (*node.input, *node.output))), None)
            if type_ in (TensorProto.INT32, TensorProto.INT64):
                divisor = constants.get(node.input[1])
                is_known = divisor and (
                    divisor.raw_data or divisor.int32_data or divisor.int64_data
                )
                if divisor is None or not is_known or (numpy_helper.to_array(divisor) == -1).any():
                    risky[node.output[0]] = type_
        return risky


def _safe_division(node: NodeProto, type_: int) -> list[NodeProto]:
    """Divides by 1 in place of -1, then negates, which wraps as it does in NumPy."""
    (dividend, divisor), (result,) = node.input, node.output
    minus_one, is_risky, flag, twice, safe, quotient, minus_sign, negated = (
        f"{result}/guard{step}" for step in range(8)
    )
    make = helper.make_node
    return [
        make("Constant", [], [minus_one], value=helper.make_tensor("", type_, [], [-1])),
        make("Equal", [divisor, minus_one], [is_risky]),
        make("Cast", [is_risky], [flag], to=type_),
        make("Add", [flag, flag], [twice]),
        make("Add", [divisor, twice], [safe]),
        make("Div", [dividend, safe], [quotient], name=node.name),
        make("Add", [twice, minus_one], [minus_sign]),
        make("Mul", [quotient, minus_sign], [negated]),
        make("Mul", [negated, minus_one], [result]),
    ]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _constants(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Its own tensors, each with the name of the value that it is, if it is one."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield node.output[0] if node.op_type == "Constant" else "", attribute.t
