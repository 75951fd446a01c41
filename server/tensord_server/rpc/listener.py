"""Claims the ports and the data folder. It loads no JAX, so that a mistake is told at once."""

import asyncio
import fcntl
import ipaddress
import socket
from pathlib import Path
from typing import IO

import grpc

from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError
from tensord.wire.framing import MAX_MESSAGE_BYTES
from tensord_server.rpc import credentials
from tensord_server.rpc.auth import Tokens
from tensord_server.rpc.gate import Gate
from tensord_server.rpc.probes import Probes
from tensord_server.rpc.settings import Settings

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Else a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # In seconds. By default gRPC cancels a new call that has waited 30, whatever its deadline.
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # Finds clients that vanished without closing their socket, so that their sessions can expire.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)


class Listener:
    """`/healthz` answers from now on. gRPC does once `server` has its services and starts."""

    def __init__(self, settings: Settings) -> None:
        is_guarded = settings.token_file or settings.tls_client_ca or settings.no_auth
        if not is_guarded and not _is_local(settings.host):
            raise InvalidArgumentError(
                f"other machines could reach {settings.host}; give --token-file, or --no-auth to "
                "let anyone read and write every session"
            )
        tokens = credentials.token_file(settings.token_file) if settings.token_file else None
        tls = credentials.tls_files(settings)
        self.gate = Gate(tokens.value if tokens else Tokens(None))
        self.server = grpc.aio.server(options=_OPTIONS)
        is_mutual = settings.tls_client_ca is not None
        secured = credentials.server_credentials(tls, is_mutual) if tls else None
        self.address = _listen(self.server, settings, secured)
        self.probes, self.http_address = _listen_for_http(settings)
        self._lock = _lock(settings.data)

        self.watched = [files for files in (tokens, tls) if files]
        self._watching = [asyncio.create_task(tokens.watch(self.gate.use))] if tokens else []
        self._watching += [asyncio.create_task(tls.watch())] if tls else []

    def close(self) -> None:
        for task in self._watching:
            task.cancel()
        self._lock.close()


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


def _listen(server: grpc.aio.Server, settings: Settings, tls: grpc.ServerCredentials | None) -> str:
    address = _join(settings.host, settings.port)
    if address.startswith("unix:"):  # gRPC would replace the socket of a live server.
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address.removeprefix("unix:")) == 0:
                raise FailedPreconditionError(f"cannot listen on {address}: it is in use")
    try:
        if tls is None:
            return _join(settings.host, server.add_insecure_port(address))
        return _join(settings.host, server.add_secure_port(address, tls))
    except RuntimeError:
        causes = "it is in use, or is no address of this machine"
        if tls is not None:
            causes += ", or gRPC cannot use this kind of TLS key"
        raise FailedPreconditionError(f"cannot listen on {address}: {causes}") from None


def _listen_for_http(settings: Settings) -> tuple[Probes, str]:
    host = "127.0.0.1" if settings.host.startswith("unix:") else settings.host.strip("[]")
    try:
        probes = Probes(host, settings.http_port)
    except OSError as error:
        raise FailedPreconditionError(
            f"cannot listen on {_join(host, settings.http_port)}: {error.strerror}; "
            "choose another --http-port"
        ) from None
    return probes, _join(host, probes.port)
