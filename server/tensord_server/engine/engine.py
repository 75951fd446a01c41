"""Runs a step: picks its tier, admits its memory, and keeps slow work off the event loop."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import jax

from tensord.ir.errors import FailedPreconditionError, ResourceExhaustedError
from tensord.ir.graph import Program
from tensord_server.engine import costs
from tensord_server.engine.cache import CompileCache, Entry
from tensord_server.engine.compiled import Compiled
from tensord_server.engine.interpreter import Interpreted, ignore_float_errors
from tensord_server.engine.memory import Buffer, Memory
from tensord_server.engine.plan import Plan
from tensord_server.engine.signature import Signature, signature_of
from tensord_server.engine.trial import Tier

T = TypeVar("T")

MODES = ("auto", "strict", "never")

# A hop to a worker thread and back costs about 0.1 ms, so steps known to be quick stay on the loop.
QUICK_SECONDS = 0.001
# While only one session has been running steps, a longer one on the loop holds up nobody.
_ALONE_QUICK_SECONDS = 0.02
_ALONE_AFTER_SECONDS = 1.0
_QUICK_WORK = 500_000
_QUICK_COPY_BYTES = 1 << 20


class Runnable:
    """A program made ready to run, any number of times and in any session of its tenant."""

    def __init__(self, program: Program, tenant: str) -> None:
        self.program, self.tenant = program, tenant
        self.plan = plan = Plan(program)
        self.parameter_bytes = sum(type_.nbytes for type_ in program.parameters)
        self.interpreted = None if plan.compiled_only else Interpreted(plan)
        self.large_inputs = {i for i in plan.used if plan.graph.sizes[i] > _QUICK_COPY_BYTES}
        is_small = not plan.compiled_only and costs.work(plan.graph) <= _QUICK_WORK
        # Whether one call tells how long the next will take. A loop may stop early just once.
        self.is_steady = is_small or not plan.branches
        # How long each tier took last time.
        self.seconds: dict[Tier, float] = {
            "interpreter": 0.0 if is_small else math.inf,
            "compiled": math.inf,
        }

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self.plan, self.tenant)


class Engine:
    def __init__(self, memory: Memory, cache: CompileCache, threads: int) -> None:
        self.memory, self.cache = memory, cache
        self._workers = ThreadPoolExecutor(threads, "step", ignore_float_errors)
        ignore_float_errors()
        self._last_caller: object = None
        self._alone_from = 0.0

    def in_thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._workers.submit(work, *arguments))

    async def run(
        self, runnable: Runnable, inputs: Sequence[Buffer], mode: str, counters: Counter[str]
    ) -> list[Buffer]:
        """The values of `Plan.sources`. The caller must then replace the variables written.

        `inputs` must hold those variables' own buffers, not shares, for a write to be in place.
        """
        plan = runnable.plan
        values = list(inputs)
        # Share before running: an input that is also an output must not be overwritten.
        for i in plan.passed_through:
            values[i] = inputs[i].share()
            values[i].check_intact()
        if plan.texts:
            values += self._texts(plan)
        if not plan.output_types:
            return [values[i].share() for i in plan.sources]

        entry = compiled = None
        if mode != "never" and not plan.has_strings:
            # Before XLA sees the shapes: it aborts the process for some that are too large.
            self.memory.check(plan.peak_bytes, plan)
            entry = self.cache.lookup(runnable.signature, runnable.tenant)
            if mode == "strict" or runnable.interpreted is None:
                compiled = entry.compiled or await self._wait_for_compile(entry, plan, counters)
            elif entry.compiled is None:
                self.cache.compile_if_recurring(entry, plan, counters)
            elif not runnable.is_steady or entry.trial.next_tier() == "compiled":
                compiled = entry.compiled

        work = compiled or runnable.interpreted
        if work is None:
            raise _not_interpretable(plan)
        tier: Tier = "compiled" if compiled else "interpreter"
        needed = (compiled or plan).peak_bytes
        if counters is not self._last_caller:
            self._last_caller, self._alone_from = counters, time.monotonic() + _ALONE_AFTER_SECONDS
        is_quick = (last := runnable.seconds[tier]) < QUICK_SECONDS or (
            last < _ALONE_QUICK_SECONDS and time.monotonic() > self._alone_from
        )
        overwritten = compiled.donated if compiled else plan.patched_in_place
        copies = len(plan.patches)
        claimed = []
        for i in overwritten:
            if inputs[i].claim():
                claimed.append(i)
                copies -= i in plan.patched_in_place
            else:
                needed += inputs[i].storage.nbytes
                is_quick = is_quick and i not in runnable.large_inputs
        if compiled and is_quick and runnable.large_inputs:
            # XLA may have to copy an array that it meets for the first time.
            is_quick = not any(inputs[i].is_on_host for i in runnable.large_inputs)

        self.memory.reserve(needed, plan)
        try:
            if is_quick:
                computed, seconds = self._timed(work, inputs, claimed)
            else:
                lent = list(inputs)
                computed, seconds = await self.in_thread(self._timed, work, lent, claimed)
                lent.clear()
        finally:
            self.memory.release(needed)

        if runnable.is_steady:
            runnable.seconds[tier] = seconds
        if entry is not None and mode == "auto" and not entry.trial.is_decided:
            entry.trial.record(tier, seconds)
        counters["compiled_runs" if compiled else "interpreted_runs"] += 1
        if copies:
            counters["copies"] += copies
        values += computed
        # The worker and its future outlive the step, and a buffer left there counts as an owner.
        computed.clear()
        return [values[i].share() for i in plan.sources]

    def interpret_now(self, runnable: Runnable, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Runs a program that writes nothing, in the calling thread."""
        plan = runnable.plan
        if runnable.interpreted is None:
            raise _not_interpretable(plan)
        self.memory.reserve(plan.peak_bytes, plan)
        try:
            values = [
                *inputs,
                *self._texts(plan),
                *self._timed(runnable.interpreted, inputs, [])[0],
            ]
        finally:
            self.memory.release(plan.peak_bytes)
        return [values[i].share() for i in plan.sources]

    def _texts(self, plan: Plan) -> list[Buffer]:
        return [Buffer.of(text.type, text.array(), self.memory) for text in plan.texts]

    async def _wait_for_compile(self, entry: Entry, plan: Plan, counters: Counter[str]) -> Compiled:
        await self.cache.compile(entry, plan, counters)
        if entry.compiled is None:
            hint = "" if plan.compiled_only else "; in the mode 'auto' it would be interpreted"
            raise FailedPreconditionError(
                f"cannot compile {entry.signature.name}: {entry.failure}{hint}"
            )
        return entry.compiled

    def _timed(
        self, tier: Compiled | Interpreted, inputs: Sequence[Buffer], claimed: list[int]
    ) -> tuple[list[Buffer], float]:
        start = time.perf_counter()
        try:
            return tier.run(inputs, claimed, self.memory), time.perf_counter() - start
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise ResourceExhaustedError("the machine ran out of memory for the step") from None
            raise

    def close(self) -> None:
        self.cache.close()
        # A step that outlasted the drain has nobody to answer, and cannot be interrupted.
        self._workers.shutdown(wait=False, cancel_futures=True)


def _not_interpretable(plan: Plan) -> FailedPreconditionError:
    ops = " and ".join(plan.compiled_only)
    if plan.has_strings:
        return FailedPreconditionError(f"a step with {ops} must be compiled, but strings cannot be")
    return FailedPreconditionError(
        f"a step with {ops} must be compiled; use a session with compile='auto' or 'strict'"
    )
