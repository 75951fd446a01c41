"""Runs a session's jobs one at a time, in the order that they arrived.

A job belongs to the queue, not to the RPC that brought it, so a cancelled call cannot stop a step
between its run and its commit. Jobs are coroutines but not tasks: one that never has to wait
finishes inside `submit`, which spares a tiny step two turns of the event loop.
"""

import asyncio
import collections
import time
from collections.abc import Coroutine
from typing import Any, TypeAlias

from tensord_server.engine.turns import TURN_SECONDS, Turns
from tensord_server.telemetry.metrics import SESSION_QUEUE

# It may await only asyncio futures, and must handle its own errors.
Job: TypeAlias = Coroutine[Any, Any, None]

# For the queues that have had a turn, and have jobs left.
_TURNS = Turns()


class SerialQueue:
    __slots__ = ("_jobs",)

    def __init__(self) -> None:
        # The first is running. None while idle, since a deque is large and sessions are many.
        self._jobs: collections.deque[Job] | None = None

    def __len__(self) -> int:
        return len(self._jobs or ())

    @property
    def is_idle(self) -> bool:
        return self._jobs is None

    def submit(self, job: Job) -> None:
        if self._jobs is not None:
            self._jobs.append(_after_waiting(job, SESSION_QUEUE.enter()))
            return
        self._jobs = collections.deque((job,))
        self._advance()

    def _advance(self, _: object = None) -> None:
        assert self._jobs is not None
        deadline = time.monotonic() + TURN_SECONDS
        while self._jobs:
            try:
                awaited: asyncio.Future[Any] = self._jobs[0].send(None)
            except StopIteration:
                del self._jobs[0]
            else:
                awaited._asyncio_future_blocking = False  # As a task does, so others can await it.
                awaited.add_done_callback(self._advance)
                return
            if self._jobs and time.monotonic() > deadline:
                _TURNS.call(self._advance)
                return
        self._jobs = None


async def _after_waiting(job: Job, entered: float) -> None:
    SESSION_QUEUE.leave(entered)
    await job
