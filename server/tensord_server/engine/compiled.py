"""The XLA tier. Variables are donated, so a step updates them in place.

A step that fails must write nothing, but an executable can neither raise nor give back what was
donated. So a range check runs beforehand on the host when its operand is cheap and exact to compute
there. A program with any other check reports the outcome as a result. It donates only the
variables that it patches after all checks are known, and it drops those patches on failure.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensord.ir import dtypes
from tensord.ir.errors import Error, ResourceExhaustedError
from tensord.ir.graph import Graph, Node
from tensord.ir.indexing import Key
from tensord.ir.nested import NESTED_RULES
from tensord_server.engine.budget import Memory
from tensord_server.engine.costs import traced_nodes
from tensord_server.engine.evaluator import CONTEXT, Evaluator
from tensord_server.engine.gpu import Gpu, Operand
from tensord_server.engine.interpreter import numpy_evaluator
from tensord_server.engine.kernels import KERNELS, Array, Kernel, kernel_for, range_error
from tensord_server.engine.memory import Buffer
from tensord_server.engine.plan import Plan
from tensord_server.engine.rewrite import subgraph
from tensord_server.engine.staging import Failure, Stager, Watch, complaints_of

jax.config.update("jax_platforms", "cpu")
# Images for GPUs often set this older variable, which would override the default device.
if "JAX_PLATFORM_NAME" in os.environ:
    jax.config.update("jax_platform_name", "cpu")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "highest")
# A step needs its results before it can commit, so a hop to XLA's own thread only adds time.
jax.config.update("jax_cpu_enable_async_dispatch", False)

_COMPILER_OPTIONS: dict[str, Any] = {
    # The algebraic simplifier turns `x / 41` into a multiplication and `NaN * mask` into 0.
    "xla_disable_hlo_passes": "algsimp",
    # Else a cast to a narrower float and back is dropped.
    "xla_allow_excess_precision": False,
    # Keeps reductions from YNNPACK, which ends the process on the softmax of a long vector.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
}
# The most that computing a checked operand a second time on the host may cost, in bytes touched.
_HOST_CHECK_COST = 1 << 18
_NODE_COST = 1 << 12


class Layout:
    """How a plan's checks and donations are arranged around its executable."""

    def __init__(self, plan: Plan, gpu: Gpu | None) -> None:
        self.plan, self.gpu = plan, gpu
        graph, first = plan.graph, len(plan.graph.inputs)
        checks = [v for v, node in enumerate(graph.nodes, first) if node.op == "check_range"]
        costs = _host_costs(graph) if checks else []
        self.early = [value for value in checks if costs[value] <= _HOST_CHECK_COST]
        self.late = [value for value in checks if costs[value] > _HOST_CHECK_COST]
        self.late += [
            value
            for value, node in enumerate(graph.nodes, first)
            if any(map(complaints_of, node.bodies))
        ]
        self.complaints = complaints_of(graph) if self.late else []
        codes = {text: code for code, text in enumerate(self.complaints, 1)}
        self._stager = Stager(codes, is_for_gpu=gpu is not None)
        self.before_checks = graph.ancestors(self.late)
        self.donated, self.guarded = plan.replaced, set[int]()
        if self.late:
            chains = {i: c for i, c in plan.patches.items() if self.before_checks.isdisjoint(c)}
            self.donated = sorted(chains)
            self.guarded = {value for chain in chains.values() for value in chain}
        self.read = [i for i in plan.used if i not in self.donated]
        # The executable's outputs, with those that take a donation first.
        leading = [plan.replaced.index(i) for i in self.donated]
        self.order = leading + sorted(set(range(len(graph.outputs))) - set(leading))
        self.nodes, self.peak_bytes = traced_nodes(graph), plan.peak_bytes

    def compile(self) -> jax.stages.Compiled:
        evaluate, inputs = self._evaluator(), self.donated + self.read

        def program(*given: Array) -> list[Array]:
            by_number = dict(zip(inputs, given, strict=True))
            watch = Watch(Failure())
            results = evaluate([*map(by_number.get, range(len(self.plan.graph.inputs)))], watch)
            return self._arranged(results, watch.failure)

        return self._compile(program, inputs, len(self.donated))

    def load(self, executable: jax.stages.Compiled) -> "Compiled":
        return Compiled(self, executable)

    def _evaluator(self) -> Evaluator:
        graph = self.plan.graph
        values = range(len(graph.inputs), len(graph.types))
        order = sorted(values, key=lambda value: value not in self.before_checks)
        return Evaluator(graph, self._bind, order)

    def _arranged(self, results: Sequence[Array], failure: Failure) -> list[Array]:
        report = [jnp.stack(failure)] if self.late else []
        return [results[position] for position in self.order] + report

    def _compile(
        self, program: Callable[..., list[Array]], inputs: list[int], donations: int
    ) -> jax.stages.Compiled:
        types = [self.plan.graph.inputs[i] for i in inputs]
        place = jax.sharding.SingleDeviceSharding(self.gpu.device) if self.gpu else None
        specs = [jax.ShapeDtypeStruct(shape, dtype, sharding=place) for dtype, shape in types]
        # A program without inputs would go to the default device.
        placed: dict[str, Any] = {"out_shardings": place} if place else {}
        jitted = jax.jit(program, donate_argnums=range(donations), keep_unused=True, **placed)
        return jitted.lower(*specs).compile(_COMPILER_OPTIONS)

    def _bind(self, value: int, node: Node) -> tuple[Kernel, tuple[int, ...]]:
        if value in self.guarded:
            kernel = functools.partial(_guarded_scatter, **dict(node.attributes))
            return self._stager.ordered(node, kernel), (CONTEXT, *node.inputs)
        if node.op == "check_range" and value in self.early:
            return kernel_for(node, jnp), node.inputs
        return self._stager.bind(self.plan.graph, value, node)


