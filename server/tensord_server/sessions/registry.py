"""The lives of sessions: creating, finding, forking, closing and expiring."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import cachetools

from tensord.ir.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from tensord.ir.types import Name
from tensord_server.engine.engine import MODES
from tensord_server.sessions.clients import Clients
from tensord_server.sessions.conflicts import despite_conflicts
from tensord_server.sessions.durability import Durability
from tensord_server.sessions.session import MAX_NAME_LENGTH, Session
from tensord_server.sessions.state import Value, Visitor
from tensord_server.store.changes import ConflictError, Description, Totals

T = TypeVar("T")

SCRATCH_TTL_SECONDS = 600.0

_log = logging.getLogger(__name__)


def check_mode(mode: str) -> str:
    if mode and mode not in MODES:
        raise InvalidArgumentError(f"compile is one of {', '.join(MODES)}, not {mode!r:.60}")
    return mode


class Opening(NamedTuple):
    """As in `CreateSessionRequest`."""

    name: str
    parent: str
    must_exist: bool = False
    ttl: float | None = None
    compile: str = ""
    route: str = ""


class Listed(NamedTuple):
    description: Description
    totals: Totals
    # Unless only another replica knows it.
    session: Session | None

    @staticmethod
    def of(session: Session) -> "Listed":
        totals = Totals(len(session.types), session.variable_bytes)
        return Listed(session.description, totals, session)


class Registry:
    """That of a server which is alone, and so knows every session."""

    _LOST_SCRATCH = "was a scratch session when the server restarted"
    # Tells this process from the others that share its store, if any do.
    replica = ""

    def __init__(
        self, max_sessions: int, max_tenant_sessions: int | None, durability: Durability
    ) -> None:
        self._max_sessions, self.durability = max_sessions, durability
        self._max_tenant_sessions = max_tenant_sessions or max_sessions
        self.counts: Counter[str] = Counter()
        self.clients = Clients(on_absent=self._restart_ttl)
        self._by_id: dict[tuple[str, str], Session] = {}
        self._by_name: dict[tuple[str, str], Session] = {}
        self._fates: cachetools.LRUCache[tuple[str, str], str] = cachetools.LRUCache(16384)
        for description in self._stored_at_start():
            self._add(Session(description))

    def _stored_at_start(self) -> list[Description]:
        return self.durability.store.reader.sessions()

    def is_missing(self, tenant: str, reference: str) -> bool:
        """Whether `lookup` and `find` can be trusted only after a `fetch`."""
        return False

    async def fetch(self, tenant: str, reference: str) -> None:
        pass

    async def listing(self, tenant: str) -> list[Listed]:
        """Oldest first."""
        store, sessions = self.durability.store, self.of_tenant(tenant)
        listed = {session.id: Listed.of(session) for session in sessions}
        if unloaded := [session.id for session in sessions if not session.is_resident]:
            stored = await store.read(store.reader.totals, unloaded)
            for id_, totals in zip(unloaded, stored, strict=True):
                listed[id_] = listed[id_]._replace(totals=totals)
        return list(listed.values())

    def of_tenant(self, tenant: str) -> list[Session]:
        return [session for session in self._by_id.values() if session.tenant == tenant]

    def lookup(self, tenant: str, reference: str) -> Session | None:
        key = tenant, reference
        return self._by_id.get(key) or self._by_name.get(key)

    def find(self, tenant: str, reference: str) -> Session:
        """The session with this id or name."""
        if (session := self.lookup(tenant, reference)) is not None:
            return session
        if not reference:
            raise InvalidArgumentError("the call names no session; get one from CreateSession")
        unknown = (
            f"there is no session {reference!r:.100}: it is unknown, or it was deleted, "
            f"expired, or {self._LOST_SCRATCH}"
        )
        raise NotFoundError(self._fates.get((tenant, reference), unknown))

    # Jobs

    async def wake(self, session: Session) -> None:
        """Readies a session for the job that is running in its queue."""
        if session.fate is not None:
            raise NotFoundError(session.fate)
        if not session.is_resident:
            for client, stored in (await self.durability.load(session)).items():
                visitor = self.clients.visitor(session, client)
                if stored.sequence > visitor.sequence:
                    visitor.sequence, visitor.replies = stored.sequence, stored.replies
                    self.clients.heard_of(client)
            # Replies that went with a failed commit must go again.
            for visitor in session.visitors.values():
                visitor.stored_sequence = 0

    def in_turn(
        self,
        session: Session,
        work: Callable[[], Awaitable[T]],
        *,
        needs_variables: bool = True,
        describe: bool = False,
    ) -> asyncio.Future[T]:
        """Runs `work` as a transaction after the jobs queued by now. It ends once committed."""
        future: asyncio.Future[T] = _new_future()

        async def job() -> None:
            result: Any = None
            failure: Exception | None = None
            try:
                if needs_variables or session.fate is not None:
                    await self.wake(session)
                result = await work()
            except Error as error:
                # Nobody may come to read it, and its frames would hold the session in a cycle.
                failure = error.with_traceback(None)
            except Exception as error:
                failure = error

            def answer(error: Exception | None) -> None:
                # Cleared, since its traceback would keep this frame's tensors in a cycle.
                nonlocal failure
                error, failure = error or failure, None
                future.set_exception(error) if error else future.set_result(result)

            session.last_used = time.monotonic()
            if commit := self.durability.end_job(
                session, answer, reveals=needs_variables, describe=describe
            ):
                await commit

        session.queue.submit(job())
        return future

    def read(self, session: Session, look: Callable[[], T]) -> asyncio.Future[T]:
        """The same for work that only looks. It checks first, so it need never be done again."""

        async def work() -> T:
            await self.durability.verify(session)
            await self.wake(session)
            return look()

        return self.in_turn(session, work, needs_variables=False)

    # Creating and ending

    async def open(self, tenant: str, opening: Opening) -> Session:
        name, parent, must_exist, ttl, mode, _ = opening
        check_mode(mode)
        if len(name) > MAX_NAME_LENGTH:
            raise InvalidArgumentError(f"a session's name has at most {MAX_NAME_LENGTH} characters")
        if ttl is not None and not 0 <= ttl < math.inf:
            raise InvalidArgumentError(f"a ttl is a finite, non-negative time, not {ttl}")
        origin, variables = "", {}
        if must_exist:
            self.find(tenant, name)
        elif parent and self.lookup(tenant, name) is None:
            source = self.find(tenant, parent)
            origin = source.name or source.id
            variables = await self.snapshot(source)
        lifetime = SCRATCH_TTL_SECONDS if ttl is None and not name else ttl

        # It keeps the snapshot between tries: a parent in use elsewhere would outrun each new one.
        async def attempt() -> Session:
            # Look again: another client may have created it during the wait.
            if (found := self.lookup(tenant, name)) is not None:
                return await self._reopen(found, parent, ttl)
            id_ = self._new_id(opening)
            session = self.create(
                Description(id_, tenant, name, origin, lifetime, mode or "auto", time.time())
            )
            session.reset(variables, None)
            if name:
                await self.in_turn(session, lambda: self._store_new(session), needs_variables=False)
            return session

        return await despite_conflicts(attempt)

    def _new_id(self, opening: Opening) -> str:
        return secrets.token_hex(12)

    def create(self, description: Description) -> Session:
        """Adds an empty session. That is all that a scratch one needs."""
        if len(self._by_id) >= self._max_sessions:
            raise ResourceExhaustedError(
                f"the server is at its limit of {self._max_sessions} sessions; close or delete one"
            )
        if self.counts[description.tenant] >= self._max_tenant_sessions:
            raise ResourceExhaustedError(
                f"the tenant is at its limit of {self._max_tenant_sessions} sessions; "
                "close or delete one"
            )
        self._add(session := Session(description))
        return session

    def snapshot(self, session: Session) -> asyncio.Future[dict[Name, Value]]:
        """Shares of its variables, after the jobs that it has queued by now."""
        return self.read(session, session.snapshot)

    async def _store_new(self, session: Session) -> None:
        self.durability.begin(session)
        stored: asyncio.Future[Error | None] = _new_future()
        self.durability.end_job(session, stored.set_result, describe=True)
        if error := await stored:
            self._remove(session, "could not be stored")
            if isinstance(error, ConflictError):
                await self.fetch(session.tenant, session.name)
            raise error

    async def _reopen(self, session: Session, parent: str, ttl: float | None) -> Session:
        if parent:
            source = self.lookup(session.tenant, parent)
            if session.parent != (parent if source is None else source.name or source.id):
                origin = f"is a fork of {session.parent!r}" if session.parent else "is no fork"
                raise FailedPreconditionError(
                    f"{session} {origin}, so it cannot get the parent {parent!r}"
                )
        if ttl is not None and ttl != session.ttl:

            async def set_ttl() -> None:
                session.ttl = ttl

            await self.in_turn(session, set_ttl, describe=True)
        self._restart_ttl(session)
        return session

    async def end(self, session: Session, how: str) -> None:
        """Frees a session, and deletes it from the store. Call it from a job in its queue."""
        if session.name:
            try:
                await self.durability.delete(session)
            except ConflictError:  # Another replica has deleted it.
                self._forget(session)
                raise
        self._remove(session, how)

    def leave(self, session: Session, visitor: Visitor) -> None:
        """A client closes a session that stays."""
        visitor.opens = max(visitor.opens - 1, 0)
        if not visitor.opens:
            visitor.handles.clear()
            self._restart_ttl(session)

    def _add(self, session: Session) -> None:
        self._by_id[session.tenant, session.id] = session
        self.counts[session.tenant] += 1
        if session.name:
            self._by_name[session.tenant, session.name] = session
        self._watch(session)

    def _remove(self, session: Session, how: str) -> None:
        self._forget(session)
        session.fate = f"{session} {how}, and its variables were freed"
        for reference in filter(None, (session.id, session.name)):
            self._fates[session.tenant, reference] = session.fate

    def _forget(self, session: Session) -> None:
        session.fate = f"{session} is gone"
        del self._by_id[session.tenant, session.id]
        self.counts[session.tenant] -= 1
        if self._by_name.get((session.tenant, session.name)) is session:
            del self._by_name[session.tenant, session.name]
        if session.expiry is not None:
            session.expiry.cancel()
        self.clients.forget_session(session)
        self.durability.unload(session)
        session.instances = {}

    # Expiry

    def _restart_ttl(self, session: Session) -> None:
        session.last_used = time.monotonic()
        self._watch(session)

    def _watch(self, session: Session) -> None:
        if session.expiry is not None:
            session.expiry.cancel()
        if session.ttl is not None and session.fate is None:
            left = session.last_used + session.ttl - time.monotonic()
            loop = asyncio.get_running_loop()
            session.expiry = loop.call_later(min(max(left, 0.02), 86400), self._check, session)

    def _check(self, session: Session) -> None:
        assert session.ttl is not None
        if self.clients.is_attended(session):
            return  # It is watched again when that client leaves.
        if not session.queue.is_idle or time.monotonic() < session.last_used + session.ttl:
            self._watch(session)
        else:
            session.queue.submit(self._expire(session))

    async def _expire(self, session: Session) -> None:
        try:
            await self.end(session, f"expired after {session.ttl:g} s without its client")
        except Error as error:
            _log.warning("cannot delete the expired session %s: %s", session.id, error)
            session.expiry = asyncio.get_running_loop().call_later(60, self._check, session)


def _new_future() -> asyncio.Future[Any]:
    future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    # Whoever asked may fail before it gets to await this.
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future
