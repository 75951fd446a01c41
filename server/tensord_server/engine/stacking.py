"""One executable for several calls of a plan, made of the same kernels as that for one call.

A value is the same for all calls, or is `Many`. Small values are stacked, so that a product with
shared weights reads them once for all calls. Large ones stay apart: stacking a call's state would
copy it, and the copy costs more than the batch saves.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tensord.ir.errors import Error
from tensord.ir.graph import Node
from tensord_server.engine import costs
from tensord_server.engine.budget import Memory
from tensord_server.engine.compiled import Compiled, Layout
from tensord_server.engine.evaluator import CONTEXT
from tensord_server.engine.gpu import Gpu, Operand
from tensord_server.engine.kernels import Array, Kernel, kernel_for
from tensord_server.engine.memory import Buffer
from tensord_server.engine.plan import Plan
from tensord_server.engine.staging import Failure, Watch

_PRODUCTS = frozenset(["matmul", "conv"])
# An operand of one call that is larger than this isn't stacked, except to meet shared weights.
_STACKED_BYTES = 64 << 10

_concat = kernel_for(Node("concat", attributes=(("axis", 0),)), jnp)


class Batch(NamedTuple):
    size: int
    # The inputs that are the same tensor in every call.
    shared: tuple[int, ...]


class Many:
    """A value for each call. It is made in one of its two forms, and gives the other if asked."""

    def __init__(self, size: int, *, rows: Sequence[Any] = (), stacked: Any = None) -> None:
        self._size = size
        self._rows, self._stacked = rows, stacked

    def rows(self) -> Sequence[Any]:
        if not self._rows:
            self._rows = [_row(self._stacked, i) for i in range(self._size)]
        return self._rows

    def stacked(self) -> Any:
        if self._stacked is None:
            self._stacked = jax.tree.map(lambda *xs: _concat(*[x[None] for x in xs]), *self._rows)
        return self._stacked


def _row(stacked: Any, i: int) -> Any:
    return jax.tree.map(lambda x: jax.lax.index_in_dim(x, i, keepdims=False), stacked)


class BatchLayout(Layout):
    """Has each argument and result of a single call once for every call, but the shared ones."""

    def __init__(self, plan: Plan, gpu: Gpu | None, batch: Batch) -> None:
        super().__init__(plan, gpu)
        graph, self.size = plan.graph, batch.size
        self.shared = list(batch.shared)
        self.read = [i for i in self.read if i not in batch.shared]
        common = set(batch.shared)
        # The values that each call computes for itself.
        self._apart: set[int] = set()
        unstacked = set(range(len(graph.inputs))) - common
        for value, node in enumerate(graph.nodes, len(graph.inputs)):
            if common.issuperset(node.inputs):
                common.add(value)
                continue
            own = max([graph.sizes[i] for i in node.inputs if i in unstacked], default=0)
            weights = max([graph.sizes[i] for i in node.inputs if i in common], default=0)
            if own > _STACKED_BYTES and not (weights >= own and multiplies(node)):
                self._apart.add(value)
                unstacked.add(value)
        self._common = common
        # Stacking an input and splitting an output also take a node for each call.
        ends = len(self.donated) + len(self.read) + len(graph.outputs)
        self.nodes += (batch.size - 1) * (len(self._apart) + ends)
        in_variables = {value for i in plan.patched_in_place for value in plan.patches[i]}
        own_bytes = costs.peak_bytes(graph, common | in_variables)
        self.peak_bytes += (batch.size - 1) * own_bytes

    def compile(self) -> jax.stages.Compiled:
        evaluate, size, own = self._evaluator(), self.size, self.donated + self.read

        def program(*given: Array) -> list[Array]:
            inputs = dict(zip(self.shared, given[size * len(own) :], strict=True))
            for position, i in enumerate(own):
                inputs[i] = Many(size, rows=given[position * size : (position + 1) * size])
            watch = Watch(Failure())
            results = evaluate([*map(inputs.get, range(len(self.plan.graph.inputs)))], watch)
            calls = zip(*[self._rows(x) for x in (watch.failure, *results)], strict=True)
            return _interleaved([self._arranged(outputs, failure) for failure, *outputs in calls])

        inputs = _interleaved([own] * size) + self.shared
        return self._compile(program, inputs, size * len(self.donated))

    def load(self, executable: jax.stages.Compiled) -> "CompiledBatch":
        return CompiledBatch(self, executable)

    def _rows(self, value: Any) -> Sequence[Any]:
        return value.rows() if type(value) is Many else [value] * self.size

    def _bind(self, value: int, node: Node) -> tuple[Kernel, tuple[int, ...]]:
        kernel, operands = super()._bind(value, node)
        if node.op == "matmul" and value not in self._common:
            kernel, operands = self._untransposed(kernel, *operands)
        lift = self._each if value in self._apart else self._stacked
        if CONTEXT not in operands:
            return functools.partial(lift, kernel), operands

        def checked(failure: Failure, *arguments: Array) -> tuple[Array, Failure]:
            watch = Watch(failure)
            return kernel(watch, *arguments), watch.failure

        def watched(watch: Watch, *arguments: Any) -> Any:
            both = lift(checked, watch.failure, *arguments)
            result, watch.failure = self._split(both, is_apart=value in self._apart)
            return result

        return watched, operands

    def _split(self, pair: Any, *, is_apart: bool) -> Sequence[Any]:
        if type(pair) is not Many:
            return list(pair)
        if is_apart:
            return [Many(self.size, rows=rows) for rows in zip(*pair.rows(), strict=True)]
        return [Many(self.size, stacked=half) for half in pair.stacked()]

    def _each(self, kernel: Kernel, *operands: Any) -> Many:
        calls = zip(*map(self._rows, operands), strict=True)
        return Many(self.size, rows=[kernel(*call) for call in calls])

    def _stacked(self, kernel: Kernel, *operands: Any) -> Any:
        axes = [0 if type(x) is Many else None for x in operands]
        if 0 not in axes:
            return kernel(*operands)
        arguments = [x.stacked() if type(x) is Many else x for x in operands]
        return Many(self.size, stacked=jax.vmap(kernel, axes)(*arguments))

    def _untransposed(self, matmul: Kernel, a: int, b: int) -> tuple[Kernel, tuple[int, ...]]:
        """Takes `a @ b` as `(b.T @ a.T).T` if that reads shared weights as they are stored.

        On a CPU, that is from a fifth to six times faster.
        """
        if (weights := self._transposed_from(b)) is not None:
            return lambda w, x: _flipped(matmul(w, _flipped(x))), (weights, a)
        if (weights := self._transposed_from(a)) is not None:
            return lambda x, w: _flipped(matmul(_flipped(x), w)), (b, weights)
        return matmul, (a, b)

    def _transposed_from(self, value: int) -> int | None:
        graph = self.plan.graph
        if value in self._common and value >= len(graph.inputs):
            op, operands, attributes = graph.nodes[value - len(graph.inputs)]
            if op == "permute_dims" and dict(attributes)["axes"] == (1, 0):
                return operands[0]
        return None


class Call(NamedTuple):
    inputs: Sequence[Buffer]
    claimed: list[int]


class CompiledBatch(Compiled):
    def __init__(self, layout: BatchLayout, executable: jax.stages.Compiled) -> None:
        super().__init__(layout, executable)
        self.size, self._shared = layout.size, layout.shared

    def check(self, inputs: Sequence[Buffer]) -> None:
        for i in (*self.donated, *self._read):
            inputs[i].check_intact()
        super().check(inputs)

    def run_all(self, calls: Sequence[Call], memory: Memory) -> list[list[Buffer] | Error]:
        """Each call's outputs or its error. They have all passed `check`."""
        arguments = _interleaved([self._arguments(*call) for call in calls])
        shared = [calls[0].inputs[i] for i in self._shared]
        arguments += map(Operand if self.gpu else Buffer.for_xla, shared)
        results = self._execute(arguments, *[call.inputs for call in calls])
        outcomes: list[list[Buffer] | Error] = []
        for place, call in enumerate(calls):
            try:
                outcomes.append(self._outputs(results[place :: self.size], *call, memory))
            except Error as error:
                outcomes.append(error.with_traceback(None))
        return outcomes


def _interleaved(lists: Sequence[Sequence[Any]]) -> list[Any]:
    return [item for items in zip(*lists, strict=True) for item in items]


def _flipped(x: Array) -> Array:
    return x.mT if x.ndim > 1 else x


def multiplies(node: Node) -> bool:
    inner = (n.op for body in node.bodies for graph in body.walk() for n in graph.nodes)
    return node.op in _PRODUCTS or not _PRODUCTS.isdisjoint(inner)
