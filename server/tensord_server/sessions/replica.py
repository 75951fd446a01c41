"""The registry of a server that shares its store.

It knows only the durable sessions that it was asked for, and what it knows of them may be out of
date. That is safe, since no answer leaves before the store has confirmed the version behind it.
"""

import asyncio
import secrets
import time
from typing import TYPE_CHECKING, cast

from tensord.ir.errors import DataLossError, Error, InvalidArgumentError, UnavailableError
from tensord.wire import routes
from tensord_server.sessions.clients import ABSENCE_SECONDS
from tensord_server.sessions.durability import Durability
from tensord_server.sessions.registry import Listed, Opening, Registry
from tensord_server.sessions.session import Session
from tensord_server.store.changes import ConflictError, Description

if TYPE_CHECKING:  # It needs an extra.
    from tensord_server.store.shared import SharedStore

_TICK_SECONDS = 1.0
# A session outlives its ttl by this much, in which its client can find another replica.
_GRACE_SECONDS = 10.0
# A pause this long may have made the proxy give up on the replica.
_PAUSE_SECONDS = 3.0
_TICKS_AN_EXPIRY, _TICKS_A_PURGE = 3, 60


class ReplicaRegistry(Registry):
    _LOST_SCRATCH = "was a scratch session on a replica that has stopped, or on another replica"

    def __init__(
        self, max_sessions: int, max_tenant_sessions: int | None, durability: Durability
    ) -> None:
        self._store = cast("SharedStore", durability.store)
        # Durable sessions with a ttl, and when this replica last told the store of their use.
        self._renewed: dict[Session, float] = {}
        super().__init__(max_sessions, max_tenant_sessions, durability)
        self.replica = secrets.token_hex(8)
        self._seen_at = time.monotonic()
        # When its last pause ended, and how long that was.
        self._pause = 0.0, 0.0
        self._beat()
        self._ticking = asyncio.create_task(self._tick())

    def _stored_at_start(self) -> list[Description]:
        return []

    def is_missing(self, tenant: str, reference: str) -> bool:
        return bool(reference) and self.lookup(tenant, reference) is None

    async def fetch(self, tenant: str, reference: str) -> None:
        if self.is_missing(tenant, reference):
            if self._recent_pause():
                # A name may mean a newer session by now. Let abandoned calls be cancelled first.
                await asyncio.sleep(_TICK_SECONDS)
            found = await self._store.read(self._store.reader.session, tenant, reference)
            if found is None:
                return
            if (known := self._by_id.get((tenant, found.id))) is None:
                self._add(Session(found))
            else:
                self._by_name[tenant, found.name] = known

    async def listing(self, tenant: str) -> list[Listed]:
        stored = await self._store.read(self._store.reader.listing, tenant)
        listed = [Listed(*row, self._by_id.get((tenant, row[0].id))) for row in stored]
        listed += [Listed.of(session) for session in self.of_tenant(tenant) if not session.name]
        return sorted(listed, key=lambda entry: entry.description.created)

    async def wake(self, session: Session) -> None:
        if session.name and session.fate is not None:
            raise ConflictError  # Its name may stand for another session by now.
        if session.is_resident:
            return await super().wake(session)
        if self._recent_pause() > ABSENCE_SECONDS / 2:
            # The commands that it wakes with may have applied elsewhere, and been forgotten.
            raise UnavailableError("the replica has only just woken from a long pause")
        await self.durability.settle(session)
        await self._store.wait_for_turn(session.id)
        damage = None
        try:
            await super().wake(session)
        except DataLossError as error:
            damage = error
        try:
            found = await self._store.read(self._store.reader.session, session.tenant, session.id)
        except Error:
            self.durability.unload(session)
            raise
        if found is None:
            self._forget(session)
            await self.fetch(session.tenant, session.name)
            raise ConflictError
        if damage is not None:
            raise damage
        session.ttl = found.ttl
        return self._watch(session)

    def _recent_pause(self) -> float:
        """For how long the process stood still, if it has only just woken. Else 0."""
        now = time.monotonic()
        if now - self._seen_at > _PAUSE_SECONDS:
            self._pause = now, now - self._seen_at
        self._seen_at = now
        ended, seconds = self._pause
        return seconds if now < ended + _PAUSE_SECONDS else 0.0

    def _beat(self) -> None:
        self._recent_pause()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._beat)

    # Creating

    async def open(self, tenant: str, opening: Opening) -> Session:
        if opening.route and not routes.KEY.fullmatch(opening.route):
            raise InvalidArgumentError(
                f"a route is 1 to 64 ASCII letters, digits and _-, not {opening.route!r:.80}"
            )
        await self.fetch(tenant, opening.name)
        await self.fetch(tenant, opening.parent)
        if (session := self.lookup(tenant, opening.name)) is not None:
            await self.read(session, lambda: None)
        return await super().open(tenant, opening)

    def _new_id(self, opening: Opening) -> str:
        key = routes.key_of(opening.name) if opening.name else opening.route
        return f"{key}.{super()._new_id(opening)}".lstrip(".")

    # Expiry. Each replica tells the store what is in use, and any of them deletes what is not.

    def _watch(self, session: Session) -> None:
        if not session.name:
            super()._watch(session)
        elif session.ttl is not None and session.fate is None:
            self._renewed.setdefault(session, 0.0)

    def _forget(self, session: Session) -> None:
        super()._forget(session)
        self._renewed.pop(session, None)

    async def _tick(self) -> None:
        ticks = 0
        last = failed_at = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            ticks, now = ticks + 1, time.monotonic()
            if now > last + _GRACE_SECONDS / 2:
                failed_at = now
            last = now
            try:
                await self._renew(now)
                # After an outage, the other replicas too must first get to renew theirs.
                if not ticks % _TICKS_AN_EXPIRY and now > failed_at + _GRACE_SECONDS:
                    await self._expire_stored()
            except Error:
                failed_at = time.monotonic()
            if not ticks % _TICKS_A_PURGE:
                self._purge(now)

    async def _renew(self, now: float) -> None:
        due = [
            session
            for session, renewed in self._renewed.items()
            if session.last_used > renewed
            or (now > renewed + (session.ttl or 0) / 4 and self.clients.is_attended(session))
        ]
        await self._store.renew([session.id for session in due])
        self._renewed |= {session: now for session in due if session.fate is None}

    async def _expire_stored(self) -> None:
        while expired := await self._store.expire(_GRACE_SECONDS):
            for key in expired:
                if (session := self._by_id.get(key)) is not None:
                    session.queue.submit(self._drop_expired(session))

    async def _drop_expired(self, session: Session) -> None:
        await self.durability.settle(session)
        if session.fate is None:
            self._remove(session, f"expired after {session.ttl or 0:g} s without its client")

    def _purge(self, now: float) -> None:
        """Lets go of durable sessions that have moved on, or that nobody uses."""
        for session in list(self._by_id.values()):
            is_unused = not session.visitors and now > session.last_used + ABSENCE_SECONDS
            if session.name and is_unused and session.queue.is_idle:
                self._forget(session)
