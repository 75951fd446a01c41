"""The store as the event loop uses it: commits that are waiting share one transaction."""

import abc
import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from tensord.ir.errors import Error
from tensord_server.store.changes import CHUNK_BYTES, Commit, ConflictError, Content, Log
from tensord_server.store.reader import Reader
from tensord_server.store.writer import Writer
from tensord_server.telemetry import metrics

T = TypeVar("T")
# It ends with the commit's error, or None. It never raises, so nobody is obliged to await it.
Outcome: TypeAlias = asyncio.Future[Error | None]
Batch: TypeAlias = list[tuple[Commit, Outcome]]

# Large contents and free space are handled this much at a time, so that other commits get a turn.
PIECE_BYTES = 8 * CHUNK_BYTES
READ_THREADS = 4

_log = logging.getLogger(__name__)


class Store(abc.ABC):
    # Whether other servers write to it too, so that what this one has loaded can be out of date.
    is_shared: bool
    new_id: Callable[[], int]

    def __init__(
        self, writer: Writer, reader: Reader, translate: Callable[[Exception], Error]
    ) -> None:
        self._writer, self.reader, self._translate = writer, reader, translate
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "store")
        # Not the engine's threads, which a database that hangs would take from scratch sessions.
        self._read_threads = ThreadPoolExecutor(READ_THREADS, "store-read")
        self._in_thread = 0
        self._waiting: Batch = []
        self._is_flushing = False
        # The contents whose chunks are being written, and the commits that will add them.
        self._staging: dict[int, Outcome] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def read(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Runs something that uses `reader`."""
        return self._loop.run_in_executor(self._read_threads, work, *arguments)

    @contextlib.asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Reader]:
        """A reader that no other server's writes can disturb."""
        yield self.reader

    def commit(self, commit: Commit) -> Outcome:
        """Commits of a session land in order. After one that `is_large`, wait before the next."""
        outcome: Outcome = self._loop.create_future()
        if commit.is_large:
            earlier = {self._staging[c.id] for c in commit.held if c.id in self._staging}
            self._staging |= {content.id: outcome for content in commit.held}
            self._spawn(self._stage_and_commit(commit, outcome, earlier))
        else:
            self._enqueue(commit, outcome)
        return outcome

    def may_share(self, session: str) -> bool:
        """Whether it should refer to what another session has stored, rather than write a copy."""
        return True

    async def set_function(self, tenant: str, name: str, data: bytes | None) -> None:
        """Stores a published function, or with None, deletes it."""
        await self._write_alone(self._writer.set_function, tenant, name, data)

    @abc.abstractmethod
    async def give_back(self) -> None:
        """Lets go of the space that deleted values took."""

    @abc.abstractmethod
    def _write_batch(self, batch: Batch) -> None:
        """Sees to it that each commit lands or its log fails, and then to `_settle`."""

    def _enqueue(self, commit: Commit, outcome: Outcome) -> None:
        self._waiting.append((commit, outcome))
        if not self._is_flushing:
            self._is_flushing = True
            # Not at once, so that the other commands of this message can join it.
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        batch, self._waiting = self._waiting, []
        self._write_batch(batch)

    def _settle(self, batch: Batch) -> None:
        for commit, outcome in batch:
            # Let go of the arrays now: the session's next step may want to write them in place.
            commit.held = []
            outcome.set_result(None if commit.has_landed else commit.log.error)
        self._is_flushing = bool(self._waiting)
        if self._waiting:
            self._loop.call_soon(self._flush)

    def _land(self, commits: Sequence[Commit], seconds: float) -> None:
        for commit in commits:
            commit.has_landed = True
        if tenants := [commit.log.tenant for commit in commits if not commit.is_check]:
            metrics.COMMIT_SECONDS.observe(seconds)
            metrics.COMMIT_SIZES.observe(len(tenants))
            for tenant in set(tenants):
                metrics.EVENTS[tenant]["commits"] += 1

    def _fail(self, log: Log, error: Exception) -> None:
        log.error = error if isinstance(error, Error) else self._translate(error)
        level = logging.DEBUG if isinstance(error, ConflictError) else logging.ERROR
        _log.log(level, "cannot commit to session %s: %s", log.session, log.error)

    async def _stage_and_commit(
        self, commit: Commit, outcome: Outcome, earlier: set[Outcome]
    ) -> None:
        ids = [content.id for content in commit.held]
        try:
            if earlier:
                await asyncio.wait(earlier)
            large = [content for content in commit.held if content.array.nbytes > CHUNK_BYTES]
            for content in await self._call(self._writer.to_stage, large):
                if commit.log.error is None:
                    await self._stage(content)
        except Exception as error:
            self._fail(commit.log, error)
        landed: Outcome = self._loop.create_future()
        self._enqueue(commit, landed)
        if await landed is not None:
            with contextlib.suppress(Error):  # Else a later sweep removes them.
                await self._write_alone(self._writer.unstage, ids)
            await self.give_back()
        for id_ in ids:
            if self._staging.get(id_) is outcome:
                del self._staging[id_]
        outcome.set_result(landed.result())

    async def _stage(self, content: Content) -> None:
        for start in range(0, len(await self._call(content.data)), PIECE_BYTES):
            await self._call(self._writer.stage, content, start, start + PIECE_BYTES)
        content.is_staged = True

    async def _write_alone(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await self._call(work, *arguments)
        except Exception as error:
            raise self._translate(error) from None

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


def by_log(commits: Sequence[Commit]) -> list[list[Commit]]:
    groups: dict[int, list[Commit]] = {}
    for commit in commits:
        groups.setdefault(id(commit.log), []).append(commit)
    return list(groups.values())
