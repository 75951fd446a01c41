"""Graphs made from graphs."""

from collections.abc import Iterator, Sequence

from tensord.ir.dtypes import KINDS
from tensord.ir.graph import Attributes, Graph, Node
from tensord.ir.indexing import bounds_message, indexed_axes


def subgraph(
    graph: Graph, outputs: Sequence[int], *, checked: bool = False, trusted: int = 0
) -> Graph:
    """The nodes that these outputs need. The inputs stay as they are.

    With `checked`, each operand that can make its op fail first passes through a `check_range`.
    That is then the only op that fails, and both tiers can report it alike. The first
    `trusted` inputs have been checked already.
    """
    first = len(graph.inputs)
    numbers = {value: value for value in range(first)}
    nodes: list[Node] = []
    for value in sorted(graph.ancestors(outputs)):
        if value < first:
            continue
        node = graph.nodes[value - first]
        operands = [numbers[i] for i in node.inputs]
        for position, bounds in _bounds(graph, node) if checked else ():
            operand = node.inputs[position]
            if operand >= trusted and not _is_known_within(graph, operand, bounds):
                nodes.append(Node("check_range", (operands[position],), bounds))
                operands[position] = first + len(nodes) - 1
        numbers[value] = first + len(nodes)
        attributes = _with_checked_bodies(node) if checked and graph.bodies else node.attributes
        nodes.append(Node(node.op, tuple(operands), attributes))
    result = Graph(graph.inputs, tuple(nodes), tuple([numbers[value] for value in outputs]))
    return graph if result == graph else result


def _with_checked_bodies(node: Node) -> Attributes:
    trusted = len(node.inputs) if node.op == "grad" else 0
    return tuple(
        (key, subgraph(x, x.outputs, checked=True, trusted=trusted) if type(x) is Graph else x)
        for key, x in node.attributes
    )


def _bounds(graph: Graph, node: Node) -> Iterator[tuple[int, Attributes]]:
    if node.op in ("gather", "scatter"):
        shape = graph.types[node.inputs[0]].shape
        axes = indexed_axes(dict(node.attributes)["key"], len(shape))
        for position, axis in enumerate(axes, len(node.inputs) - len(axes)):
            yield position, _range(-shape[axis], shape[axis] - 1, bounds_message(axis, shape[axis]))
    elif node.op == "pow" and KINDS[graph.types[node.inputs[1]].dtype] == "i":
        yield 1, _range(0, 2**63 - 1, "pow: cannot raise an integer to the negative power {}")
    elif node.op == "grad":
        # Its body always runs, so its operands can be checked outside, and often before the step.
        body = subgraph(node.bodies[0], node.bodies[0].outputs)
        for inner in body.nodes:
            for position, bounds in _bounds(body, inner):
                if inner.inputs[position] < len(body.inputs):
                    yield inner.inputs[position], bounds


def _range(low: int, high: int, message: str) -> Attributes:
    return ("high", high), ("low", low), ("message", message)


def _is_known_within(graph: Graph, value: int, bounds: Attributes) -> bool:
    if value < len(graph.inputs):
        return False
    op, operands, attributes = graph.nodes[value - len(graph.inputs)]
    if op == "reshape" and operands[0] >= len(graph.inputs):
        op, _, attributes = graph.nodes[operands[0] - len(graph.inputs)]
    (_, high), (_, low), _ = bounds
    if op == "constant":
        elements = attributes[0][1].array()
        return elements.size == 0 or low <= int(elements.min()) <= int(elements.max()) <= high
    return op == "iota" and attributes[0][1] - 1 <= high
