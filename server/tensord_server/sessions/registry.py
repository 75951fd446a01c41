"""The lives of sessions: creating, finding, forking, closing and expiring."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import cachetools

from tensord.ir.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from tensord_server.engine.engine import MODES
from tensord_server.sessions.session import MAX_NAME_LENGTH, Session, Visitor

T = TypeVar("T")

SCRATCH_TTL_SECONDS = 600.0
# How long the handles and replies of a client without a stream are kept. Clients stop resending
# long before.
ABSENCE_SECONDS = 600.0


@dataclass
class _Client:
    streams: int = 0
    sessions: set[Session] = field(default_factory=set)
    forgetting: asyncio.TimerHandle | None = None


def check_mode(mode: str) -> str:
    if mode and mode not in MODES:
        raise InvalidArgumentError(f"compile is one of {', '.join(MODES)}, not {mode!r:.60}")
    return mode


def in_turn(session: Session, look: Callable[[Session], T]) -> asyncio.Future[T]:
    """Calls `look` after the jobs that the session has queued by now."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    # The command that asked may fail before it gets to await this.
    future.add_done_callback(lambda _: future.cancelled() or future.exception())

    async def job() -> None:
        try:
            session.check_alive()
            future.set_result(look(session))
        except Error as error:
            future.set_exception(error)

    session.queue.submit(job())
    return future


class Registry:
    def __init__(self, max_sessions: int) -> None:
        self._max_sessions = max_sessions
        self._by_id: dict[str, Session] = {}
        self._by_name: dict[tuple[str, str], Session] = {}
        self._clients: dict[str, _Client] = {}
        self._fates: cachetools.LRUCache[tuple[str, str], str] = cachetools.LRUCache(16384)

    def of_tenant(self, tenant: str) -> list[Session]:
        return [session for session in self._by_id.values() if session.tenant == tenant]

    def _lookup(self, tenant: str, reference: str) -> Session | None:
        session = self._by_id.get(reference)
        if session is not None and session.tenant == tenant:
            return session
        return self._by_name.get((tenant, reference))

    def find(self, tenant: str, reference: str) -> Session:
        """The session with this id or name."""
        if (session := self._lookup(tenant, reference)) is not None:
            return session
        if not reference:
            raise InvalidArgumentError("the call names no session; get one from CreateSession")
        unknown = f"there is no session {reference!r:.100}; a restart frees all scratch sessions"
        raise NotFoundError(self._fates.get((tenant, reference), unknown))

    async def open(
        self, tenant: str, name: str, parent: str, must_exist: bool, ttl: float | None, mode: str
    ) -> Session:
        check_mode(mode)
        if len(name) > MAX_NAME_LENGTH:
            raise InvalidArgumentError(f"a session's name has at most {MAX_NAME_LENGTH} characters")
        if ttl is not None and not 0 <= ttl < math.inf:
            raise InvalidArgumentError(f"a ttl is a finite, non-negative time, not {ttl}")
        source = None
        variables = {}
        if must_exist:
            self.find(tenant, name)
        elif parent and self._lookup(tenant, name) is None:
            source = self.find(tenant, parent)
            variables = await in_turn(
                source, lambda s: {n: v.share() for n, v in s.variables.items()}
            )
        # Look again: another client may have created it during the wait.
        if (session := self._lookup(tenant, name)) is not None:
            return self._reopen(session, parent, ttl)
        if len(self._by_id) >= self._max_sessions:
            raise ResourceExhaustedError(
                f"the server is at its limit of {self._max_sessions} sessions; close or delete one"
            )
        if ttl is None and not name:
            ttl = SCRATCH_TTL_SECONDS
        origin = "" if source is None else source.name or source.id
        session = Session(secrets.token_hex(12), tenant, name, origin, ttl, mode or "auto")
        session.write(variables)
        self._by_id[session.id] = session
        if name:
            self._by_name[tenant, name] = session
        self._watch(session)
        return session

    def _reopen(self, session: Session, parent: str, ttl: float | None) -> Session:
        if parent:
            source = self._lookup(session.tenant, parent)
            if session.parent != (parent if source is None else source.name or source.id):
                origin = f"is a fork of {session.parent!r}" if session.parent else "is no fork"
                raise FailedPreconditionError(
                    f"{session} {origin}, so it cannot get the parent {parent!r}"
                )
        if ttl is not None:
            session.ttl = ttl
        session.last_used = time.monotonic()
        self._watch(session)
        return session

    def end(self, session: Session, how: str) -> None:
        """Frees a session. Call it from a job in its queue, or while that is idle."""
        session.fate = f"{session} {how}, and its variables were freed"
        del self._by_id[session.id]
        self._by_name.pop((session.tenant, session.name), None)
        for reference in filter(None, (session.id, session.name)):
            self._fates[session.tenant, reference] = session.fate
        for client in session.visitors:
            self._clients[client].sessions.discard(session)
        if session.expiry is not None:
            session.expiry.cancel()
        session.variables, session.types, session.visitors = {}, {}, {}

    # Clients

    def connected(self, client: str) -> None:
        state = self._clients.setdefault(client, _Client())
        state.streams += 1
        if state.forgetting is not None:
            state.forgetting.cancel()

    def disconnected(self, client: str) -> None:
        state = self._clients[client]
        state.streams -= 1
        if state.streams == 0:
            loop = asyncio.get_running_loop()
            state.forgetting = loop.call_later(ABSENCE_SECONDS, self._forget, client)
            for session in state.sessions:
                session.last_used = time.monotonic()
                self._watch(session)

    def visitor(self, session: Session, client: str) -> Visitor:
        if (visitor := session.visitors.get(client)) is None:
            visitor = session.visitors[client] = Visitor()
            self._clients.setdefault(client, _Client()).sessions.add(session)
        return visitor

    def leave(self, session: Session, visitor: Visitor) -> None:
        """A client closes a named session."""
        visitor.opens = max(visitor.opens - 1, 0)
        if not visitor.opens:
            visitor.handles.clear()
            self._watch(session)

    def _forget(self, client: str) -> None:
        for session in self._clients.pop(client).sessions:
            del session.visitors[client]

    # Expiry

    def _watch(self, session: Session) -> None:
        if session.expiry is not None:
            session.expiry.cancel()
        if session.ttl is not None:
            left = session.last_used + session.ttl - time.monotonic()
            loop = asyncio.get_running_loop()
            session.expiry = loop.call_later(min(max(left, 0.02), 86400), self._expire, session)

    def _expire(self, session: Session) -> None:
        assert session.ttl is not None
        visitors = session.visitors.items()
        if any(self._clients[c].streams and (v.opens or not session.name) for c, v in visitors):
            return  # It is watched again when that client leaves.
        if not session.queue.is_idle or time.monotonic() < session.last_used + session.ttl:
            self._watch(session)
        else:
            self.end(session, f"expired after {session.ttl:g} s without its client")
