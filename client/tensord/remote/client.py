"""Connecting to a server."""

import contextlib
import os
import weakref
from typing import Any, Self

from tensord.ir.errors import InvalidArgumentError
from tensord.remote.backend import RemoteBackend
from tensord.remote.channel import StrPath, open_channel
from tensord.remote.connection import RECONNECT_SECONDS, Connection
from tensord.remote.model import Model
from tensord.remote.routing import ReplicaRouter, Router
from tensord.remote.session import Session
from tensord.remote.shortcut import is_nearby
from tensord.remote.stats import CacheEntry, ServerStats, SessionInfo
from tensord.tracing.function import Function
from tensord.tracing.publishing import trace_for_publishing
from tensord.tracing.workspace import OPEN
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import encode_program
from tensord.wire.values import decode_types

DEFAULT_ADDRESS = "localhost:7470"
_CONNECT_SECONDS = 3.0


class Client:
    """A connection to a server, safe to share between threads. Get one from `connect`."""

    def __init__(self, router: Router) -> None:
        self._router, connection = router, router.main
        self.address = connection.address
        self._connection = connection
        self._server = RemoteBackend(connection)
        # Collection can start while the connection's lock is held, so close from its own thread.
        weakref.finalize(self, connection.defer, router.close).atexit = False

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    @property
    def bytes_transferred(self) -> int:
        """How much of large tensors has gone either way. Poll it to show a transfer's progress."""
        return self._router.transferred

    @property
    def has_shortcut(self) -> bool:
        """Whether its stream goes by the server's Unix socket rather than by gRPC."""
        return self._connection.has_shortcut

    def session(
        self,
        name: str | None = None,
        *,
        parent: Session | str | None = None,
        create: bool = True,
        ttl: float | None = None,
        compile: str = "auto",
    ) -> Session:
        """Creates a scratch session, or creates or reopens the session `name`.

        A scratch session is kept while its client lives and for `ttl` seconds after, by default
        600. A named one expires only if given a `ttl`. With `parent`, a new session starts as a
        fork of that one. `compile` is "auto", "strict" (always) or "never".
        """
        if name == "" or parent == "":
            raise InvalidArgumentError("a session's name cannot be empty")
        request = pb.CreateSessionRequest(
            name=name or "",
            parent=parent.id if isinstance(parent, Session) else parent or "",
            must_exist=not create,
            ttl_seconds=ttl,
            compile=compile,
        )
        is_pinned = self._router.is_pinned(request.parent)
        if parent is not None and not is_pinned:
            self._router.catch_up(
                parent.name or parent.id if isinstance(parent, Session) else parent
            )
        if name and is_pinned:
            # Only the parent's replica can make it. From then on, any can load it.
            with self._router.holding(request.parent) as connection:
                made = RemoteBackend(connection).ask(create_session=request).create_session
                RemoteBackend(connection, made.session).ask(close_session=pb.CloseSessionRequest())
            request = pb.CreateSessionRequest(name=name, must_exist=True)
        connection = self._router.hold(name or (request.parent if is_pinned else None))
        try:
            request.route = connection.key
            reply = RemoteBackend(connection).ask(create_session=request)
        except BaseException:
            connection.let_go()
            raise
        created, connection.replica = reply.create_session, reply.replica
        backend = RemoteBackend(connection, created.session, compile)
        if name:
            connection.attended[created.session] += 1
        backend.types = decode_types(created.variables)
        return Session(self, backend, name)

    def sessions(self) -> list[SessionInfo]:
        """All sessions, oldest first.

        With replicas, scratch sessions come only from those that this client is using.
        """
        listed: dict[str, pb.ListSessionsResponse.Session] = {}
        for reply in self._router.ask_each_replica(list_sessions=pb.ListSessionsRequest()):
            for s in reply.list_sessions.sessions:
                if s.counters or s.id not in listed:
                    listed[s.id] = s
        return [
            SessionInfo(
                id=s.id,
                name=s.name or None,
                parent=s.parent or None,
                ttl=s.ttl_seconds if s.HasField("ttl_seconds") else None,
                variables=s.variables,
                variable_bytes=s.variable_bytes,
                counters=dict(s.counters),
            )
            for s in sorted(listed.values(), key=lambda s: s.created)
        ]

    def delete_session(self, name: str) -> None:
        """Deletes a session for good, by its name or id. Its forks live on."""
        with self._router.holding(name) as connection:
            RemoteBackend(connection, name).ask(delete_session=pb.DeleteSessionRequest())

    def models(self) -> list[Model]:
        """The operator's models, those that failed to load included, and published functions."""
        listed = self._server.ask(list_models=pb.ListModelsRequest()).list_models.models
        return [Model(self, message) for message in listed]

    def model(self, name: str) -> Model:
        """A model that is ready. If it is not, the error says why."""
        if not name:
            raise InvalidArgumentError("a model's name cannot be empty")
        listed = self._server.ask(list_models=pb.ListModelsRequest(name=name)).list_models.models
        return Model(self, listed[0])

    def load_model(self, name: str) -> Model:
        """Loads, or loads again, a model that the operator has provided. For administrators."""
        self._server.ask(load_model=pb.LoadModelRequest(name=name))
        return self.model(name)

    def unload_model(self, name: str) -> None:
        """Stops serving a model, or withdraws a published function. Sessions keep their state."""
        self._server.ask(unload_model=pb.UnloadModelRequest(name=name))

    def publish(
        self, name: str, f: Function[Any], *example_args: Any, parent: Session | str | None = None
    ) -> Model:
        """Serves `f` as a model, durably, for arguments of the types of `example_args`.

        The function's session may be left out of those. A caller's session starts with the
        variables of `parent`, which is by default the session among the arguments.
        """
        given = next((x for x in example_args if isinstance(x, Session)), None)
        parent = given if parent is None else parent
        with contextlib.ExitStack() as stack:
            if not isinstance(session := parent, Session):
                session = self.session(session, create=session is None)
                stack.callback(session.close)
            program, inputs, outputs = trace_for_publishing(f, session, example_args)
            request = pb.PublishRequest(
                name=name,
                program=encode_program(program),
                inputs=inputs,
                outputs=outputs,
                parent="" if parent is None else session.id,
            )
            with self._router.holding(session.id) as connection:
                RemoteBackend(connection).ask(publish=request)
        return self.model(name)

    def stats(self) -> ServerStats:
        return ServerStats.of(self._server.ask(get_stats=pb.GetStatsRequest()).get_stats.counters)

    def cache(self) -> list[CacheEntry]:
        """The compile cache, most recently used first."""
        listed = self._server.ask(list_cache=pb.ListCacheRequest()).list_cache.entries
        return [CacheEntry(*(getattr(e, f) for f in CacheEntry.__match_args__)) for e in listed]

    def close(self) -> None:
        """Waits for submitted calls, then disconnects."""
        OPEN.difference_update([w for w in list(OPEN) if w.session.client is self])
        try:
            for connection in self._router.connections():
                connection.drain()
        finally:
            self._router.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    ca_file: StrPath | None = None,
    cert_file: StrPath | None = None,
    key_file: StrPath | None = None,
    timeout: float = 300.0,
    shortcut: bool = True,
) -> Client:
    """Connects to `host:port` or `unix:path`. `timeout` is in seconds, for each call.

    The address and token default to `TENSORD_ADDRESS` and `TENSORD_TOKEN`. Any of the three PEM
    files turns on TLS. Without TLS, and unless `shortcut` is false, a server on the same machine is
    then reached by a Unix socket of its own, which is quicker than gRPC.
    """
    address = address or os.environ.get("TENSORD_ADDRESS") or DEFAULT_ADDRESS
    token = (token or os.environ.get("TENSORD_TOKEN", "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("a token must be printable ASCII")
    if not timeout > 0:
        raise InvalidArgumentError(f"the timeout must be positive, not {timeout}")
    channel = open_channel(address, ca_file, cert_file, key_file)
    shortcut = shortcut and not (ca_file or cert_file) and is_nearby(address)
    connection = Connection(address, channel, token, timeout, shortcut=shortcut)
    try:
        # A wrong address should fail sooner than a server that was there and may come back.
        connection.patience = _CONNECT_SECONDS
        connection.replica = RemoteBackend(connection).ask().replica
        connection.patience = RECONNECT_SECONDS
    except BaseException:
        connection.close()
        raise
    return Client((ReplicaRouter if connection.replica else Router)(connection))
