"""Files that the operator may change while the server runs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from tensord.ir.errors import InvalidArgumentError
from tensord_server.telemetry.metrics import RELOAD_FAILED

T = TypeVar("T")

# Polling the contents sees every way to change a file: in place, by a rename, through a symlink
# as Kubernetes does, or on another machine.
_POLL_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Watched(Generic[T]):
    """`value` is what `load` made of the files' contents, the last time that it could."""

    def __init__(
        self, kind: str, paths: Sequence[Path], load: Callable[[list[bytes], list[bytes]], T]
    ) -> None:
        """`load` gets the new contents and those in use. It may raise `InvalidArgumentError`."""
        self._kind, self._paths, self._load = kind, paths, load
        self._in_use = [b""] * len(paths)
        self._tried = self._read()
        self.value = self._loaded(self._tried)
        self._is_asked = asyncio.Event()
        RELOAD_FAILED[kind] = False

    def reload_now(self) -> None:
        self._is_asked.set()

    async def watch(self, on_change: Callable[[T], None] = lambda value: None) -> None:
        previous = self._tried
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_asked.wait(), _POLL_SECONDS)
            is_asked = self._is_asked.is_set()
            self._is_asked.clear()
            # In a thread, since a network's file system can hang.
            contents = await asyncio.to_thread(self._read)
            # What has changed since the last look may be half written.
            if is_asked or previous == contents != self._tried:
                self._tried = contents
                await self._reload(contents, on_change)
            previous = contents

    async def _reload(self, contents: list[bytes] | str, on_change: Callable[[T], None]) -> None:
        try:
            self.value = await asyncio.to_thread(self._loaded, contents)
        except InvalidArgumentError as error:
            RELOAD_FAILED[self._kind] = True
            _log.error("keeping the old %s: %s", self._kind, error)
        else:
            RELOAD_FAILED[self._kind] = False
            on_change(self.value)
            _log.info("reloaded the %s", self._kind)

    def _read(self) -> list[bytes] | str:
        """The contents, or why they cannot be read."""
        try:
            return [path.read_bytes() for path in self._paths]
        except OSError as error:
            return f"cannot read {error.filename}: {error.strerror}"

    def _loaded(self, contents: list[bytes] | str) -> T:
        if isinstance(contents, str):
            raise InvalidArgumentError(contents)
        value, self._in_use = self._load(contents, self._in_use), contents
        return value
