"""The gRPC channel and its settings."""

import os
from pathlib import Path
from typing import TypeAlias

import grpc

from tensord.ir.errors import InvalidArgumentError

StrPath: TypeAlias = str | os.PathLike[str]

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # The connection resends for itself, and gRPC's own retries would buffer every message.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Else two clients in one process share a socket, and each waits behind the other's uploads.
    ("grpc.use_local_subchannel_pool", 1),
)


def open_channel(
    address: str, ca_file: StrPath | None, cert_file: StrPath | None, key_file: StrPath | None
) -> grpc.Channel:
    if (cert_file is None) != (key_file is None):
        raise InvalidArgumentError("cert_file and key_file go together")
    if ca_file is None and cert_file is None:
        return grpc.insecure_channel(address, _OPTIONS)
    pems = [
        None if path is None else Path(path).read_bytes() for path in (ca_file, key_file, cert_file)
    ]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), _OPTIONS)
