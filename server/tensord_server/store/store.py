"""The store as the event loop uses it: commits that are waiting share one transaction."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import sqlalchemy as sa

from tensord.ir.errors import Error, FailedPreconditionError
from tensord_server.store import sqlite
from tensord_server.store.changes import Commit, Content, ContentIds, Log
from tensord_server.store.reader import Reader
from tensord_server.store.writer import CHUNK_BYTES, Writer

T = TypeVar("T")
# It ends with the commit's error, or None. It never raises, so nobody is obliged to await it.
Outcome: TypeAlias = asyncio.Future[Error | None]

# Large contents and free space are handled this much at a time, so that other commits get a turn.
_PIECE_BYTES = 8 * CHUNK_BYTES
# While the disk commits this quickly, small commits skip the hop to the writer's thread.
_QUICK_SECONDS = 0.001
_QUICK_RECORD_BYTES = 16 << 10
# Free pages get reused, and are slow to give back. So that waits for a pause this long in writes
# of contents, unless they are most of the file.
_IDLE_SECONDS = 0.5
_MOSTLY_FREE = 0.7

_log = logging.getLogger(__name__)


class Store:
    def __init__(self, path: Path) -> None:
        try:
            self._engine = sqlite.open_engine(path)
            self._writer = Writer(self._engine)
        except sa.exc.DBAPIError as error:
            raise FailedPreconditionError(f"cannot open {path}: {error.orig}") from None
        self.reader = Reader(self._engine)
        self.ids = ContentIds(self.reader.last_content_id())
        self.transactions = 0
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "store")
        self._in_thread = 0
        self._waiting: list[tuple[Commit, Outcome]] = []
        self._is_flushing = False
        self._last_seconds = 0.0
        # The contents whose chunks are being written, and the commits that will add them.
        self._staging: dict[int, Outcome] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._wrote_content = False
        self._tidying: asyncio.TimerHandle | None = None
        self._tidy_later()

    def commit(self, commit: Commit) -> Outcome:
        """Commits of a session land in order. After one that `is_large`, wait before the next."""
        outcome: Outcome = self._loop.create_future()
        self._wrote_content = self._wrote_content or bool(commit.held)
        if commit.is_large:
            earlier = {self._staging[c.id] for c in commit.held if c.id in self._staging}
            self._staging |= {content.id: outcome for content in commit.held}
            self._spawn(self._stage_and_commit(commit, outcome, earlier))
        else:
            self._enqueue(commit, outcome)
        return outcome

    async def set_function(self, tenant: str, name: str, data: bytes | None) -> None:
        """Stores a published function, or with None, deletes it."""
        try:
            await self._call(self._writer.set_function, tenant, name, data)
        except (sa.exc.DBAPIError, sqlite3.Error) as error:
            raise sqlite.translate(error) from None

    def _enqueue(self, commit: Commit, outcome: Outcome) -> None:
        self._waiting.append((commit, outcome))
        if not self._is_flushing:
            self._is_flushing = True
            # Not at once, so that the other commands of this message can join it.
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        batch, self._waiting = self._waiting, []
        commits = [commit for commit, _ in batch]
        is_quick = not self._in_thread and self._last_seconds < _QUICK_SECONDS
        if is_quick and len(commits) <= 256 and all(map(_is_quick, commits)):
            self._write(commits)
            self._settle(batch)
        else:
            self._spawn(self._flush_in_thread(batch, commits))

    async def _flush_in_thread(
        self, batch: list[tuple[Commit, Outcome]], commits: list[Commit]
    ) -> None:
        if await self._call(self._write, commits):
            self._tidy_later()
        self._settle(batch)

    def _settle(self, batch: list[tuple[Commit, Outcome]]) -> None:
        for commit, outcome in batch:
            # Let go of the arrays now: the session's next step may want to write them in place.
            commit.held = []
            outcome.set_result(None if commit.has_landed else commit.log.error)
        self._is_flushing = bool(self._waiting)
        if self._waiting:
            self._loop.call_soon(self._flush)

    def _write(self, commits: Sequence[Commit]) -> bool:
        """A failure is left in the commit's log. Returns whether any content was freed."""
        commits = [commit for commit in commits if commit.log.error is None]
        start = time.perf_counter()
        try:
            has_freed = bool(commits) and self._writer.commit(commits)
        except Exception as error:
            logs = {id(commit.log): commit.log for commit in commits}.values()
            if len(logs) == 1:
                _fail(commits[0].log, error)
                return False
            # One session's trouble, such as a value that the disk has no room for, is its own.
            return sum(self._write([c for c in commits if c.log is log]) for log in logs) > 0
        self._last_seconds = time.perf_counter() - start
        self.transactions += 1
        for commit in commits:
            commit.has_landed = True
        return has_freed

    async def _stage_and_commit(
        self, commit: Commit, outcome: Outcome, earlier: set[Outcome]
    ) -> None:
        ids = [content.id for content in commit.held]
        try:
            if earlier:
                await asyncio.wait(earlier)
            large = [content for content in commit.held if content.array.nbytes > CHUNK_BYTES]
            stored = await self._call(self._writer.existing, [c.id for c in large if c.may_exist])
            for content in large:
                if content.id not in stored and commit.log.error is None:
                    await self._stage(content)
        except Exception as error:
            _fail(commit.log, error)
        landed: Outcome = self._loop.create_future()
        self._enqueue(commit, landed)
        if await landed is not None:
            with contextlib.suppress(sa.exc.DBAPIError):  # Else the next start removes them.
                await self._call(self._writer.unstage, ids)
            await self.give_back()
        for id_ in ids:
            if self._staging.get(id_) is outcome:
                del self._staging[id_]
        outcome.set_result(landed.result())

    async def _stage(self, content: Content) -> None:
        for start in range(0, len(await self._call(content.data)), _PIECE_BYTES):
            await self._call(self._writer.stage, content, start, start + _PIECE_BYTES)
        content.is_staged = True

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
        try:
            free, total = await self._call(self._writer.space)
            if free >= max(CHUNK_BYTES, share * total):
                while await self._call(self._writer.shrink, _PIECE_BYTES):
                    pass
        except Exception as error:
            _log.warning("cannot shrink the store: %s", sqlite.translate(error))

    async def _call(self, work: Callable[..., T], *arguments: Any) -> T:
        self._in_thread += 1
        try:
            return await self._loop.run_in_executor(self._thread, work, *arguments)
        finally:
            self._in_thread -= 1

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        while self._tasks or self._is_flushing:
            await asyncio.sleep(0.01)
        if self._tidying is not None:
            self._tidying.cancel()
        self._writer.close()
        self._engine.dispose()


def _is_quick(commit: Commit) -> bool:
    is_small = commit.record is not None and len(commit.record.data) <= _QUICK_RECORD_BYTES
    return is_small and not commit.held and not commit.released


def _fail(log: Log, error: Exception) -> None:
    log.error = sqlite.translate(error)
    _log.error("cannot commit to session %s: %s", log.session, log.error)
