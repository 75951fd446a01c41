"""Keeps durable sessions in step with the store, and in memory only while there is room."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

from tensord.ir.errors import DataLossError, Error, ResourceExhaustedError
from tensord_server.engine.engine import Engine
from tensord_server.sessions.journal import Journal
from tensord_server.sessions.loader import Loader
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import NO_CHANGE, Change, Visitor
from tensord_server.store.changes import Commit, Log
from tensord_server.store.store import Outcome, Store

# Reads of a session with a ttl renew it in a shared store this often, which makes them writes.
_RENEWAL_SECONDS = 2.0

_log = logging.getLogger(__name__)


class Durability:
    def __init__(self, store: Store, engine: Engine) -> None:
        self.store, self._engine = store, engine
        self._loader = Loader(store, engine)
        self._resident: set[Session] = set()
        self._loop_thread = threading.get_ident()
        engine.memory.on_shortage = self._make_room

    def begin(self, session: Session) -> None:
        """Makes a new session's variables its first change."""
        session.journal = self._loader.new_journal(session.id, session.tenant)
        session.change = Change(session.variables, (), {})
        self._resident.add(session)

    async def settle(self, session: Session) -> None:
        """Waits until its commits have landed or failed, and their replies have gone."""
        if (journal := session.journal) is not None and journal.outcome is not None:
            # A callback runs after those added before it, even if the future is done already.
            settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            journal.outcome.add_done_callback(lambda _: settled.set_result(None))
            await settled
            if journal.log.error is not None:
                self.unload(session)

    async def verify(self, session: Session) -> None:
        """Unloads it if another replica has changed it, or if the store cannot say."""
        if self.store.is_shared and (journal := session.journal) is not None:
            self._check(session, journal, is_precaution=True)
            await self.settle(session)

    def _check(self, session: Session, journal: Journal, *, is_precaution: bool = False) -> Outcome:
        check = Commit(journal.log, journal.version, is_precaution=is_precaution)
        if session.ttl is not None and time.monotonic() > journal.renewed_at + _RENEWAL_SECONDS:
            check.renews, journal.renewed_at = True, time.monotonic()
        journal.outcome = self.store.commit(check)
        return journal.outcome

    async def load(self, session: Session) -> dict[str, Visitor]:
        """Makes it resident, and returns what the store knows of its clients."""
        await self.settle(session)
        self.unload(session)
        try:
            loaded = await self._loader.load(session.id, session.tenant)
        except DataLossError as error:
            raise DataLossError(f"{session} is damaged: {error}; it can only be deleted") from None
        session.reset(loaded.variables, loaded.journal)
        self._resident.add(session)
        return loaded.visitors

    def end_job(
        self,
        session: Session,
        answer: Callable[[Error | None], None],
        client: str = "",
        *,
        reveals: bool = True,
        describe: bool = False,
    ) -> Outcome | None:
        """Commits the job's change, if any, and calls `answer` once all that it saw has landed.

        If the answer `reveals` anything of the variables, a shared store must confirm them too.
        Returns what the next job must wait for.
        """
        journal, change, session.change = session.journal, session.change, None
        outcome, must_wait = None, False
        if journal is None:
            pass
        elif change or describe:
            commit = self._commit_for(session, journal, change or NO_CHANGE, client)
            commit.description = session.description if describe else None
            must_wait = commit.is_large
            outcome = journal.outcome = self.store.commit(commit)
        elif reveals and self.store.is_shared:
            outcome = self._check(session, journal)
        else:
            outcome = journal.outcome if journal.log.error else _unlanded(session)
        if outcome is None:
            answer(None)
        else:
            outcome.add_done_callback(lambda done: answer(done.result()))
        return outcome if must_wait else None

    def _commit_for(
        self, session: Session, journal: Journal, change: Change, client: str
    ) -> Commit:
        try:
            if journal.log.error is None:
                return journal.commit_for(change, session.variables, session.visitors, client)
        except Exception as error:
            _log.exception("cannot record a step of session %s", session.id)
            unknown = ResourceExhaustedError("the server could not record the step")
            journal.log.error = error if isinstance(error, Error) else unknown
        return Commit(journal.log)

    async def delete(self, session: Session) -> None:
        await self.settle(session)
        log = Log(session.id, session.tenant)
        if error := await self.store.commit(Commit(log, deletes_session=True)):
            raise error
        await asyncio.create_task(self.store.give_back())

    def unload(self, session: Session) -> None:
        while session.journal is not None and session.journal.undo:
            session.journal.undo.pop()()
        session.reset({}, None)
        self._resident.discard(session)

    def _make_room(self, size: int, tenant: str | None) -> None:
        if threading.get_ident() != self._loop_thread:
            return
        memory = self._engine.memory
        target = memory.used - size
        for session in sorted(self._resident, key=lambda session: session.last_used):
            if memory.used <= target:
                break
            if (
                tenant in (None, session.tenant)
                and session.queue.is_idle
                and _unlanded(session) is None
            ):
                if session.is_resident:
                    self.unload(session)
                else:  # Its failed commands may have yet to be taken back.
                    session.queue.submit(self.settle(session))


def _unlanded(session: Session) -> Outcome | None:
    outcome = session.journal.outcome if session.journal else None
    return None if outcome is None or outcome.done() else outcome
