"""Where calls that could share a batch meet, and when they start.

Until a batch is known to be faster, calls run as they come. After that they run in rounds. A round
waits briefly for as many calls as were there lately, since callers who were answered together ask
again together. Else the first of 16 would run alone, then the other 15, and so on.
"""

import asyncio
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tensord_server.engine.batches import Batches, Seat
from tensord_server.engine.cache import CompileCache
from tensord_server.engine.demand import Demand
from tensord_server.engine.memory import Buffer, Storage
from tensord_server.engine.plan import Plan
from tensord_server.engine.signature import Signature
from tensord_server.engine.stacking import multiplies
from tensord_server.engine.trial import Tier, Trial
from tensord_server.engine.workers import Workers

# A batch saves reading the weights again, which for less than this is not worth waiting for.
_MIN_WEIGHT_BYTES = 1 << 20
# A variable this small is likely a setting that some sessions inherit and others assign.
_SETTING_BYTES = 64
# A round waits for at most this part of the last round's time, and never longer than the limit.
_PATIENCE, _MAX_PATIENCE_SECONDS = 0.5, 0.02
_IDLE_SECONDS = 2.0


def weights_of(plan: Plan) -> list[int]:
    """The inputs that calls may have in common. There are none if it should never be batched."""
    graph = plan.graph
    variables = len(graph.inputs) - len(plan.program.parameters)
    weights = [i for i in plan.used if i < variables and graph.sizes[i] > _SETTING_BYTES]
    weights = sorted(set(weights).difference(plan.replaced))
    # With branches, every call would pay for the longest way that any takes.
    if not _are_heavy(plan, weights) or plan.branches or not any(map(multiplies, graph.nodes)):
        return []
    return weights


def _are_heavy(plan: Plan, weights: Sequence[int]) -> bool:
    return sum([plan.graph.sizes[i] for i in weights]) >= _MIN_WEIGHT_BYTES


class _Sample(NamedTuple):
    """A round that is being timed."""

    trial: Trial
    tier: Tier
    calls: int


class Lane:
    def __init__(self, batches: Batches, close: Callable[[], object]) -> None:
        self._batches, self._close = batches, close
        self._loop = asyncio.get_running_loop()
        self._waiting: list[Seat] = []
        # The calls that are waiting or running. The most there were in this round, and in this
        # or the one before, which is how many to expect.
        self._present = self._peak = self._crowd = 0
        self._last_caller: object = None
        self._started = self._ended = self._gathering_from = time.monotonic()
        self._sample: _Sample | None = None
        self._is_due = False
        self._timer: asyncio.Handle | None = None
        self._batch: asyncio.Future[None] | None = None
        self._loop.call_later(_IDLE_SECONDS, self._close_if_idle)

    async def enter(
        self, inputs: Sequence[Buffer], counters: Counter[str], demand: Demand
    ) -> list[Buffer] | None:
        """The graph's outputs, or None if the caller is to run the step now. It must `leave`."""
        self._present += 1
        self._peak = max(self._peak, self._present)
        self._crowd = max(self._crowd, self._present)
        is_alone = self._crowd == 1 and self._last_caller is counters
        self._last_caller = counters
        if is_alone:
            self._started = time.monotonic()
            return None
        if not self._waiting:
            self._gathering_from = time.monotonic()
        self._waiting.append(Seat(inputs, counters, demand, self._loop.create_future()))
        self._advance_soon()
        return await self._waiting[-1].outcome

    def leave(self) -> None:
        self._present -= 1
        if self._present == len(self._waiting):
            self._ended = time.monotonic()
            if self._sample is not None:
                (trial, tier, calls), self._sample = self._sample, None
                trial.record(tier, (self._ended - self._started) / calls)
            if self._waiting:
                self._advance_soon()

    def _advance_soon(self) -> None:
        # Not at once, so that the other calls of this turn of the loop can join.
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._is_due = False
        if self._timer is not None:
            self._timer.cancel()
        if not self._waiting:
            return
        if (best := self._batches.best(self._crowd)) is not None:
            if self._present > len(self._waiting):
                return
            patience = min(_PATIENCE * (self._ended - self._started), _MAX_PATIENCE_SECONDS)
            left = max(self._ended, self._gathering_from) + patience - time.monotonic()
            if left > 0 and len(self._waiting) < min(self._crowd, best[0]):
                self._timer = self._loop.call_later(left, self._advance_soon)
                return
        self._start()

    def _start(self) -> None:
        is_free = self._present == len(self._waiting)
        best = self._batches.best(len(self._waiting)) if is_free else None
        self._batches.want(self._crowd)
        self._crowd, self._peak = self._peak, self._present
        self._started, self._sample = time.monotonic(), None
        size, entry = best or (len(self._waiting), None)
        seats, self._waiting = self._waiting[:size], self._waiting[size:]
        tier = entry.trial.next_tier() if entry else "unbatched"
        if entry and not entry.trial.is_decided:
            self._sample = _Sample(entry.trial, tier, len(seats))
        if entry and tier == "batched":
            self._batch = self._batches.start(entry, seats)
        else:
            for seat in seats:
                seat.outcome.set_result(None)

    def _close_if_idle(self) -> None:
        if self._present or time.monotonic() < self._ended + _IDLE_SECONDS:
            self._loop.call_later(_IDLE_SECONDS, self._close_if_idle)
        else:
            self._timer = self._batch = None
            self._close()


class Lanes:
    """One for each signature and set of weights in use. A signature belongs to one tenant."""

    def __init__(self, cache: CompileCache, workers: Workers) -> None:
        self._cache, self._workers = cache, workers
        self._lanes: dict[Hashable, Lane] = {}
        # The one caller who has read each tensor, or None once there have been several.
        self._readers = weakref.WeakKeyDictionary[Storage, object]()

    def find(
        self,
        plan: Plan,
        signature: Signature,
        weights: list[int],
        inputs: Sequence[Buffer],
        caller: object,
    ) -> Lane | None:
        single = self._cache.entries.get(signature.key)
        # A batch has to beat the faster tier, so that must be known first.
        if single is None or single.compiled is None or single.trial.is_running:
            return None
        shared = tuple([i for i in weights if self._is_shared(inputs[i].storage, caller)])
        # A lane must not keep weights alive. Its calls do, so their ids cannot be confused.
        key = signature.key, shared, tuple([id(inputs[i].storage) for i in shared])
        if (lane := self._lanes.get(key)) is None and _are_heavy(plan, shared):
            batches = Batches(plan, single, shared, self._cache, self._workers)
            lane = self._lanes[key] = Lane(batches, lambda: self._lanes.pop(key))
        return lane

    def _is_shared(self, storage: Storage, caller: object) -> bool:
        """Several owners prove nothing: they may be one session's variables and results."""
        if storage.owners == 1:
            return False
        reader = self._readers.setdefault(storage, caller)
        if reader is not None and reader is not caller:
            self._readers[storage] = None
        return reader is not caller
