"""The store that replicas share: a PostgreSQL database."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Sequence

import cachetools
import psycopg
import sqlalchemy as sa

from tensord.ir.errors import Error, FailedPreconditionError, UnavailableError
from tensord_server.store import fencing, postgres, schema
from tensord_server.store.changes import Commit, ConflictError, DoubtError
from tensord_server.store.quick import QuickConnection
from tensord_server.store.reader import Reader
from tensord_server.store.shared_writer import SharedWriter
from tensord_server.store.store import READ_THREADS, Batch, Store, by_log

_TRIES = 5
_SWEEP_SECONDS = 1.0
_FIRST_TURN_SECONDS, _LONGEST_TURN_SECONDS = 0.1, 8.0
# The transaction was rolled back, and may well succeed next time.
_CONTENTION = psycopg.errors.LockNotAvailable | psycopg.errors.DeadlockDetected


class SharedStore(Store):
    is_shared = True
    _writer: SharedWriter

    def __init__(self, url: str) -> None:
        database = self._database = postgres.Database(url)
        try:
            database.set_up()
            with database.engine.connect() as connection:
                first_id = connection.execute(schema.id_blocks.next_value().select()).scalar_one()
        except sa.exc.DBAPIError as error:
            raise FailedPreconditionError(
                f"cannot open the store: {postgres.explain(error)}"
            ) from None
        self.new_id = itertools.islice(itertools.count(first_id), schema.ID_BLOCK).__next__
        reader = Reader(database.engine.connect, database.translate)
        super().__init__(SharedWriter(database.engine), reader, database.translate)
        # Small commits go from the event loop, which spares them the hop to the writer's thread.
        self._quick: QuickConnection | None = None
        self._snapshots = asyncio.Semaphore(READ_THREADS)
        # By session: how many times in a row this replica's work on it has been in vain.
        self._losses: cachetools.LRUCache[str, int] = cachetools.LRUCache(4096)
        self._sweeping = self._loop.create_task(self._sweep())

    @contextlib.asynccontextmanager
    async def snapshot(self) -> AsyncIterator[Reader]:
        connection: sa.Connection | None = None

        def connect() -> contextlib.nullcontext[sa.Connection]:
            nonlocal connection
            if connection is None:
                connection = self._database.engine.connect()
                connection.exec_driver_sql("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            return contextlib.nullcontext(connection)

        async with self._snapshots:
            try:
                yield Reader(connect, self._translate)
            finally:
                if connection is not None:
                    with contextlib.suppress(sa.exc.DBAPIError):
                        await self.read(connection.close)

    async def wait_for_turn(self, session: str) -> None:
        """Call it before a load. A replica that is busy with a session would else win every time.

        Behind a proxy, the other's first loss makes its clients reconnect, and so come here too.
        """
        if (losses := self._losses.get(session, 0)) > 1:
            seconds = min(_FIRST_TURN_SECONDS * 2 ** min(losses - 2, 16), _LONGEST_TURN_SECONDS)
            while wait := await self._write_alone(self._writer.take_turn, session, seconds):
                await asyncio.sleep(wait + random.uniform(0, 0.01))

    def may_share(self, session: str) -> bool:
        # A lender that is busy on another replica can free each value before it is held.
        return self._losses.get(session, 0) <= 1

    async def renew(self, sessions: Sequence[str]) -> None:
        await self._write_alone(self._writer.renew, sessions)

    async def expire(self, grace: float) -> list[tuple[str, str]]:
        return await self._write_alone(self._writer.expire, grace)

    async def give_back(self) -> None:
        """The sweep will, and after it the database's own vacuum."""

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with contextlib.suppress(Error):
                while await self._write_alone(self._writer.sweep):
                    pass

    def _write_batch(self, batch: Batch) -> None:
        async def write() -> None:
            await self._write(by_log([c for c, _ in batch if c.log.error is None]))
            self._settle(batch)

        self._spawn(write())

    async def _write(self, groups: list[list[Commit]], is_in_doubt: bool = False) -> None:
        """A failure is left in the commit's log. Trying again is safe: a swap succeeds once."""
        for tries_left in reversed(range(_TRIES if groups else 0)):
            start = time.perf_counter()
            try:
                won = await self._try(groups)
                lost = [commits for commits in groups if commits[0].log.session not in won]
                for commits in filter(_writes, lost) if is_in_doubt else ():
                    if await self._call(self._writer.has_landed, commits):
                        won.add(commits[0].log.session)
            except Exception as error:
                cause = postgres.cause_of(error)
                is_cut = _is_cut(cause)
                is_in_doubt = is_in_doubt or is_cut
                if tries_left and isinstance(cause, psycopg.errors.LockNotAvailable):
                    with contextlib.suppress(Error):
                        await self._write_alone(self._writer.evict_stalled)
                if tries_left and (is_cut or isinstance(cause, _CONTENTION)):
                    continue
                return await self._give_up(groups, error, is_in_doubt)
            landed = []
            for commits in groups:
                if (session := commits[0].log.session) in won:
                    landed += commits
                    if session in self._losses and not commits[0].is_precaution:
                        del self._losses[session]
                else:
                    self._lose(commits)
                    conflict = DoubtError if is_in_doubt and _writes(commits) else ConflictError
                    self._fail(commits[0].log, conflict())
            return self._land(landed, time.perf_counter() - start)
        return None

    async def _give_up(self, groups: list[list[Commit]], error: Exception, in_doubt: bool) -> None:
        cause = postgres.cause_of(error)
        is_general = isinstance(cause, postgres.UnreachableError) or _is_cut(cause)
        for commits in groups:
            if len(groups) > 1 and not is_general:
                # One session's trouble, such as a value that there is no room for, is its own.
                await self._write([commits], in_doubt)
            elif in_doubt and _writes(commits):
                unknown = UnavailableError(f"the step may have applied: {self._translate(error)}")
                self._fail(commits[0].log, unknown)
            else:
                if isinstance(error, ConflictError):
                    self._lose(commits)
                self._fail(commits[0].log, error)

    def _lose(self, commits: Sequence[Commit]) -> None:
        if not commits[0].is_precaution:
            self._losses[commits[0].log.session] = self._losses.get(commits[0].log.session, 0) + 1

    async def _try(self, groups: list[list[Commit]]) -> set[str]:
        if not all(c.is_plain or c.is_check for commits in groups for c in commits):
            return await self._call(self._writer.commit_current, groups)
        if self._quick is None or self._quick.is_closed:
            self._quick = QuickConnection(await self._database.connect_async())
        swap = fencing.swap(groups, self._writer.replica, add_records=True)
        return await self._quick.texts(*swap)

    async def close(self) -> None:
        self._sweeping.cancel()
        await super().close()
        if self._quick is not None:
            self._quick.close()
        self._database.engine.dispose()


def _writes(commits: Sequence[Commit]) -> bool:
    return not all(commit.is_check for commit in commits)


def _is_cut(cause: BaseException) -> bool:
    """Whether the connection ended while it was in use, so that the outcome is unknown."""
    if not isinstance(cause, psycopg.Error) or isinstance(cause, postgres.UnreachableError):
        return False
    if cause.sqlstate is None:
        return isinstance(cause, psycopg.OperationalError)
    return cause.diag.severity_nonlocalized in ("FATAL", "PANIC")
