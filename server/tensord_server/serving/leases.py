"""Keeps each tenant's published functions the same on all replicas, at no cost to most calls.

A replica trusts its copy for a short lease, and whoever changes a function waits that long before
answering. So a call that comes after the answer finds the change, on any replica.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from tensord.ir.errors import Error
from tensord_server.store.store import Store

LEASE_SECONDS = 0.25
# While the database is away nothing can be published, so after this long the copy will do.
_PATIENCE_SECONDS = 2.0


class Leases:
    def __init__(self, store: Store, adopt: Callable[[str, dict[str, int]], Awaitable[None]]):
        """`adopt` brings a tenant's copy in line with these checksums, by name."""
        self._store, self._adopt = store, adopt
        self._ends: dict[str, float] = {}
        self._renewals: dict[str, asyncio.Task[None]] = {}
        self._overdue: asyncio.Future[dict[str, int]] | None = None

    def renewal(self, tenant: str) -> asyncio.Future[None] | None:
        """What a call must first wait for, if anything. Calls that wait keep their order."""
        if (task := self._renewals.get(tenant)) is not None:
            return task
        is_hanging = self._overdue is not None and not self._overdue.done()
        if is_hanging or time.monotonic() < self._ends.get(tenant, 0):
            return None
        task = self._renewals[tenant] = asyncio.create_task(self._renew(tenant))
        task.add_done_callback(lambda _: self._renewals.pop(tenant))
        return task

    async def _renew(self, tenant: str) -> None:
        # Once more if the lease is over by then, for the calls that have joined meanwhile.
        for _ in range(2):
            end = self._ends[tenant] = time.monotonic() + LEASE_SECONDS
            asked = self._store.read(self._store.reader.function_checksums, tenant)
            asked.add_done_callback(lambda done: done.exception())
            await asyncio.wait([asked], timeout=_PATIENCE_SECONDS)
            if not asked.done():
                self._overdue = asked
                return
            with contextlib.suppress(Error):
                await self._adopt(tenant, asked.result())
            if time.monotonic() < end:
                return
