"""Shares the event loop, on which quick steps run.

A round of the loop serves all who are ready, and gRPC needs several rounds for one call. So if each
busy stream took a turn in every round, a hundred would hold up health checks for seconds.
"""

import asyncio
import collections
from collections.abc import Callable

# How long a run of quick steps may keep the event loop to itself.
TURN_SECONDS = 0.002


class Turns:
    """A line, from which one goes on in each round."""

    __slots__ = ("_waiting", "spent")

    def __init__(self) -> None:
        self._waiting: collections.deque[Callable[[], object]] = collections.deque()
        # Seconds of the present turn. Those who share it add theirs, and `wait` once it is over.
        self.spent = 0.0

    def call(self, callback: Callable[[], object]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._next)
        self._waiting.append(callback)

    async def wait(self) -> None:
        self.call((turn := asyncio.Event()).set)
        await turn.wait()
        self.spent = 0.0

    def _next(self) -> None:
        callback = self._waiting.popleft()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._next)
        callback()
