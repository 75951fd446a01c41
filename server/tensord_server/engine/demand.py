"""Who wants work done: whether there is room for it in line, and whether they still wait for it."""

import math
import time
from collections import Counter, defaultdict

from tensord.ir.errors import DeadlineExceededError, ResourceExhaustedError
from tensord_server.engine.budget import Charge, Memory
from tensord_server.engine.turns import Turns

# The limits on how many messages wait are enough to bound these.
SMALL_MESSAGE_BYTES = 16 << 10


class DroppedError(DeadlineExceededError):
    """The work was never started, because nobody would get its answer."""


class Backlog:
    """How many calls of each tenant are waiting or running, and its streams' line for the loop."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.calls: Counter[str] = Counter()
        self.turns: defaultdict[str, Turns] = defaultdict(Turns)


class Demand:
    """That of one unary call, or of one stream."""

    __slots__ = ("_backlog", "_calls", "deadline", "memory", "tenant")

    def __init__(self, memory: Memory, backlog: Backlog, seconds: float | None = None) -> None:
        self.memory, self.tenant, self._backlog = memory, memory.tenant, backlog
        self.deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._calls = 0

    @property
    def turns(self) -> Turns:
        return self._backlog.turns[self.tenant]

    def enter(self) -> None:
        """Takes a place in the backlog, or raises. Give it back with `leave`."""
        backlog = self._backlog
        # A stream's own calls don't refuse each other: it is read more slowly instead.
        if backlog.calls[self.tenant] - self._calls >= backlog.limit:
            raise ResourceExhaustedError(
                f"the server is overloaded: {backlog.limit} calls are waiting; try again later"
            )
        backlog.calls[self.tenant] += 1
        self._calls += 1

    def leave(self) -> None:
        self._backlog.calls[self.tenant] -= 1
        self._calls -= 1

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *_: object) -> None:
        self.leave()

    def hold(self, size: int) -> Charge | None:
        """Counts a request of this many bytes while it waits, or raises."""
        if size <= SMALL_MESSAGE_BYTES:
            return None
        self.memory.check(size, "the request")
        return Charge(self.memory, size)

    def withdraw(self) -> None:
        """The caller has cancelled or gone."""
        self.deadline = 0.0

    def check(self, seconds: float = 0.0) -> None:
        """Raises unless the caller will still be waiting in this many seconds."""
        if time.monotonic() + seconds > self.deadline:
            raise DroppedError("the call was dropped, since it could not finish by its deadline")
