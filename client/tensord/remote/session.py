"""Sessions."""

import asyncio
import dataclasses
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

from tensord.array.expr import CURRENT, Device
from tensord.ir.errors import InvalidArgumentError
from tensord.remote.backend import RemoteBackend
from tensord.remote.channel import StrPath
from tensord.remote.checkpoints import loading, saving
from tensord.remote.stats import SessionStats
from tensord.tracing.variables import Variables
from tensord.tracing.workspace import OPEN, Workspace
from tensord.v1 import runtime_pb2 as pb

if TYPE_CHECKING:
    from tensord.remote.client import Client

# The devices that were current before each `with session:` of this thread or task.
_OUTER: ContextVar[tuple[Device, ...]] = ContextVar("tensord.outer", default=())
# If a client dies while it saves, its snapshot holds memory on the server for this long.
_SNAPSHOT_TTL_SECONDS = 60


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

    def save(self, path: StrPath) -> None:
        """Writes one consistent snapshot of all variables to a safetensors file on this machine.

        It includes the calls submitted before it. If it fails, an older file is left whole.
        """
        self._check_not_tracing("save")
        with self.snapshot() as snapshot:
            saving.write(path, snapshot)

    def load(self, path: StrPath) -> None:
        """Assigns all that a safetensors file holds, in one transaction. Other variables stay.

        For a sharded checkpoint, give its `.index.json` or its folder.
        """
        self._check_not_tracing("load")
        self.update(loading.read(path))

    def snapshot(self) -> "Session":
        """A scratch fork to read in many steps while others write to this session. Close it."""
        self._backend.ask()  # Fails if this session is closed.
        return self.client.session(parent=self, ttl=_SNAPSHOT_TTL_SECONDS, compile="never")

    def _check_not_tracing(self, action: str) -> None:
        if CURRENT.get().is_tracing or self._scope.is_tracing:
            raise InvalidArgumentError(
                f"cannot {action} inside a td.function, since the server runs it; do so outside"
            )

    def close(self) -> None:
        """Waits for submitted calls, then frees a scratch session. A named one stays."""
        if not self._backend.is_closed:
            OPEN.discard(self._workspace)
            self._backend.close()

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
