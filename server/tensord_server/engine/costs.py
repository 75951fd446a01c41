"""Estimates of what a graph takes, which are made before it runs and must not be far too low."""

import math
from collections import Counter
from collections.abc import Collection

from tensord.ir.dtypes import KINDS, bfloat16, float16
from tensord.ir.graph import Graph, Node
from tensord.ir.indexing import selected_shape
from tensord.ir.linalg import FACTORS
from tensord.ir.shapes import broadcast
from tensord.ir.types import TensorType
from tensord_server.engine.overwriting import last_uses

# These take scratch memory of several times the largest of their result and operands.
_SCRATCH_FACTORS = {
    **dict.fromkeys(["sort", "argsort", "top_places"], 7),
    **dict.fromkeys(FACTORS, 10),
    "fourier": 12,
    "isin": 12,
    "true_places": 24,
    **dict.fromkeys(["cumulative_sum", "floor_divide", "log10", "threefry"], 4),
    **dict.fromkeys(["argmax", "argmin"], 1),
}
# These compute with 16-bit floats on float32 copies of their operands and result.
_WIDENING = {
    *("erf", "floor_divide", "hypot", "log10", "log2", "logaddexp", "remainder", "sign"),
    *("argmax", "argmin", "cumulative_prod", "cumulative_sum", "max", "min", "prod", "sum"),
    *("conv", "matmul", "searchsorted"),
}
# For each element that NumPy casts from a float to an integer, by way of float64.
_SATURATING_BYTES = 18
# About how often these touch each element.
_PASSES = dict.fromkeys(["sort", "argsort", "top_places", "searchsorted", "isin", "fourier"], 16)
# What a node costs before it touches any element, counted in elements.
_NODE_WORK = 2000
# What it costs to write one element through an index.
_SCATTER_WORK = 8
# How many times over JAX traces a body: a gradient has a forward pass and a longer backward one.
_TRACINGS = {"grad": 3, "while_loop": 2}


def peak_bytes(graph: Graph, in_inputs: Collection[int] = ()) -> int:
    """The most that its results and intermediates hold at once. Some may lie `in_inputs`."""
    first, last = len(graph.inputs), last_uses(graph)
    freed: Counter[float] = Counter()
    live = peak = 0
    for value, node in enumerate(graph.nodes, first):
        is_view = node.op == "reshape" and node.inputs[0] < first and last[value] < math.inf
        size = 0 if is_view or value in in_inputs else graph.sizes[value]
        needed = max(size, _scratch_bytes(graph, value))
        if node.op == "grad":
            needed += _tape_bytes(node.bodies[0])
        elif node.attributes:
            needed += max(map(peak_bytes, node.bodies), default=0)
        peak = max(peak, live + needed)
        freed[last[value]] += size
        live += size - freed.pop(value, 0)
    return peak


def _tape_bytes(graph: Graph) -> int:
    """The backward pass may need every value of every step."""
    total = 0
    for value, node in enumerate(graph.nodes, len(graph.inputs)):
        total += max(graph.sizes[value], _scratch_bytes(graph, value))
        if node.bodies:
            step = sum(map(_tape_bytes, node.bodies)) + _carry_bytes(node)
            total += step * (2 if node.op == "grad" else _steps(node))
    return total


def _carry_bytes(node: Node) -> int:
    body = node.bodies[0]
    return sum(body.sizes[output] for output in body.outputs)


def _scratch_bytes(graph: Graph, value: int) -> int:
    op, operands, _ = graph.nodes[value - len(graph.inputs)]
    scratch = _workspace_bytes(graph, value)
    if op in _WIDENING and graph.types[operands[0]].dtype in (float16, bfloat16):
        return 2 * (scratch + sum(graph.sizes[i] for i in (value, *operands)))
    return scratch


def _workspace_bytes(graph: Graph, value: int) -> int:
    op, operands, attributes = node = graph.nodes[value - len(graph.inputs)]
    if op == "scatter":
        # What was there, what replaces it, and the indices as int64, broadcast against each other.
        places = math.prod(broadcast(*(graph.types[i].shape for i in operands[2:])))
        return 2 * _selection(graph, node).footprint + 8 * places * len(operands[2:])
    if op == "astype":
        source, target = graph.types[operands[0]], graph.types[value]
        is_saturating = KINDS[source.dtype] == "f" and KINDS[target.dtype] in "iu"
        return graph.sizes[value] + _SATURATING_BYTES * target.size * is_saturating
    if op == "conv":
        # XLA may lay out the padded input, and the windows of one image side by side.
        x, weight, result = (graph.types[i] for i in (*operands, value))
        settings = dict(attributes)
        spans = map(sum, zip(x.shape[2:], settings["before"], settings["after"], strict=True))
        padded = math.prod([*x.shape[:2], *spans])
        windows = math.prod([x.shape[1], *weight.shape[2:], *result.shape[2:]])
        return graph.sizes[value] + (padded + windows) * x.dtype.itemsize
    if op not in _SCRATCH_FACTORS:
        return 0
    return _SCRATCH_FACTORS[op] * max(graph.sizes[i] for i in (value, *operands))


def _selection(graph: Graph, scatter: Node) -> TensorType:
    """What it writes. Places may repeat, so this can be far larger than any of its operands."""
    x, _, *indices = (graph.types[i] for i in scatter.inputs)
    return TensorType(x.dtype, selected_shape(x.shape, dict(scatter.attributes)["key"], indices))


def work(graph: Graph) -> int:
    """A bound on the elements that interpreting it touches, if each loop goes all the way."""
    sizes, total = graph.sizes, 0
    for value, node in enumerate(graph.nodes, len(graph.inputs)):
        touched = max([sizes[value], *[sizes[i] for i in node.inputs]])
        inner = graph.types[node.inputs[0]].shape[-1] if node.op == "matmul" else 0
        if node.op == "conv":
            inner = math.prod(graph.types[node.inputs[1]].shape[1:])
        elif node.op == "scatter" and len(node.inputs) > 2:
            touched = max(touched, _SCATTER_WORK * _selection(graph, node).size)
        passes = _PASSES.get(node.op, 1)
        if node.op in FACTORS:  # Cubic, and with a call for each matrix however small.
            passes = 256 + 4 * min(graph.types[node.inputs[0]].shape[-2:])
        total += _NODE_WORK + passes * touched + inner * graph.types[value].size
        if node.attributes and node.bodies:
            step = _NODE_WORK + _carry_bytes(node) + sum(map(work, node.bodies))
            total += (3 if node.op == "grad" else _steps(node)) * step
    return total


def traced_nodes(graph: Graph) -> int:
    """About how many nodes XLA would get."""
    nested = (
        _TRACINGS.get(node.op, 1) * traced_nodes(body)
        for node in graph.nodes
        for body in node.bodies
    )
    return len(graph.nodes) + sum(nested)


def _steps(node: Node) -> int:
    """How often its bodies may run. Even for no steps, they are compiled."""
    steps: int = dict(node.attributes).get("length", 1)
    return max(steps, 1)
