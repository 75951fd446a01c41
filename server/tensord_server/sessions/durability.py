"""Keeps durable sessions in step with the store, and in memory only while there is room."""

import asyncio
import logging
import threading

from tensord.ir.errors import DataLossError, Error, ResourceExhaustedError
from tensord_server.engine.engine import Engine
from tensord_server.sessions.loader import Loader
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Change, Visitor
from tensord_server.store.changes import Commit, Log
from tensord_server.store.store import Outcome, Store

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
        session.journal = self._loader.new_journal(session.id)
        session.change = Change(session.variables, (), {})
        self._resident.add(session)

    async def settle(self, session: Session) -> None:
        """Waits until its commits have landed or failed, and their replies have gone."""
        if session.journal is not None and session.journal.outcome is not None:
            # A callback runs after those added before it, even if the future is done already.
            settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            session.journal.outcome.add_done_callback(lambda _: settled.set_result(None))
            await settled

    async def load(self, session: Session) -> dict[str, Visitor]:
        """Makes it resident, and returns what the store knows of its clients."""
        await self.settle(session)
        self.unload(session)
        try:
            loaded = await self._loader.load(session.id, self._engine.memory.of(session.tenant))
        except DataLossError as error:
            raise DataLossError(f"{session} is damaged: {error}; it can only be deleted") from None
        session.reset(loaded.variables, loaded.journal)
        self._resident.add(session)
        return loaded.visitors

    def commit(
        self, session: Session, client: str, *, describe: bool = False
    ) -> tuple[Outcome | None, bool]:
        """Ends a job: sends its change, if it made one, on its way to the store.

        Returns the commit that must land before the job's answer is given, even if the job only
        read, and whether the next job must wait for that too.
        """
        journal, change, session.change = session.journal, session.change, None
        if journal is None:
            return None, False
        if not (change or describe):
            return journal.outcome if journal.log.error else _unlanded(session), False
        commit = Commit(journal.log)
        try:
            if change and journal.log.error is None:
                commit = journal.commit_for(change, session.variables, session.visitors, client)
        except Exception as error:
            _log.exception("cannot record a step of session %s", session.id)
            unknown = ResourceExhaustedError("the server could not record the step")
            journal.log.error = error if isinstance(error, Error) else unknown
        commit.description = session.description if describe else None
        must_wait = commit.is_large
        journal.outcome = self.store.commit(commit)
        return journal.outcome, must_wait

    async def delete(self, session: Session) -> None:
        await self.settle(session)
        if error := await self.store.commit(Commit(Log(session.id), deletes_session=True)):
            raise error
        await asyncio.create_task(self.store.give_back())

    def unload(self, session: Session) -> None:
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
                self.unload(session)


def _unlanded(session: Session) -> Outcome | None:
    outcome = session.journal.outcome if session.journal else None
    return None if outcome is None or outcome.done() else outcome
