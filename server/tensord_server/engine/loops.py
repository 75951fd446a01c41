"""Loops on the NumPy tier."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from tensord.ir.graph import Graph
from tensord_server.engine.evaluator import Evaluator
from tensord_server.engine.kernels import Array
from tensord_server.engine.overwriting import find_in_place, scatter_chain


class LoopBody:
    """A carried tensor that only scatters change is copied once, and then patched in place."""

    def __init__(
        self, graph: Graph, carried: int, evaluator: Callable[[Graph, set[int]], Evaluator]
    ) -> None:
        chains = {i: scatter_chain(graph, graph.outputs[i], i) for i in range(carried)}
        in_place, self._patched = find_in_place(graph, {i: c for i, c in chains.items() if c})
        self._evaluate = evaluator(graph, in_place)
        self.carried = carried
        self.stacked_types = [graph.types[output] for output in graph.outputs[carried:]]

    def start(self, operands: Sequence[Array]) -> list[Array]:
        carry = list(operands[: self.carried])
        for i in self._patched:
            carry[i] = np.array(carry[i], order="C")
        return carry

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        # The loop patches its own copies, so there is nothing to undo.
        results = list(self._evaluate(arguments, deque(maxlen=0)))
        for i in self._patched:
            for other in range(self.carried):
                if other not in self._patched and np.may_share_memory(results[other], results[i]):
                    results[other] = results[other].copy()
        return results


def scan(*operands: Array, body: LoopBody, scanned: int, length: int) -> list[Array]:
    carry, end = body.start(operands), body.carried + scanned
    xs, captured = operands[body.carried : end], operands[end:]
    stacked = [np.empty((length, *shape), dtype) for dtype, shape in body.stacked_types]
    for step in range(length):
        results = body([*carry, *[x[step, ...] for x in xs], *captured])
        carry = results[: body.carried]
        for ys, y in zip(stacked, results[body.carried :], strict=True):
            ys[step, ...] = y
    return carry + stacked


def while_loop(*operands: Array, test: Evaluator, body: LoopBody, length: int) -> list[Array]:
    carry, captured = body.start(operands), operands[body.carried :]
    for _ in range(length):
        if not test([*carry, *captured])[0]:
            break
        carry = body([*carry, *captured])
    return carry
