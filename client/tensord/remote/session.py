"""Sessions."""

import asyncio
import contextlib
import dataclasses
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

from tensord.array.expr import CURRENT, Device
from tensord.ir.errors import FailedPreconditionError, NotFoundError
from tensord.remote.backend import RemoteBackend
from tensord.remote.stats import SessionStats
from tensord.tracing.variables import Variables
from tensord.tracing.workspace import OPEN, Workspace
from tensord.v1 import runtime_pb2 as pb

if TYPE_CHECKING:
    from tensord.remote.client import Client

# The devices that were current before each `with session:` of this thread or task.
_OUTER: ContextVar[tuple[Device, ...]] = ContextVar("tensord.outer", default=())


class Session(Variables):
    """Variables on a server, as a mutable mapping. Its transactions are serial.

    `with session:` makes it the current one, and closes it at the end.
    """

    def __init__(self, client: "Client", backend: RemoteBackend, name: str | None) -> None:
        self.client, self.id, self.name = client, backend.session, name
        self._backend = backend
        self._scope = self._workspace = Workspace(self, backend)

    def __repr__(self) -> str:
        return f"session {self.id if self.name is None else repr(self.name)}"

    def stats(self) -> SessionStats:
        """Its counters. Asking doesn't count."""
        counters = self._backend.ask(
            get_stats=pb.GetStatsRequest(), counts=False
        ).get_stats.counters
        return SessionStats.of({**counters, **dataclasses.asdict(self._backend.traffic)})

    def close(self) -> None:
        """Waits for submitted calls, then frees a scratch session. A named one stays."""
        if self._backend.is_closed:
            return
        OPEN.discard(self._workspace)
        try:
            # If the session or the client is gone already, there is nothing left to free.
            with contextlib.suppress(NotFoundError, FailedPreconditionError):
                self._backend.ask(close_session=pb.CloseSessionRequest())
        finally:
            self._backend.is_closed = True

    def __enter__(self) -> Self:
        _OUTER.set((*_OUTER.get(), CURRENT.get()))
        CURRENT.set(self._device)
        return self

    def __exit__(self, *_: object) -> None:
        if self._leave():
            self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        if self._leave():
            await asyncio.to_thread(self.close)

    def _leave(self) -> bool:
        """Restores the current session, and says whether this one's outermost block has ended."""
        *rest, outer = outers = _OUTER.get()
        _OUTER.set(tuple(rest))
        CURRENT.set(outer)
        return self._scope is self._workspace and self._workspace not in outers
