"""Runs a step: picks its tier, admits its memory, and keeps slow work off the event loop."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import Any, TypeVar

from tensord.ir.errors import FailedPreconditionError, ResourceExhaustedError
from tensord_server.engine.budget import Budget, Memory
from tensord_server.engine.cache import CompileCache, Entry
from tensord_server.engine.compiled import Compiled, raise_if_out_of_memory
from tensord_server.engine.demand import Backlog, Demand
from tensord_server.engine.gpu import is_costly_to_fetch
from tensord_server.engine.interpreter import Interpreted, ignore_float_errors
from tensord_server.engine.lanes import Lanes
from tensord_server.engine.memory import Buffer
from tensord_server.engine.plan import Plan
from tensord_server.engine.runnable import Runnable
from tensord_server.engine.trial import Tier
from tensord_server.engine.workers import Workers
from tensord_server.telemetry.metrics import STEP_SECONDS, WORKER_QUEUE

T = TypeVar("T")

MODES = ("auto", "strict", "never")

# A hop to a worker thread and back costs about 0.1 ms, so steps known to be quick stay on the loop.
QUICK_SECONDS = 0.001
# While only one session on one stream has been running steps, a longer one on the loop holds up
# nobody. That is never so for unary calls: more of them may be waiting unseen, inside gRPC.
_ALONE_QUICK_SECONDS = 0.02
_ALONE_AFTER_SECONDS = 1.0
# A step that had to wait starts only if its caller has this many times its last duration left.
_MARGIN = 2
# Below this, a step takes less time than its call, and a batch would only delay it.
_BATCHABLE_SECONDS = 0.0002


class Engine:
    def __init__(
        self, memory: Budget, backlog: Backlog, cache: CompileCache, threads: int, max_work: float
    ) -> None:
        self.memory, self.backlog, self.cache, self._max_work = memory, backlog, cache, max_work
        self._workers = Workers(threads, "step", ignore_float_errors, spare=2)
        self._lanes = Lanes(cache, self._workers)
        ignore_float_errors()
        self._last_session: object = None
        self._last_demand: Demand | None = None
        self._alone_from = 0.0

    def demand(self, tenant: str, seconds: float | None = None) -> Demand:
        """For a new caller, who will wait this long."""
        return Demand(self.memory.of(tenant), self.backlog, seconds)

    def in_thread(
        self, work: Callable[..., T], *arguments: Any, tenant: str | None = None
    ) -> asyncio.Future[T]:
        """Give the `tenant` for any work that a client can make long."""
        return self._workers.run(tenant, work, *arguments)

    @contextlib.asynccontextmanager
    async def place(self, demand: Demand, seconds: float) -> AsyncIterator[None]:
        """Waits until the tenant has a thread for a step that last took this long, or drops it."""
        places = self._workers.places[demand.tenant]
        must_wait, entered = places.locked(), WORKER_QUEUE.enter()
        async with places:
            WORKER_QUEUE.leave(entered)
            # Under overload, the first in line is always about to miss its deadline.
            demand.check(_MARGIN * seconds if must_wait and seconds < math.inf else 0)
            yield

    async def run(
        self,
        runnable: Runnable,
        inputs: Sequence[Buffer],
        mode: str,
        counters: Counter[str],
        demand: Demand,
    ) -> list[Buffer]:
        """The values of `Plan.sources`. The caller must then replace the variables written.

        `inputs` must hold those variables' own buffers, not shares, for a write to be in place.
        """
        if runnable.work > self._max_work:
            demand.memory.check(runnable.plan.peak_bytes, runnable.plan)  # The clearer cause.
            runnable = runnable.substitute or await self.in_thread(
                runnable.within, self._max_work, tenant=demand.tenant
            )
        plan = runnable.plan
        values = list(inputs)
        # Share before running: an input that is also an output must not be overwritten.
        for i in plan.passed_through:
            values[i] = inputs[i].share()
            values[i].check_intact()
        if plan.texts:
            values += _texts(plan, demand.memory)
        if plan.output_types:
            run = self._run_in_lane if runnable.weights and mode == "auto" else self._run_alone
            values += (computed := await run(runnable, inputs, mode, counters, demand))
            # A worker and its future outlive the step, and a buffer left there counts as an owner.
            computed.clear()
        return [values[i].share() for i in plan.sources]

    async def _run_in_lane(
        self,
        runnable: Runnable,
        inputs: Sequence[Buffer],
        mode: str,
        counters: Counter[str],
        demand: Demand,
    ) -> list[Buffer]:
        """Runs it in a batch with other sessions' calls, if there are any and that is faster."""
        lane = None
        if min(runnable.seconds.values()) >= _BATCHABLE_SECONDS:
            lane = self._lanes.find(
                runnable.plan, runnable.signature, runnable.weights, inputs, counters
            )
        try:
            if lane is None or (computed := await lane.enter(inputs, counters, demand)) is None:
                return await self._run_alone(runnable, inputs, mode, counters, demand)
        finally:
            if lane is not None:
                lane.leave()
        self.cache.lookup(runnable.signature, runnable.tenant)
        return computed

    async def _run_alone(
        self,
        runnable: Runnable,
        inputs: Sequence[Buffer],
        mode: str,
        counters: Counter[str],
        demand: Demand,
    ) -> list[Buffer]:
        plan, memory = runnable.plan, demand.memory
        entry = compiled = None
        if mode != "never" and not plan.has_strings:
            entry = self.cache.lookup(runnable.signature, runnable.tenant)
            if entry.compiled is None:
                # Before XLA sees the shapes: it aborts the process for some that are too large.
                memory.check(plan.peak_bytes, plan)
                compiled = await self._compile(runnable, inputs, entry, mode, counters)
            elif (
                mode == "strict"
                or runnable.interpreted is None
                or not runnable.is_steady
                or entry.trial.next_tier() == "compiled"
            ):
                compiled = entry.compiled
        if (work := compiled or runnable.interpreted) is None:
            raise _not_interpretable(plan)

        tier: Tier = "compiled" if compiled else "interpreter"
        overwritten = compiled.donated if compiled else plan.patched_in_place
        needed = (compiled or plan).peak_bytes
        if counters is not self._last_session or demand is not self._last_demand:
            self._last_session, self._last_demand = counters, demand
            self._alone_from = time.monotonic() + _ALONE_AFTER_SECONDS
        if self._is_quick(runnable, tier, compiled, inputs, overwritten):
            claimed, copied_bytes = _claim(inputs, overwritten)
            memory.check(needed + copied_bytes, plan)
            computed, seconds = _timed(work, inputs, claimed, memory)
        else:
            memory.check(needed, plan)
            async with self.place(demand, runnable.seconds[tier]):
                claimed, copied_bytes = _claim(inputs, overwritten)
                memory.reserve(needed + copied_bytes, plan)
                lent = list(inputs)
                try:
                    computed, seconds = await self.in_thread(
                        _timed, work, lent, claimed, memory, tenant=demand.tenant
                    )
                finally:
                    lent.clear()
                    memory.release(needed + copied_bytes)

        if runnable.is_steady:
            runnable.seconds[tier] = seconds
        if entry is not None and mode == "auto" and not entry.trial.is_decided:
            entry.trial.record(tier, seconds)
        STEP_SECONDS[tier].observe(seconds)
        counters["compiled_runs" if compiled else "interpreted_runs"] += 1
        if plan.patches:
            in_place = sum([i in plan.patched_in_place for i in claimed])
            counters["copies"] += len(plan.patches) - in_place
        return computed

    def _is_quick(
        self,
        runnable: Runnable,
        tier: Tier,
        compiled: Compiled | None,
        inputs: Sequence[Buffer],
        overwritten: Collection[int],
    ) -> bool:
        """Whether the step may run on the event loop."""
        seconds, gpu = runnable.seconds[tier], compiled.gpu if compiled else None
        # The loop must not wait for the GPU behind another's step.
        if seconds >= QUICK_SECONDS or gpu is not None:
            is_alone = time.monotonic() > self._alone_from and not (gpu and gpu.lock.locked())
            if seconds >= _ALONE_QUICK_SECONDS or not is_alone:
                return False
        return not (runnable.large_inputs and _may_copy(runnable, inputs, overwritten, compiled))

    async def _compile(
        self,
        runnable: Runnable,
        inputs: Sequence[Buffer],
        entry: Entry,
        mode: str,
        counters: Counter[str],
    ) -> Compiled | None:
        """For a signature with no executable. None if the step is to be interpreted meanwhile."""
        plan = runnable.plan
        must_compile = mode == "strict" or runnable.interpreted is None
        if must_compile or (self.cache.gpu is not None and is_costly_to_fetch(plan, inputs)):
            await self.cache.compile(entry, plan, counters)
        else:
            self.cache.compile_if_recurring(entry, plan, counters)
        if entry.compiled is None and must_compile:
            hint = "" if plan.compiled_only else "; in the mode 'auto' it would be interpreted"
            kind = FailedPreconditionError if entry.failure else ResourceExhaustedError
            cause = entry.failure or f"it takes over the limit of {self.cache.max_seconds:g} s"
            raise kind(f"cannot compile {entry.signature.name}: {cause}{hint}")
        return entry.compiled

    def interpret_now(self, runnable: Runnable, inputs: Sequence[Buffer]) -> list[Buffer]:
        """Runs a program that writes nothing, in the calling thread."""
        runnable = runnable.within(self._max_work)
        plan, memory = runnable.plan, self.memory.of(runnable.tenant)
        if runnable.interpreted is None:
            raise _not_interpretable(plan)
        memory.reserve(plan.peak_bytes, plan)
        try:
            computed, _ = _timed(runnable.interpreted, inputs, [], memory)
        finally:
            memory.release(plan.peak_bytes)
        values = [*inputs, *_texts(plan, memory), *computed]
        return [values[i].share() for i in plan.sources]

    def close(self) -> None:
        self.cache.close()
        self._workers.close()


