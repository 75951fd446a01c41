"""Graphs as functions for JAX to trace: their range checks, control flow and gradients.

An executable cannot raise. So the first failure is a value, which goes into each branch, loop and
gradient beside the operands and comes out beside the results. The run goes on after it, harmlessly:
a bad index is clamped, and nothing is committed.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from tensord.ir import dtypes
from tensord.ir.dtypes import DType
from tensord.ir.graph import Graph, Node
from tensord.ir.indexing import indexed_axes
from tensord_server.engine.derivatives import differentiable_kernel
from tensord_server.engine.evaluator import CONTEXT, Evaluator
from tensord_server.engine.kernels import Array, Kernel, kernel_for

# A check's message, and the dtype that it checks.
Complaint: TypeAlias = tuple[str, DType]

# For these in float32, XLA picks instructions that can miss even an exact result.
_APPROXIMATE_ON_GPU = ("divide", "floor_divide", "sqrt")


class Failure(NamedTuple):
    # The number of the complaint, or 0 while no check has failed.
    code: Array = np.int64(0)
    culprit: Array = np.int64(0)

    def unless(self, condition: Array, other: "Failure") -> "Failure":
        return Failure(*[jnp.where(condition, a, b) for a, b in zip(other, self, strict=True)])


@dataclass
class Watch:
    """The evaluator's context."""

    failure: Failure


_State: TypeAlias = tuple[list[Array], Failure]
_Function: TypeAlias = Callable[[Sequence[Array], Failure], _State]


def complaints_of(graph: Graph) -> list[Complaint]:
    """What its checks may have to say, those in its bodies included."""
    found = [
        (dict(node.attributes)["message"], inner.types[value].dtype)
        for inner in graph.walk()
        for value, node in enumerate(inner.nodes, len(inner.inputs))
        if node.op == "check_range"
    ]
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Stager:
    codes: dict[Complaint, int]
    is_for_gpu: bool = False
    is_differentiated: bool = False

    def bind(self, graph: Graph, value: int, node: Node) -> tuple[Kernel, tuple[int, ...]]:
        """For an `Evaluator` whose context is a `Watch`."""
        if node.op == "check_range" or node.bodies:
            method = getattr(self, f"_{node.op}")
            return functools.partial(method, **dict(node.attributes)), (CONTEXT, *node.inputs)
        if self.is_differentiated:
            kernel = differentiable_kernel(node, graph.types[value].dtype)
        else:
            kernel = kernel_for(node, jnp)
        is_approximate = (
            node.op in _APPROXIMATE_ON_GPU and graph.types[value].dtype == dtypes.float32
        )
        if self.is_for_gpu and is_approximate:
            return functools.partial(_in_float64, kernel), node.inputs
        return self.ordered(node, kernel), node.inputs

    def ordered(self, node: Node, kernel: Kernel) -> Kernel:
        """The kernel, made to keep the last of the updates that a scatter sets in one place."""
        # A GPU makes a scatter's writes all at once.
        if not self.is_for_gpu or node.op != "scatter" or dict(node.attributes)["mode"] != "set":
            return kernel
        key, count = dict(node.attributes)["key"], len(node.inputs) - 2

        def last_wins(*operands: Any) -> Array:
            first = len(operands) - count
            x, indices = operands[first - 2], operands[first:]
            sizes = [x.shape[axis] for axis in indexed_axes(key, x.ndim)]
            return kernel(*operands[:first], *_without_repeats(indices, sizes))

        return last_wins

    def _function(self, graph: Graph) -> _Function:
        evaluate = Evaluator(graph, functools.partial(self.bind, graph))

        def call(arguments: Sequence[Array], failure: Failure) -> _State:
            watch = Watch(failure)
            return list(evaluate(arguments, watch)), watch.failure

        return call

    def _check_range(self, watch: Watch, x: Array, *, low: int, high: int, message: str) -> Array:
        if not x.size:
            return x
        least, greatest = dtypes.integer_range(x.dtype)
        flat = x.reshape(-1)
        bad = jnp.full(flat.shape, low > greatest or high < least)
        for bound, is_past in ((low, jnp.less), (high, jnp.greater)):
            if least <= bound <= greatest:
                bad |= is_past(flat, np.array(bound, x.dtype))
        culprit = flat[jnp.argmax(bad) if x.size > 1 else 0].astype(dtypes.int64)
        this = Failure(np.int64(self.codes[message, x.dtype]), culprit)
        watch.failure = watch.failure.unless((watch.failure.code == 0) & bad.any(), this)
        return x

    def _cond(self, watch: Watch, predicate: Array, *operands: Array, yes: Graph, no: Graph) -> Any:
        branches = self._function(yes), self._function(no)
        results, watch.failure = jax.lax.cond(predicate, *branches, operands, watch.failure)
        return results

    def _scan(
        self, watch: Watch, *operands: Array, body: Graph, carried: int, scanned: int, length: int
    ) -> list[Array]:
        call, end = self._function(body), carried + scanned

        def step(state: _State, slices: Sequence[Array]) -> tuple[_State, list[Array]]:
            results, failure = call([*state[0], *slices, *operands[end:]], state[1])
            return (results[:carried], failure), results[carried:]

        start = list(operands[:carried]), watch.failure
        (carry, watch.failure), stacked = jax.lax.scan(step, start, operands[carried:end], length)
        return [*carry, *stacked]

    def _while_loop(
        self, watch: Watch, *operands: Array, test: Graph, body: Graph, length: int
    ) -> list[Array]:
        carried, check, call = len(body.outputs), self._function(test), self._function(body)

        def ask(state: _State) -> tuple[Array, Failure]:
            (goes_on,), failure = check([*state[0], *operands[carried:]], state[1])
            return goes_on & (failure.code == 0), failure

        def step(state: _State) -> _State:
            return call([*state[0], *operands[carried:]], state[1])

        loop = _reversible_loop if self.is_differentiated else _loop
        carry, watch.failure = loop(ask, step, (list(operands[:carried]), watch.failure), length)
        return carry

    def _grad(self, watch: Watch, *operands: Array, body: Graph, varied: int) -> list[Array]:
        call = replace(self, is_differentiated=True)._function(body)

        def objective(variables: Sequence[Array]) -> tuple[Array, _State]:
            results, failure = call([*variables, *operands[varied:]], watch.failure)
            return results[0], (results, failure)

        gradients, (results, watch.failure) = jax.grad(objective, has_aux=True)(operands[:varied])
        return [*gradients, *results]


