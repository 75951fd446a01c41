"""Picks the connection for a session: the client's only one, or with replicas, that of its key.

A proxy routes whole streams, so each routing key needs its own. They share one channel, and the
threads that a connection otherwise has to itself.
"""

import contextlib
import queue
import random
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

from tensord.ir.errors import FailedPreconditionError
from tensord.remote.backend import RemoteBackend
from tensord.remote.connection import Connection
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import routes

# Beyond this many, scratch sessions share keys.
_MAX_SCRATCH_KEYS = 512
_PING_SECONDS = 2.0
_PINGS_A_SECOND = 200
_IDLE_READER_SECONDS = 5.0


class Router:
    """For a server that is alone."""

    def __init__(self, main: Connection) -> None:
        # It carries the commands that concern no session.
        self.main = main

    def hold(self, reference: str | None) -> Connection:
        """For this name or id, or with None, for a new scratch session. `let_go` of it after."""
        return self.main

    @contextlib.contextmanager
    def holding(self, reference: str | None) -> Iterator[Connection]:
        connection = self.hold(reference)
        try:
            yield connection
        finally:
            connection.let_go()

    def is_pinned(self, reference: str) -> bool:
        """Whether the session can be reached only through its own connection."""
        return False

    def catch_up(self, reference: str) -> None:
        """Sees to it that any command sent from now on comes after this session's so far."""

    def connections(self) -> list[Connection]:
        return [self.main]

    def ask_each_replica(self, **action: Any) -> list[pb.Reply]:
        """Each of those that this client is using."""
        return [RemoteBackend(self.main).ask(**action)]

    @property
    def transferred(self) -> int:
        return self.main.transferred

    def close(self) -> None:
        for connection in self.connections():
            connection.close()


class ReplicaRouter(Router):
    def __init__(self, main: Connection) -> None:
        super().__init__(main)
        self.readers = _Readers()
        # Guards these and each route's `holders`.
        self.lock = threading.Lock()
        self._routes: dict[str, _Route] = {}
        self._scratch_keys: list[str] = []
        self._is_closed = False
        self._transferred_by_closed = 0
        threading.Thread(target=self._keep, name="tensord_routes", daemon=True).start()

    def hold(self, reference: str | None) -> Connection:
        self.main.check_open()
        with self.lock:
            if self._is_closed:
                raise FailedPreconditionError("the client is closed")
            key = self._scratch_key() if reference is None else routes.key_of(reference)
            if (route := self._routes.get(key)) is None:
                route = self._routes[key] = _Route(self, key)
            route.holders += 1
        return route

    def _scratch_key(self) -> str:
        if len(self._scratch_keys) >= _MAX_SCRATCH_KEYS:
            return random.choice(self._scratch_keys)
        self._scratch_keys.append(f"s{secrets.token_hex(6)}")
        return self._scratch_keys[-1]

    def is_pinned(self, reference: str) -> bool:
        return not routes.is_for_names(routes.key_of(reference))

    def catch_up(self, reference: str) -> None:
        if (route := self._routes.get(routes.key_of(reference))) is not None:
            route.drain()

    def connections(self) -> list[Connection]:
        """The main one is last, since it closes the channel."""
        with self.lock:
            return [*self._routes.values(), self.main]

    def ask_each_replica(self, **action: Any) -> list[pb.Reply]:
        replies = super().ask_each_replica(**action)
        with contextlib.ExitStack() as held:
            with self.lock:
                others = {r.replica: r for r in self._routes.values() if r.replica and r.holders}
                others.pop(replies[0].replica, None)
                for route in others.values():
                    route.holders += 1
                    held.callback(route.let_go)
            return replies + [RemoteBackend(route).ask(**action) for route in others.values()]

    @property
    def transferred(self) -> int:
        with self.lock:
            moved = sum(route.transferred for route in self._routes.values())
            return moved + self.main.transferred + self._transferred_by_closed

    def _keep(self) -> None:
        while not self._is_closed:
            time.sleep(self.main.tick_seconds)
            with self.lock:
                unused = [r for r in self._routes.values() if not r.holders and r.is_idle]
                for route in unused:
                    self._transferred_by_closed += self._routes.pop(route.key).transferred
                if unused:
                    self._scratch_keys = [k for k in self._scratch_keys if k in self._routes]
                used = list(self._routes.values())
            for route in unused:
                route.close()
            for route in used:
                route.look_after(max(_PING_SECONDS, len(used) / _PINGS_A_SECOND))

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
        super().close()
        self.readers.close()


class _Route(Connection):
    def __init__(self, router: ReplicaRouter, key: str) -> None:
        self._router, self.key, self.holders = router, key, 0
        self._pumping = threading.Lock()
        main = router.main
        super().__init__(main.address, main._channel, main.identity[1], main.timeout)
        self._metadata.append((routes.HEADER, key))
        self.defer = main.defer

    def _start_threads(self) -> None:
        pass

    def _call_pump(self) -> None:
        self._router.readers.wakes.put(self)

    def pump(self) -> None:
        with self._pumping:
            self._read_while_needed()

    def _ping(self, session: str = "") -> None:
        super()._ping(session)
        # In a burst, each ping would need a thread of its own to read its reply.
        time.sleep(0.5 / _PINGS_A_SECOND)

    def let_go(self) -> None:
        with self._router.lock:
            self.holders -= 1


class _Readers:
    """As many threads as there are routes that need one, and one to spare."""

    def __init__(self) -> None:
        # None ends them all.
        self.wakes: queue.SimpleQueue[_Route | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._add()

    def _add(self) -> None:
        with contextlib.suppress(RuntimeError):  # Python is exiting. Those we have must do.
            threading.Thread(target=self._work, name="tensord_pump", daemon=True).start()
            self._idle += 1

    def _work(self) -> None:
        while True:
            try:
                route = self.wakes.get(timeout=_IDLE_READER_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._idle > 1:
                        self._idle -= 1
                        return None
                continue
            if route is None:
                return self.close()
            with self._lock:
                self._idle -= 1
                if not self._idle:
                    self._add()
            route.pump()
            with self._lock:
                self._idle += 1

    def close(self) -> None:
        self.wakes.put(None)
