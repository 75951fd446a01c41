"""The store of a server that is alone: a SQLite file."""

import asyncio
import logging
import time
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa

from tensord.ir.errors import FailedPreconditionError
from tensord_server.store import sqlite
from tensord_server.store.changes import CHUNK_BYTES, Commit, ContentIds
from tensord_server.store.reader import Reader
from tensord_server.store.store import PIECE_BYTES, Batch, Outcome, Store, by_log
from tensord_server.store.writer import Writer

# While the disk commits this quickly, small commits skip the hop to the writer's thread.
_QUICK_SECONDS = 0.001
_QUICK_RECORD_BYTES = 16 << 10
# Free pages get reused, and are slow to give back. So that waits for a pause this long in writes
# of contents, unless they are most of the file.
_IDLE_SECONDS = 0.5
_MOSTLY_FREE = 0.7

_log = logging.getLogger(__name__)


class LocalStore(Store):
    is_shared = False

    def __init__(self, path: Path) -> None:
        try:
            self._engine = sqlite.open_engine(path)
            writer = Writer(self._engine)
            writer.open()
        except sa.exc.DBAPIError as error:
            raise FailedPreconditionError(f"cannot open {path}: {error.orig}") from None
        super().__init__(writer, Reader(self._engine.connect, sqlite.translate), sqlite.translate)
        self.new_id = ContentIds(self.reader.last_content_id()).new
        self._last_seconds = 0.0
        self._wrote_content = False
        self._tidying: asyncio.TimerHandle | None = None
        self._tidy_later()

    def commit(self, commit: Commit) -> Outcome:
        self._wrote_content = self._wrote_content or bool(commit.held)
        return super().commit(commit)

    def _write_batch(self, batch: Batch) -> None:
        commits = [commit for commit, _ in batch]
        is_quick = not self._in_thread and self._last_seconds < _QUICK_SECONDS
        if is_quick and len(commits) <= 256 and all(map(_is_quick, commits)):
            self._write(commits)
            self._settle(batch)
        else:
            self._spawn(self._write_in_thread(batch, commits))

    async def _write_in_thread(self, batch: Batch, commits: list[Commit]) -> None:
        if await self._call(self._write, commits):
            self._tidy_later()
        self._settle(batch)

    def _write(self, commits: Sequence[Commit]) -> bool:
        """A failure is left in the commit's log. Returns whether any content was freed."""
        commits = [commit for commit in commits if commit.log.error is None]
        start = time.perf_counter()
        try:
            has_freed = bool(commits) and self._writer.commit(commits)
        except Exception as error:
            if len(groups := by_log(commits)) == 1:
                self._fail(commits[0].log, error)
                return False
            # One session's trouble, such as a value that the disk has no room for, is its own.
            return sum(map(self._write, groups)) > 0
        self._last_seconds = time.perf_counter() - start
        self._land(commits, self._last_seconds)
        return has_freed

    def _tidy_later(self) -> None:
        if self._tidying is None:
            self._wrote_content = False
            self._tidying = self._loop.call_later(_IDLE_SECONDS, self._tidy)

    def _tidy(self) -> None:
        self._tidying, is_busy = None, self._wrote_content or bool(self._staging)
        self._spawn(self.give_back(_MOSTLY_FREE if is_busy else 0))
        if is_busy:
            self._tidy_later()

    async def give_back(self, share: float = 0) -> None:
        """Returns the file's free space to the file system, if it is at least this share."""
        connection = self._writer.connection
        try:
            free, total = await self._call(sqlite.space, connection)
            if free >= max(CHUNK_BYTES, share * total):
                while await self._call(sqlite.shrink, connection, PIECE_BYTES):
                    pass
        except Exception as error:
            _log.warning("cannot shrink the store: %s", sqlite.translate(error))

    async def close(self) -> None:
        await super().close()
        if self._tidying is not None:
            self._tidying.cancel()
        self._writer.close()
        self._engine.dispose()


def _is_quick(commit: Commit) -> bool:
    is_small = commit.record is not None and len(commit.record.data) <= _QUICK_RECORD_BYTES
    return is_small and not commit.held and not commit.released
