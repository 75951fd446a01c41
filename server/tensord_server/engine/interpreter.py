"""The NumPy tier. It starts at once, and wins on the smallest programs."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord.ir.dtypes import HostArray
from tensord.ir.graph import Graph, Node
from tensord.ir.indexing import native_index
from tensord_server.engine.evaluator import CONTEXT, Evaluator
from tensord_server.engine.kernels import Array, Kernel, kernel_for, scatter_in_place
from tensord_server.engine.memory import Buffer, Memory
from tensord_server.engine.plan import Plan

# An array, a place in it, and what was there before the step.
_Undo = list[tuple[HostArray, tuple[Any, ...], Array]]


def ignore_float_errors() -> None:
    """Overflow and NaN are results here, not warnings. Call it in each thread that interprets."""
    np.seterr(all="ignore")


def numpy_evaluator(graph: Graph) -> Evaluator:
    return Evaluator(graph, lambda _, node: (_numpy_kernel(node), node.inputs))


def _numpy_kernel(node: Node) -> Kernel:
    """Does now whatever of a kernel's work is the same at every run."""
    kernel = kernel_for(node, np)
    if node.op == "constant":
        array = kernel()
        return itertools.repeat(array).__next__
    if node.op == "gather" and len(node.inputs) == 1:
        return operator.itemgetter(native_index(dict(node.attributes)["key"], ()))
    return kernel


class Interpreted:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        first = len(plan.graph.inputs)
        self._overwritten = {plan.graph.nodes[value - first].inputs[0] for value in plan.in_place}
        self._evaluate = Evaluator(plan.graph, self._bind)
        self._patched = {plan.replaced.index(i): i for i in plan.patched_in_place}

    def _bind(self, value: int, node: Node) -> tuple[Kernel, tuple[int, ...]]:
        if value in self._plan.in_place:
            return _patching(**dict(node.attributes)), (CONTEXT, *node.inputs)
        kernel = _numpy_kernel(node)
        is_at_risk = not self._overwritten.isdisjoint(node.inputs)
        return _never_a_view(kernel) if is_at_risk else kernel, node.inputs

    def run(self, inputs: Sequence[Buffer], claimed: list[int], memory: Memory) -> list[Buffer]:
        """The graph's outputs. It may overwrite the claimed inputs, unless it fails."""
        plan = self._plan
        arguments: list[Any] = [None] * len(inputs)
        for i in plan.used:
            arguments[i] = inputs[i].host()
        # The outputs that are patched inputs, and the buffers of those that needed no copy.
        reused: dict[int, Buffer] = {}
        for position, i in self._patched.items():
            if i in claimed:
                arguments[i], reused[position] = inputs[i].writable(), inputs[i]
            else:
                arguments[i] = arguments[i].copy()
        undo: _Undo = []
        try:
            outputs: list[Buffer] = []
            taken = set(map(id, arguments))
            for position, result in enumerate(self._evaluate(arguments, undo)):
                type_ = plan.output_types[position]
                if position in reused:
                    outputs.append(reused[position].share())
                    continue
                # A buffer must own its memory alone, in row-major order.
                is_own = (
                    type(result) is np.ndarray and result.base is None and result.flags.c_contiguous
                )
                if (not is_own or id(result) in taken) and position not in self._patched:
                    result = np.array(result, type_.dtype, order="C")
                taken.add(id(result))
                outputs.append(Buffer.of(type_, result, memory))
        except BaseException:
            for array, index, before in reversed(undo):
                array[index] = before
            raise
        return outputs


def _patching(key: tuple[Any, ...], mode: str) -> Kernel:
    def kernel(undo: _Undo, x: HostArray, updates: Array, *indices: Array) -> HostArray:
        index = native_index(key, indices)
        undo.append((x, index, x[index].copy()))
        scatter_in_place(x, updates, index, mode)
        return x

    return kernel


def _never_a_view(kernel: Kernel) -> Kernel:
    def copying(*operands: Array) -> Array:
        result = kernel(*operands)
        is_view = any(np.may_share_memory(result, operand) for operand in operands)
        return result.copy() if is_view else result

    return copying