def _texts(plan: Plan, memory: Memory) -> list[Buffer]:
    return [Buffer.of(text.type, text.array(), memory) for text in plan.texts]


def _claim(inputs: Sequence[Buffer], overwritten: Collection[int]) -> tuple[list[int], int]:
    """The inputs that the step may overwrite, and the bytes of those that it must copy instead."""
    claimed, copied_bytes = [], 0
    for i in overwritten:
        if inputs[i].claim():
            claimed.append(i)
        else:
            copied_bytes += inputs[i].storage.nbytes
    return claimed, copied_bytes


def _may_copy(
    runnable: Runnable,
    inputs: Sequence[Buffer],
    overwritten: Collection[int],
    compiled: Compiled | None,
) -> bool:
    """Whether it may copy a large input: one that is shared, new to XLA, or on another device."""
    is_for_gpu = compiled is not None and compiled.gpu is not None
    return any(
        (compiled is not None and inputs[i].is_on_host)
        or inputs[i].is_on_gpu != is_for_gpu
        or (i in overwritten and inputs[i].storage.owners > 1)
        for i in runnable.large_inputs
    )


def _timed(
    tier: Compiled | Interpreted, inputs: Sequence[Buffer], claimed: list[int], memory: Memory
) -> tuple[list[Buffer], float]:
    start = time.perf_counter()
    try:
        return tier.run(inputs, claimed, memory), time.perf_counter() - start
    except Exception as error:
        raise_if_out_of_memory(error)
        raise


def _not_interpretable(plan: Plan) -> FailedPreconditionError:
    ops = " and ".join(plan.compiled_only)
    if plan.has_strings:
        return FailedPreconditionError(f"a step with {ops} must be compiled, but strings cannot be")
    return FailedPreconditionError(
        f"a step with {ops} must be compiled; use a session with compile='auto' or 'strict'"
    )
