"""Puts the parts together, listens, and shuts down cleanly."""

import contextlib
import fcntl
import ipaddress
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError
from tensord.wire.framing import MAX_MESSAGE_BYTES
from tensord_server.engine.budget import Budget
from tensord_server.engine.cache import CompileCache
from tensord_server.engine.demand import Backlog
from tensord_server.engine.disk import DiskCache
from tensord_server.engine.engine import Engine
from tensord_server.rpc.auth import Tokens
from tensord_server.rpc.gate import Gate
from tensord_server.rpc.inference.reflection import pool_with
from tensord_server.rpc.inference.service import PUBLIC_NAME, Inference
from tensord_server.rpc.probes import Probes
from tensord_server.rpc.runtime import Runtime
from tensord_server.rpc.unary import SERVICE
from tensord_server.serving.library import Library
from tensord_server.sessions.durability import Durability
from tensord_server.sessions.registry import Registry
from tensord_server.store.store import Store

_DRAIN_SECONDS = 25
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Else a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # Finds clients that vanished without closing their socket, so that their sessions can expire.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    http_port: int
    data: Path
    store: str | None
    device: str
    models: Path | None
    # By name, a path or an hf:// reference.
    model: dict[str, str]
    max_memory: int
    max_tenant_memory: int | None
    max_sessions: int
    max_tenant_sessions: int | None
    max_queued: int
    max_step_work: float
    max_compile_seconds: float
    cache_entries: int
    cpus: int
    token_file: Path | None
    no_auth: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None


class Addresses(NamedTuple):
    grpc: str
    http: str


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Addresses]:
    """Serves for the length of the block, then lets the steps under way finish."""
    is_guarded = settings.token_file or settings.tls_client_ca or settings.no_auth
    if not is_guarded and not _is_local(settings.host):
        raise InvalidArgumentError(
            f"other machines could reach {settings.host}; give --token-file, or --no-auth to let "
            "anyone read and write every session"
        )
    gate = Gate(Tokens(settings.token_file))
    server = grpc.aio.server(options=_OPTIONS)
    address = _listen(server, settings)
    http_host = "127.0.0.1" if settings.host.startswith("unix:") else settings.host.strip("[]")
    try:
        probes = Probes(http_host, settings.http_port)
    except OSError as error:
        raise FailedPreconditionError(
            f"cannot listen on {_join(http_host, settings.http_port)}: {error.strerror}; "
            "choose another --http-port"
        ) from None

    lock = _lock(settings.data)
    store = Store(settings.data / "store.db")
    disk = DiskCache(settings.data / "compiled")
    cache = CompileCache(
        settings.cache_entries, settings.max_compile_seconds, disk, threads=max(settings.cpus, 2)
    )
    budget = Budget(settings.max_memory, settings.max_tenant_memory)
    # More threads than cores, so that a few long steps don't make all short ones wait.
    engine = Engine(
        budget, Backlog(settings.max_queued), cache, settings.cpus + 4, settings.max_step_work
    )
    registry = Registry(
        settings.max_sessions, settings.max_tenant_sessions, Durability(store, engine)
    )
    library = Library(registry, engine, settings.models, settings.model, settings.cpus)
    await library.load_all()
    runtime = Runtime(registry, engine, library, gate)
    runtime.add_to(server)
    inference = Inference(registry, library, engine, gate)
    inference.add_to(server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
    names = [SERVICE.full_name, PUBLIC_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    files = SERVICE.file, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR
    pool = pool_with(*(file.serialized_pb for file in files))
    reflection.enable_server_reflection(names, server, pool)

    await server.start()
    probes.is_ready = True
    try:
        yield Addresses(address, _join(http_host, probes.port))
    finally:
        probes.is_ready = False
        await checks.enter_graceful_shutdown()
        gate.drain()
        await server.stop(_DRAIN_SECONDS)
        engine.close()
        await store.close()
        lock.close()


def _lock(folder: Path) -> IO[bytes]:
    """Claims the data folder. The system lets go when the process ends, however it ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = (folder / "lock").open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FailedPreconditionError(
            f"the data folder {folder} is in use by another server; choose another --data"
        ) from None
    return file


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost" or host.startswith("unix:")


def _join(host: str, port: int) -> str:
    if host.startswith("unix:"):
        return host
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(server: grpc.aio.Server, settings: Settings) -> str:
    address = _join(settings.host, settings.port)
    if address.startswith("unix:"):  # gRPC would replace the socket of a live server.
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address.removeprefix("unix:")) == 0:
                raise FailedPreconditionError(f"cannot listen on {address}: it is in use")
    credentials = _credentials(settings)
    try:
        if credentials is None:
            return _join(settings.host, server.add_insecure_port(address))
        return _join(settings.host, server.add_secure_port(address, credentials))
    except RuntimeError:
        causes = "it is in use, or is no address of this machine"
        if credentials is not None:
            causes += ", or the TLS key does not fit the certificate"
        raise FailedPreconditionError(f"cannot listen on {address}: {causes}") from None


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=client_ca is not None,
    )