class Compiled:
    def __init__(self, layout: Layout, executable: jax.stages.Compiled) -> None:
        graph, first = layout.plan.graph, len(layout.plan.graph.inputs)
        self.donated, self._read, self._order = layout.donated, layout.read, layout.order
        self._variables = first - len(layout.plan.program.parameters)
        self._executable, self.gpu = executable, layout.gpu
        self._types = layout.plan.output_types
        early = subgraph(graph, layout.early)
        self._check_early = numpy_evaluator(early) if layout.early else None
        self._checked = {i for node in early.nodes for i in node.inputs if i < first}
        self._complaints = layout.complaints
        # XLA's own figure is a lower bound too, but sometimes the higher one.
        self.peak_bytes = layout.peak_bytes
        analysis: Any = executable.memory_analysis()
        if analysis is not None:
            fresh = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
            self.peak_bytes = max(self.peak_bytes, analysis.temp_size_in_bytes + fresh)

    def run(self, inputs: Sequence[Buffer], claimed: list[int], memory: Memory) -> list[Buffer]:
        """The graph's outputs. On success, the claimed inputs are spent."""
        self.check(inputs)
        results = self._execute(self._arguments(inputs, claimed), inputs)
        return self._outputs(results, inputs, claimed, memory)

    def check(self, inputs: Sequence[Buffer]) -> None:
        """Makes the range checks that come before the executable."""
        if self._check_early is not None:
            checked = self._checked
            self._check_early([x.host() if i in checked else None for i, x in enumerate(inputs)])

    def _arguments(self, inputs: Sequence[Buffer], claimed: list[int]) -> list[Array]:
        if self.gpu is not None:
            operands = [Operand(inputs[i], True, i in claimed) for i in self.donated]
            return operands + [Operand(inputs[i]) for i in self._read]
        # XLA never writes to a NumPy array: it copies one that is donated.
        donations = [
            inputs[i].for_donation() if i in claimed else inputs[i].host() for i in self.donated
        ]
        return donations + [inputs[i].for_xla(i >= self._variables) for i in self._read]

    def _execute(self, arguments: list[Array], *calls: Sequence[Buffer]) -> list[Array]:
        try:
            if self.gpu is not None:
                return self.gpu.run(self._executable, arguments, self.peak_bytes)
            results: list[Array] = self._executable(*arguments)
            results[0].block_until_ready()
        except BaseException:
            for inputs in calls:
                for i in self.donated:
                    inputs[i].forget_if_consumed()
            raise
        return results

    def _outputs(
        self, results: list[Array], inputs: Sequence[Buffer], claimed: list[int], memory: Memory
    ) -> list[Buffer]:
        if self._complaints:
            code, culprit = np.asarray(results.pop())
            if code:
                for i, unchanged in zip(self.donated, results, strict=False):
                    if i in claimed:
                        inputs[i].storage.array = unchanged
                message, dtype = self._complaints[code - 1]
                raise range_error(message, culprit.astype(dtype))
        outputs: list[Any] = [None] * len(results)
        for position, result in zip(self._order, results, strict=True):
            outputs[position] = Buffer.of(self._types[position], result, memory)
        return outputs


def raise_if_out_of_memory(error: BaseException) -> None:
    is_from_xla = not isinstance(error, Error)
    if isinstance(error, MemoryError) or (is_from_xla and "RESOURCE_EXHAUSTED" in str(error)):
        raise ResourceExhaustedError("the machine ran out of memory for the step") from None


def _host_costs(graph: Graph) -> list[float]:
    """What each value costs on the host. Floats may round differently there, so they can't."""
    costs: list[float] = [0] * len(graph.inputs)
    for value, (op, operands, _) in enumerate(graph.nodes, len(graph.inputs)):
        cost = sum(costs[i] for i in operands)
        if op != "check_range":
            touched = [value, *(operands[1:] if op == "gather" else operands)]
            cost += _NODE_COST + sum(graph.sizes[i] for i in touched)
        is_exact = all(dtypes.KINDS[graph.types[i].dtype] in "biu" for i in (value, *operands))
        is_exact &= op not in NESTED_RULES
        costs.append(min(cost, 2 * _HOST_CHECK_COST) if is_exact else 2 * _HOST_CHECK_COST)
    return costs


def _guarded_scatter(
    watch: Watch, x: Array, updates: Array, *indices: Array, key: Key, mode: str
) -> Array:
    failed = watch.failure.code != 0
    gather, scatter = KERNELS["gather"], KERNELS["scatter"]
    if indices:
        # A scatter drops what is out of range.
        moved = [jnp.where(failed, max(x.shape), index.astype(dtypes.int64)) for index in indices]
        return scatter(jnp, x, updates, *moved, key=key, mode=mode)
    old = gather(jnp, x, key=key)
    new = jnp.where(failed, old, scatter(jnp, old, updates, key=(), mode=mode))
    return scatter(jnp, x, new, key=key, mode="set")
