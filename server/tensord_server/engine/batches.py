"""A program's executables for several calls: which sizes are worth making, and which to use."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensord.ir.errors import Error, ResourceExhaustedError
from tensord_server.engine.cache import CompileCache, Entry
from tensord_server.engine.compiled import raise_if_out_of_memory
from tensord_server.engine.demand import Demand
from tensord_server.engine.gpu import NoRoomError
from tensord_server.engine.memory import Buffer
from tensord_server.engine.plan import Plan
from tensord_server.engine.stacking import Batch, Call, CompiledBatch
from tensord_server.engine.workers import Workers
from tensord_server.telemetry.metrics import BATCH_SIZES, EVENTS

SIZES = (2, 4, 8, 16, 32)
# A size compiles once it has been wanted this often, and again only after far more often.
_WANTED_TIMES, _WANTED_AGAIN_TIMES = 16, 1024


class Seat(NamedTuple):
    """A waiting call."""

    inputs: Sequence[Buffer]
    counters: Counter[str]
    demand: Demand
    # The graph's outputs, or None if the call is to run by itself.
    outcome: asyncio.Future[list[Buffer] | None]


class Batches:
    """Those for calls that have the `shared` inputs in common."""

    def __init__(
        self, plan: Plan, single: Entry, shared: tuple[int, ...], cache: CompileCache, pool: Workers
    ) -> None:
        self._plan, self._tenant, self._shared = plan, single.tenant, shared
        self._cache, self._workers = cache, pool
        self._signatures = {size: single.signature.batched(size, shared) for size in SIZES}
        self._wanted: Counter[int] = Counter()
        # The state of the calls that fill a batch's spare places. It is passed on, like real state.
        self._spares: list[dict[int, Buffer]] = []

    def _entries(self) -> dict[int, Entry]:
        found = {size: self._cache.entries.get(s.key) for size, s in self._signatures.items()}
        return {size: entry for size, entry in found.items() if entry is not None}

    def want(self, count: int) -> None:
        """Notes that this many calls were there together."""
        size = _size_for(count)
        self._wanted[size] += 1
        if size and self._wanted[size] >= _WANTED_TIMES:
            entries = self._entries()
            if size not in entries and all(e.tier != "compiling" for e in entries.values()):
                self._wanted[size] = -_WANTED_AGAIN_TIMES
                batch = Batch(size, self._shared)
                self._cache.add_batch(self._signatures[size], self._tenant, batch, self._plan)

    def best(self, count: int) -> tuple[int, Entry] | None:
        """The size for this many calls, unless they are faster one by one."""
        if count < 2:
            return None
        entries, fitting = self._entries(), _size_for(count)
        if (entry := entries.get(fitting)) and entry.compiled and entry.tier != "batched":
            # If it lost, so would smaller batches in turn: single calls can use several cores.
            return None if entry.trial.is_decided else (fitting, entry)
        best, most = None, 1.0
        for size, entry in entries.items():
            gain = entry.trial.speedup * min(count / size, 1)
            if gain > most and entry.tier == "batched":
                best, most = (size, entry), gain
        return best

    def start(self, entry: Entry, seats: list[Seat]) -> asyncio.Future[None]:
        """Gives each seat its outcome."""
        assert isinstance(entry.compiled, CompiledBatch)
        # Now, since a lookup after an eviction would make an entry that never compiles.
        self._cache.lookup(entry.signature, self._tenant)
        return asyncio.ensure_future(self._settle(entry.compiled, seats))

    async def _settle(self, compiled: CompiledBatch, seats: list[Seat]) -> None:
        try:
            async with self._workers.places[self._tenant]:
                admitted = [seat for seat in seats if _is_admitted(seat, compiled)]
                if len(admitted) > 1:
                    await self._run(compiled, admitted)
        except Exception as error:
            for seat in seats:
                if not seat.outcome.done():
                    seat.outcome.set_exception(error)
        for seat in seats:
            if not seat.outcome.done():
                seat.outcome.set_result(None)

    async def _run(self, compiled: CompiledBatch, seats: list[Seat]) -> None:
        plan, memory, donated = self._plan, seats[0].demand.memory, compiled.donated
        calls = [Call(s.inputs, [i for i in donated if s.inputs[i].claim()]) for s in seats]
        spare = compiled.size - len(calls)
        # Calls without state of their own to overwrite: new fillers, and those that must copy it.
        unclaimed = [i for call in calls for i in donated if i not in call.claimed]
        unclaimed += donated * 2 * max(spare - len(self._spares), 0)
        needed = compiled.peak_bytes + sum(plan.graph.sizes[i] for i in unclaimed)
        try:
            memory.reserve(needed, plan)
        except ResourceExhaustedError:
            self._spares.clear()
            return  # One by one, they may fit.
        try:
            calls += [self._filler(seats[0], donated) for _ in range(spare)]
            outcomes = await self._workers.run(self._tenant, compiled.run_all, calls, memory)
        except NoRoomError:
            return
        except Exception as error:
            raise_if_out_of_memory(error)
            raise
        finally:
            memory.release(needed)

        for seat, call, outcome in zip(seats, calls, outcomes, strict=False):
            if isinstance(outcome, Error):
                seat.outcome.set_exception(outcome)
                continue
            in_place = sum(i in call.claimed for i in plan.patched_in_place)
            seat.counters.update(compiled_runs=1, copies=len(plan.patches) - in_place)
            seat.outcome.set_result(outcome)
        for outcome in outcomes[len(seats) :]:
            if not isinstance(outcome, Error):
                self._spares.append({i: outcome[plan.replaced.index(i)] for i in donated})
        count_batch("function", self._tenant, len(seats))
        # The worker and its future outlive the batch, and a buffer left there counts as an owner.
        calls.clear()
        outcomes.clear()

    def _filler(self, like: Seat, donated: list[int]) -> Call:
        """Its results are dropped, and XLA keeps whatever indices it computes in bounds."""
        if self._spares:
            state = self._spares.pop()
        else:
            types, memory = {i: like.inputs[i].type for i in donated}, like.demand.memory
            state = {i: Buffer.of(t, np.zeros(t.shape, t.dtype), memory) for i, t in types.items()}
        return Call([state.get(i, x) for i, x in enumerate(like.inputs)], donated)


def count_batch(kind: str, tenant: str, calls: int) -> None:
    EVENTS[tenant].update(batches=1, batched_runs=calls)
    BATCH_SIZES[kind].observe(calls)


def _size_for(count: int) -> int:
    """The largest that is at least three quarters full. Calls beyond it go in the next batch."""
    return max([size for size in SIZES if 3 * size <= 4 * count], default=0)


def _is_admitted(seat: Seat, compiled: CompiledBatch) -> bool:
    """A call that is bound to fail does so here, by itself."""
    try:
        seat.demand.check()
        compiled.check(seat.inputs)
    except Error as error:
        seat.outcome.set_exception(error.with_traceback(None))
        return False
    return True
