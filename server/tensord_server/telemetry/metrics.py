"""What the process has done since it started, as plain numbers that `/metrics` reads.

A tiny call passes here, and prometheus-client's own instruments take a lock for each number. These
rely on the GIL instead, so any thread may record. A key becomes a label: it must come from a closed
set or from the operator, never from a client.
"""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

# From a tiny call to a long compile.
_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        # The last is for what lies above every bound.
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Queue:
    """Work that could not start at once."""

    __slots__ = ("depth", "seconds")

    def __init__(self) -> None:
        self.depth = 0
        self.seconds = Histogram()

    def enter(self) -> float:
        """Returns what to give to `leave`, which must follow whether the work runs or not."""
        self.depth += 1
        return time.perf_counter()

    def leave(self, entered: float) -> None:
        self.depth -= 1
        self.seconds.observe(time.perf_counter() - entered)


# By interface, action and status code.
CALL_SECONDS: defaultdict[tuple[str, str, str], Histogram] = defaultdict(Histogram)
# By interface.
OPEN_STREAMS: Counter[str] = Counter()
# Behind earlier commands of the same session, and for a worker thread.
SESSION_QUEUE, WORKER_QUEUE = Queue(), Queue()
# By tier.
STEP_SECONDS: defaultdict[str, Histogram] = defaultdict(Histogram)
# Calls that ran as one: of a "model" or of a "function".
BATCH_SIZES: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(_SIZES))
COMPILE_SECONDS = Histogram()
# Transactions of the store, and the steps in each.
COMMIT_SECONDS, COMMIT_SIZES = Histogram(), Histogram(_SIZES)
# By tenant, then by name. A tenant's `GetStats` shows its own, and `/metrics` their sums.
EVENTS: defaultdict[str, Counter[str]] = defaultdict(Counter)
# Lines left out of the log, for their "rate" or because "stderr" did not take them.
UNLOGGED: Counter[str] = Counter()
# Whether the files of the "tokens" or the "certificates" were rejected when they last changed.
RELOAD_FAILED: dict[str, bool] = {}
