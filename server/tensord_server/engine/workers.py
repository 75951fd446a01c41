"""Threads for slow work, in a pool for each tenant.

So nothing of one tenant ever waits behind another's: they meet only in the system's scheduler.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Workers:
    def __init__(
        self, threads: int, name: str, setup: Callable[[], None] | None = None, *, spare: int = 0
    ) -> None:
        """The `spare` threads are for work that takes no place, so it need not wait for steps."""
        # The pool under None is for the server's own work.
        self._pools: dict[str | None, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(threads + spare, name, setup)
        )
        # A step waits for one of these rather than in the pool, where it could not be dropped and
        # would hold its memory meanwhile.
        self.places: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(threads))

    def run(self, tenant: str | None, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._pools[tenant].submit(work, *arguments))

    def close(self) -> None:
        """What is running cannot be interrupted, and has nobody left to answer."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
