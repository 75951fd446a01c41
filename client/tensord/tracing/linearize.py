"""From expressions to a Graph."""

import operator
from collections.abc import Iterable, Sequence

from tensord.array.expr import Expr, TupleExpr
from tensord.ir.constant import Constant
from tensord.ir.graph import Graph, Node
from tensord.ir.types import TensorType

_serial = operator.attrgetter("serial")


def pending_ops(roots: Iterable[Expr]) -> list[Expr]:
    """The ops that the roots need, in the order that they were recorded."""
    found = {root for root in roots if root.depth}
    stack = list(found)
    while stack:
        for operand in stack.pop().operands:
            if operand.depth and operand not in found:
                found.add(operand)
                stack.append(operand)
    return sorted(found, key=_serial)


def sibling_items(ops: Sequence[Expr]) -> list[Expr]:
    """The other live results of those ops that have several. Left out, each would run it again."""
    items = [item() for op in ops if type(op) is TupleExpr for item in op.items]
    known = set(ops) if items else ()
    return [item for item in items if item is not None and item.depth and item not in known]


def build_graph(
    inputs: Sequence[TensorType],
    numbers: dict[Expr, int],
    ops: Sequence[Expr],
    outputs: Sequence[Expr],
) -> Graph:
    """A graph in which the leaves in `numbers` are those inputs, and the others are constants."""
    numbers = dict(numbers)
    nodes: list[Node] = []

    def number(expr: Expr) -> int:
        if expr not in numbers:
            assert expr.data is not None
            numbers[expr] = len(inputs) + len(nodes)
            nodes.append(Node("constant", (), (("value", Constant.of(expr.data)),)))
        return numbers[expr]

    for expr in ops:
        node = Node(expr.op, tuple(map(number, expr.operands)), expr.attributes)
        numbers[expr] = len(inputs) + len(nodes)
        nodes.append(node)
    results = tuple(map(number, outputs))
    return Graph(tuple(inputs), tuple(nodes), results)
