"""Doing work again that another replica got in the way of."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tensord_server.store.changes import ConflictError, DoubtError

T = TypeVar("T")

_TRIES = 40


async def despite_conflicts(attempt: Callable[[], Awaitable[T]]) -> T:
    for number in range(1, _TRIES):
        try:
            return await attempt()
        except DoubtError:
            raise
        except ConflictError:
            # So that two replicas that both keep trying fall out of step.
            await asyncio.sleep(random.uniform(0.0001, 0.002 * number))
    return await attempt()