def _in_float64(kernel: Kernel, *operands: Array) -> Array:
    result = kernel(*[x.astype(dtypes.float64) for x in operands])
    # Without a step in between, LLVM sees through the casts and divides in float32 after all.
    return (result * 2 * 0.5).astype(dtypes.float32)


def _without_repeats(indices: Sequence[Array], sizes: list[int]) -> Sequence[Array]:
    """Moves all but the last mention of each place out of range, where a scatter drops it."""
    if all(index.size <= 1 for index in indices) or 0 in sizes:
        return indices
    spread = jnp.broadcast_arrays(*[index.astype(dtypes.int64) for index in indices])
    flat = jnp.ravel_multi_index(spread, sizes, mode="wrap").ravel()
    order = jnp.argsort(flat, stable=True)
    is_followed = jnp.zeros(flat.shape, bool).at[order[:-1]].set(jnp.diff(flat[order]) == 0)
    return [jnp.where(is_followed.reshape(spread[0].shape), sizes[0], spread[0]), *spread[1:]]


_Ask: TypeAlias = Callable[[_State], tuple[Array, Failure]]


def _loop(ask: _Ask, step: Callable[[_State], _State], start: _State, length: int) -> _State:
    steps, (carry, failure) = jax.lax.while_loop(
        lambda counted: (counted[0] < length) & ask(counted[1])[0],
        lambda counted: (counted[0] + 1, step(counted[1])),
        (0, start),
    )
    # XLA's condition returns nothing but a flag, so ask again whether the last one failed.
    return carry, failure.unless(steps < length, ask((carry, failure))[1])


def _reversible_loop(
    ask: _Ask, step: Callable[[_State], _State], start: _State, length: int
) -> _State:
    """JAX can go backwards only through a known number of steps, so the spare ones do nothing."""

    def step_if_asked(state: _State, _: None) -> tuple[_State, None]:
        goes_on, failure = ask(state)
        return jax.lax.cond(goes_on, step, lambda same: same, (state[0], failure)), None

    # Without the checkpoint, each step would keep a copy of all that the branch closes over.
    return jax.lax.scan(jax.checkpoint(step_if_asked, prevent_cse=False), start, None, length)[0]
