"""The NumPy tier. It starts at once, and wins on the smallest programs."""

import functools
import itertools
import operator
from collections.abc import Collection, MutableSequence, Sequence
from typing import Any

import numpy as np

from tensord.ir.dtypes import HostArray
from tensord.ir.graph import Graph, Node
from tensord.ir.indexing import native_index
from tensord_server.engine import loops
from tensord_server.engine.budget import Memory
from tensord_server.engine.evaluator import CONTEXT, Evaluator
from tensord_server.engine.kernels import Array, Kernel, kernel_for, scatter_in_place
from tensord_server.engine.memory import Buffer
from tensord_server.engine.overwriting import find_exposed, find_recycled
from tensord_server.engine.plan import Plan

# An array, a place in it, and what was there before the step.
_Undo = MutableSequence[tuple[HostArray, tuple[Any, ...], Array]]


def ignore_float_errors() -> None:
    """Overflow and NaN are results here, not warnings. Call it in each thread that interprets."""
    np.seterr(all="ignore")


def numpy_evaluator(graph: Graph, in_place: Collection[int] = ()) -> Evaluator:
    """The scatters `in_place` overwrite their operands, and note in the context what was there."""
    exposed = find_exposed(graph, in_place)
    recycled = find_recycled(graph, lambda node: type(kernel_for(node, np)) is np.ufunc)

    def bind(value: int, node: Node) -> tuple[Kernel, tuple[int, ...]]:
        if value in in_place:
            return _patching(**dict(node.attributes)), (CONTEXT, *node.inputs)
        if value in recycled:
            return functools.partial(_into, kernel_for(node, np)), (recycled[value], *node.inputs)
        kernel = _nested_kernel(node) if graph.bodies and node.bodies else _numpy_kernel(node)
        return _never_a_view(kernel) if value in exposed else kernel, node.inputs

    return Evaluator(graph, bind)


def _into(ufunc: Kernel, out: HostArray, *operands: Array) -> Array:
    return ufunc(*operands, out=out)


def _nested_kernel(node: Node) -> Kernel:
    settings = dict(node.attributes)
    if node.op == "cond":
        yes, no = numpy_evaluator(settings["yes"]), numpy_evaluator(settings["no"])
        return lambda predicate, *operands: list((yes if predicate else no)(operands))
    carried = settings.pop("carried", len(settings["body"].outputs))
    settings["body"] = loops.LoopBody(settings["body"], carried, numpy_evaluator)
    if node.op == "scan":
        return functools.partial(loops.scan, **settings)
    settings["test"] = numpy_evaluator(settings["test"])
    return functools.partial(loops.while_loop, **settings)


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
        self._evaluate = numpy_evaluator(plan.graph, plan.in_place)
        self._patched = {plan.replaced.index(i): i for i in plan.patched_in_place}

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
    def detached(result: Array, operands: Sequence[Array]) -> Array:
        if type(result) is list:
            return [detached(item, operands) for item in result]
        is_view = any(np.may_share_memory(result, operand) for operand in operands)
        return result.copy() if is_view else result

    return lambda *operands: detached(kernel(*operands), operands)
