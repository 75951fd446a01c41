"""The one loop that evaluates a graph. With NumPy it interprets; under `jax.jit` it compiles."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tensord.ir.graph import Graph, Node
from tensord_server.engine.kernels import Array, Kernel

# As an operand's number: the run's `context`, for kernels that keep notes.
CONTEXT = -1
# Smaller values aren't worth the time that freeing them early takes.
_FREE_BYTES = 4096


class Step(NamedTuple):
    result: int
    kernel: Kernel
    # Picks its operands from the values.
    operands: Callable[[list[Array]], Sequence[Array]]
    # The values that nothing needs after this step.
    dead: Sequence[int]


class Evaluator:
    def __init__(
        self,
        graph: Graph,
        bind: Callable[[int, Node], tuple[Kernel, tuple[int, ...]]],
        order: Iterable[int] | None = None,
    ) -> None:
        """`bind` gives each node's kernel and operands. By default, `order` is the graph's."""
        first = len(graph.inputs)
        self._outputs, self._blanks = _picker(graph.outputs), [None] * len(graph.nodes)
        self._steps: list[Step] = []
        needed = {*graph.outputs, CONTEXT}
        for value in reversed([*(range(first, len(graph.types)) if order is None else order)]):
            kernel, operands = bind(value, graph.nodes[value - first])
            dead = [i for i in operands if i not in needed and graph.sizes[i] > _FREE_BYTES]
            needed.update(operands)
            self._steps.append(Step(value, kernel, _picker(operands), dead))
        self._steps.reverse()

    def __call__(self, arguments: Sequence[Array], context: Any = None) -> Sequence[Array]:
        values = [*arguments, *self._blanks, context]
        for result, kernel, operands, dead in self._steps:
            values[result] = kernel(*operands(values))
            for i in dead:
                values[i] = None
        return self._outputs(values)


def _picker(numbers: Sequence[int]) -> Callable[[list[Array]], Sequence[Array]]:
    if len(numbers) > 1:
        return operator.itemgetter(*numbers)
    # For one number itemgetter would give the item rather than a sequence.
    return operator.itemgetter(slice(numbers[0], numbers[0] + 1 or None) if numbers else slice(0))
