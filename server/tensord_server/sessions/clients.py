"""Which clients have a stream open, and which sessions keep something for them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Visitor

# How long the handles and replies of a client without a stream are kept. Clients stop resending
# long before.
ABSENCE_SECONDS = 600.0


@dataclass
class _Client:
    streams: int = 0
    sessions: set[Session] = field(default_factory=set)
    forgetting: asyncio.TimerHandle | None = None


class Clients:
    def __init__(self, on_absent: Callable[[Session], None]) -> None:
        """`on_absent` is called for each session of a client whose last stream has ended."""
        self._on_absent = on_absent
        self._clients: dict[str, _Client] = {}

    def connected(self, client: str) -> None:
        state = self._clients.setdefault(client, _Client())
        state.streams += 1
        if state.forgetting is not None:
            state.forgetting.cancel()

    def disconnected(self, client: str) -> None:
        state = self._clients[client]
        state.streams -= 1
        if state.streams == 0:
            self.heard_of(client)
            for session in state.sessions:
                self._on_absent(session)

    def visitor(self, session: Session, client: str) -> Visitor:
        if (visitor := session.visitors.get(client)) is None:
            if client not in self._clients:  # The store remembers it from before a restart.
                self.heard_of(client)
            visitor = session.visitors[client] = Visitor()
            self._clients[client].sessions.add(session)
        return visitor

    def heard_of(self, client: str) -> None:
        """Starts its absence anew, unless it has a stream open."""
        state = self._clients.setdefault(client, _Client())
        if state.streams == 0:
            if state.forgetting is not None:
                state.forgetting.cancel()
            loop = asyncio.get_running_loop()
            state.forgetting = loop.call_later(ABSENCE_SECONDS, self._forget, client)

    def is_attended(self, session: Session) -> bool:
        return any(
            self._clients[client].streams
            and (visitor.opens or not (session.name or visitor.is_guest))
            for client, visitor in session.visitors.items()
        )

    def forget_session(self, session: Session) -> None:
        for client in session.visitors:
            self._clients[client].sessions.discard(session)
        session.visitors = {}

    def _forget(self, client: str) -> None:
        for session in self._clients.pop(client).sessions:
            del session.visitors[client]
