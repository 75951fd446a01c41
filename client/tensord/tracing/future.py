"""The result of a submitted call."""

import asyncio
import concurrent.futures
import copy
import logging
from collections.abc import Callable, Generator
from typing import Any, TypeVar

R = TypeVar("R")

_log = logging.getLogger("tensord")
# Users' callbacks run here, since one that made a call from the thread that reads replies would
# wait for itself.
_callbacks = concurrent.futures.ThreadPoolExecutor(1, "tensord-callbacks")


class Future(concurrent.futures.Future[R]):
    """Use `.result()` or `await`. A call cannot be cancelled, and an unread failure is logged."""

    _unread: str | None = None

    def cancel(self) -> bool:
        return False

    def set_exception(self, exception: BaseException | None) -> None:
        self._unread = f"{type(exception).__name__}: {exception}"
        super().set_exception(exception)

    def result(self, timeout: float | None = None) -> R:
        if (error := self.exception(timeout)) is not None:
            # The original's traceback would lead back here, and the cycle would keep the callers'
            # tensors on the server until the next collection.
            raise copy.copy(error)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unread = None
        return error

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(lambda done: _callbacks.submit(_run_callback, fn, done))

    def __await__(self) -> Generator[Any, None, R]:
        if not self.done():
            loop = asyncio.get_running_loop()
            finished = asyncio.Event()
            super().add_done_callback(
                lambda _: loop.is_closed() or loop.call_soon_threadsafe(finished.set)
            )
            yield from finished.wait().__await__()
        return self.result()

    def __del__(self) -> None:
        if self._unread is not None:
            _log.error("a submitted call failed, and nobody read its result: %s", self._unread)


def _run_callback(callback: Callable[[Any], object], future: object) -> None:
    try:
        callback(future)
    except Exception:
        _log.exception("the callback of a submitted call raised")
