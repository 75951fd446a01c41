"""Which ops may write into their operand, rather than into a copy."""

import math
from collections.abc import Callable, Collection

from tensord.ir.graph import Graph, Node

_VIEWS = ("broadcast_to", "gather", "permute_dims", "reshape")
# A smaller result comes from NumPy's own cache, and costs no more when it is new.
_RECYCLED_BYTES = 16 << 10


def last_uses(graph: Graph) -> dict[int, float]:
    """For each value that is used, the last value that is computed from it. Outputs outlast all."""
    nodes = enumerate(graph.nodes, len(graph.inputs))
    last: dict[int, float] = {i: value for value, node in nodes for i in node.inputs}
    return last | dict.fromkeys(graph.outputs, math.inf)


def scatter_chain(graph: Graph, value: int, origin: int) -> list[int]:
    """The scatters that lead from `origin` to `value`, if nothing else does."""
    chain, first = [], len(graph.inputs)
    while value >= first and graph.nodes[value - first].op == "scatter":
        chain.append(value)
        value = graph.nodes[value - first].inputs[0]
    return chain[::-1] if value == origin else []


def find_in_place(graph: Graph, patches: dict[int, list[int]]) -> tuple[set[int], list[int]]:
    """Those scatters, and the inputs that they overwrite. `patches` has the inputs' chains."""
    first, last = len(graph.inputs), last_uses(graph)
    scatters = {v: n.inputs for v, n in enumerate(graph.nodes, first) if n.op == "scatter"}
    ends = {v for v, (x, *rest) in scatters.items() if last[x] == v and x not in rest}
    inputs = [i for i, chain in patches.items() if ends.issuperset(chain)]
    in_place = {value for value in ends if scatters[value][0] in scatters}
    return in_place | {patches[i][0] for i in inputs}, inputs


def find_recycled(graph: Graph, is_ufunc: Callable[[Node], bool]) -> dict[int, int]:
    """The elementwise values that can take the place of an intermediate, and which that is."""
    if max(graph.sizes, default=0) < _RECYCLED_BYTES:
        return {}
    last, recycled = last_uses(graph), {}
    # The values whose memory is their own, and of which there is no view.
    private: set[int] = set()
    for value, node in enumerate(graph.nodes, len(graph.inputs)):
        is_elementwise = (
            graph.sizes[value] >= _RECYCLED_BYTES and not node.bodies and is_ufunc(node)
        )
        if not is_elementwise and node.op != "matmul":
            private.difference_update(node.inputs)
            continue
        for i in node.inputs if is_elementwise else ():
            if i in private and last[i] == value and graph.types[i] == graph.types[value]:
                recycled[value] = i
        private.add(value)
    return recycled


def find_exposed(graph: Graph, in_place: Collection[int]) -> set[int]:
    """The values that may be views of what is overwritten, and must be copied if they are."""
    if not in_place:
        return set()
    first, last, exposed = len(graph.inputs), last_uses(graph), set()
    # For each value that may share such memory, the scatter that overwrites it.
    due = {graph.nodes[value - first].inputs[0]: value for value in in_place}
    for value, node in enumerate(graph.nodes, first):
        if value not in in_place and (times := [due[i] for i in node.inputs if i in due]):
            if node.op in _VIEWS and last.get(value, value) < min(times):
                due[value] = min(times)
            else:
                exposed.add(value)
    return exposed
