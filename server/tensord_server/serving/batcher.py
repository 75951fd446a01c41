"""Runs a network's calls, together where its manifest allows.

A batch is whatever is waiting when the network becomes free, so a lone call never waits for others.
"""

import asyncio
import itertools
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import HostArray
from tensord_server.engine.batches import count_batch
from tensord_server.engine.demand import Demand, DroppedError
from tensord_server.engine.engine import QUICK_SECONDS, Engine
from tensord_server.models.network import Arrays, Network

# Calls join a batch while it has fewer than this many, and fewer bytes of input.
MAX_BATCH_CALLS = 128
MAX_BATCH_BYTES = 16 << 20
# An input that is not batched is compared byte by byte, so a large one keeps a call to itself.
_MAX_COMPARED_BYTES = 64 << 10
_MAX_SETTING_SIZE = 8

_Outcome: TypeAlias = dict[str, HostArray] | Exception


class _Call(NamedTuple):
    inputs: Arrays
    nbytes: int
    demand: Demand
    future: asyncio.Future[dict[str, HostArray]]


class Batcher:
    def __init__(self, network: Network, axes: dict[str, int], engine: Engine) -> None:
        self._network, self._axes, self._engine = network, axes, engine
        # Calls that can run together, oldest group first.
        self._waiting: dict[Hashable, list[_Call]] = {}
        self._is_busy = False
        # Whether the last run was for one call, as it is while there is one caller.
        self._was_alone = True
        # How long the last run took, the bytes of its inputs, and its settings.
        self._last: tuple[float, int, list[bytes]] = (QUICK_SECONDS, 1, [])

    async def run(
        self, inputs: Arrays, demand: Demand, network: Network | None = None
    ) -> dict[str, HostArray]:
        """`network` is a session's own instance, if it has one."""
        nbytes = sum([array.nbytes for array in inputs.values()])
        if network is None and self._axes:
            loop = asyncio.get_running_loop()
            if not self._is_busy:
                self._is_busy = True
                # Not at once, so that the other commands of this message can join it.
                loop.call_soon(self._start)
                # Unless none are likely: then the wait would only delay this one's reply.
                if self._was_alone and self._is_quick(inputs, nbytes):
                    return self._timed(self._network, inputs, nbytes)
            if (key := self._key(inputs)) is not None:
                call = _Call(inputs, nbytes, demand, loop.create_future())
                # Groups take turns, so a tenant's few calls don't wait behind another's many.
                self._waiting.setdefault((demand.tenant, key), []).append(call)
                return await call.future
        work = network or self._network
        if self._is_quick(inputs, nbytes):
            return self._timed(work, inputs, nbytes)
        async with self._engine.place(demand, self._last[0]):
            return await self._engine.in_thread(
                self._timed, work, inputs, nbytes, tenant=demand.tenant
            )

    def _key(self, inputs: Arrays) -> Hashable:
        """Equal for calls that can share a run. None for one that can share with no other."""
        key: list[Any] = []
        rows = set()
        for name, array in inputs.items():
            if (axis := self._axes.get(name)) is None:
                if array.nbytes > _MAX_COMPARED_BYTES:
                    return None
                key.append((name, array.shape, to_bytes(array)))
            elif axis < array.ndim:
                rows.add(array.shape[axis])
                key.append((name, array.shape[:axis], array.shape[axis + 1 :]))
            else:
                return None
        # If a call's inputs differ in their rows, joining them would pair up different callers'.
        return frozenset(key) if len(rows) == 1 and 0 not in rows else None

    def _is_quick(self, inputs: Arrays, nbytes: int) -> bool:
        seconds, last_bytes, last_settings = self._last
        # Time can grow with the square of the input, as it does for attention.
        is_small = seconds * max(nbytes / last_bytes, 1) ** 2 < QUICK_SECONDS
        return is_small and self._settings(inputs) == last_settings

    def _settings(self, inputs: Arrays) -> list[bytes]:
        """The inputs that may be a loop's count or a shape, and so decide how long a run takes."""
        return [
            array.tobytes()
            for name, array in inputs.items()
            if array.size <= _MAX_SETTING_SIZE
            and array.dtype.kind in "biu"
            and name not in self._axes
        ]

    def _timed(self, network: Network, inputs: Arrays, nbytes: int) -> dict[str, HostArray]:
        start = time.perf_counter()
        outputs = network.run(inputs)
        self._last = time.perf_counter() - start, max(nbytes, 1), self._settings(inputs)
        return outputs

    def _start(self) -> None:
        group: list[_Call] = []
        while self._waiting and not group:
            key = next(iter(self._waiting))
            group = [call for call in self._waiting.pop(key) if _is_wanted(call)]
        if not group:
            self._is_busy = False
            return
        sizes = itertools.accumulate(call.nbytes for call in group[:MAX_BATCH_CALLS])
        count = max(sum(size <= MAX_BATCH_BYTES for size in sizes), 1)
        calls, self._was_alone = group[:count], count == 1
        if group[count:]:
            self._waiting[key] = group[count:]
        if self._is_quick(calls[0].inputs, sum([call.nbytes for call in calls])):
            self._finish(calls, self._run_calls(calls))
        else:
            running = self._engine.in_thread(self._run_calls, calls)
            running.add_done_callback(lambda done: self._finish(calls, done.result()))

    def _finish(self, calls: Sequence[_Call], ran: tuple[list[_Outcome], bool]) -> None:
        outcomes, were_together = ran
        if were_together:
            count_batch("model", calls[0].demand.tenant, len(calls))
        for call, outcome in zip(calls, outcomes, strict=True):
            if isinstance(outcome, Exception):
                call.future.set_exception(outcome)
            else:
                call.future.set_result(outcome)
        self._is_busy = bool(self._waiting)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._start)

    def _run_calls(self, calls: Sequence[_Call]) -> tuple[list[_Outcome], bool]:
        if len(calls) > 1:
            try:
                return list(self._run_together(calls)), True
            except Exception:
                pass  # One bad call must fail alone, so find out which it is.
        outcomes: list[_Outcome] = []
        for call in calls:
            try:
                outcomes.append(self._timed(self._network, call.inputs, call.nbytes))
            except Exception as error:
                outcomes.append(error)
        return outcomes, False

    def _run_together(self, calls: Sequence[_Call]) -> list[dict[str, HostArray]]:
        joined, rows = dict(calls[0].inputs), []
        for name, axis in self._axes.items():
            if name in joined:
                parts = [call.inputs[name] for call in calls]
                joined[name], rows = np.concatenate(parts, axis), [x.shape[axis] for x in parts]
        outputs = self._timed(self._network, joined, sum([call.nbytes for call in calls]))
        bounds = list(itertools.pairwise(itertools.accumulate(rows, initial=0)))
        results: list[dict[str, HostArray]] = [{} for _ in calls]
        for name, array in outputs.items():
            axis = self._axes[name]
            if array.shape[axis] != sum(rows):
                raise ValueError(f"{name} does not have a row for each row of the inputs")
            before = (slice(None),) * axis
            for result, (start, stop) in zip(results, bounds, strict=True):
                # A copy, so that one session's state doesn't keep the whole batch alive.
                result[name] = array[(*before, slice(start, stop))].copy()
        return results


def _is_wanted(call: _Call) -> bool:
    try:
        call.demand.check()
    except DroppedError as error:
        call.future.set_exception(error)
    return not call.future.done()
