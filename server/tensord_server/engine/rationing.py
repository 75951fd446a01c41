"""Bounds loops whose `max_steps` only means "many", so that those which stop early can run."""

import numpy as np

from tensord.ir import dtypes
from tensord.ir.constant import Constant
from tensord.ir.graph import Graph, Node
from tensord.ir.types import TensorType
from tensord_server.engine.kernels import OVERRUN

_COUNTER = TensorType(dtypes.int64, ())


def rationed(graph: Graph, steps: int) -> Graph:
    """The same graph, but a `while_loop` fails rather than take more than this many steps."""
    first = len(graph.inputs)
    numbers, nodes = list(range(first)), list[Node]()
    for op, inputs, attributes in graph.nodes:
        operands, settings = [numbers[i] for i in inputs], dict(attributes)
        if op != "grad":  # There, even the steps that are not taken cost time.
            settings |= {k: rationed(x, steps) for k, x in attributes if type(x) is Graph}
        if op == "while_loop" and settings["length"] > steps:
            # It carries a count of its steps, after all else that it carries.
            carried = len(settings["body"].outputs)
            operands.insert(carried, first + len(nodes))
            nodes.append(_constant(0))
            settings["test"] = _with_counter(settings["test"], carried)
            settings["body"] = _counting(_with_counter(settings["body"], carried), steps)
            settings["length"] = steps + 1
        numbers.append(first + len(nodes))
        nodes.append(Node(op, tuple(operands), tuple(settings.items())))
    return Graph(graph.inputs, tuple(nodes), tuple([numbers[i] for i in graph.outputs]))


def _with_counter(graph: Graph, position: int) -> Graph:
    def moved(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([value + (value >= position) for value in values])

    inputs = (*graph.inputs[:position], _COUNTER, *graph.inputs[position:])
    nodes = [node._replace(inputs=moved(node.inputs)) for node in graph.nodes]
    return Graph(inputs, tuple(nodes), moved(graph.outputs))


def _counting(body: Graph, steps: int) -> Graph:
    counter, one = len(body.outputs), len(body.inputs) + len(body.nodes)
    message = f"{OVERRUN}, so it was stopped after {steps} steps; lower its max_steps"
    bounds = ("high", steps), ("low", 0), ("message", message)
    counts = _constant(1), Node("add", (counter, one)), Node("check_range", (one + 1,), bounds)
    return Graph(body.inputs, (*body.nodes, *counts), (*body.outputs, one + 2))


def _constant(number: int) -> Node:
    return Node("constant", (), (("value", Constant.of(np.array(number, dtypes.int64))),))
