"""`tensord health`. It is the container's health check, so it loads neither NumPy nor JAX."""

import os
import sys
from typing import Annotated, Any

import typer

from tensord_server.cli.options import CaFile, CertFile, KeyFile


def health(
    address: Annotated[
        str | None,
        typer.Argument(envvar="TENSORD_ADDRESS", show_default="from TENSORD_HOST and TENSORD_PORT"),
    ] = None,
    timeout: Annotated[float, typer.Option(help="In seconds.")] = 3.0,
    ca_file: CaFile = None,
    cert_file: CertFile = None,
    key_file: KeyFile = None,
) -> None:
    """Exit with 0 if the server is serving."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    if (cert_file is None) != (key_file is None):
        sys.exit("tensord: --cert-file and --key-file go together")
    # A container may be given a proxy, which has no way back to the container's own server.
    options = [] if address else [("grpc.enable_http_proxy", 0)]
    address = address or _own_address()
    pems = [path.read_bytes() if path else None for path in (ca_file, key_file, cert_file)]
    if ca_file or cert_file:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options)
    else:
        channel = grpc.insecure_channel(address, options)
    try:
        with channel:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            status = stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout).status
    except grpc.RpcError as error:
        sys.exit(f"tensord: cannot reach {address}: {error.details()}")
    print(health_pb2.HealthCheckResponse.ServingStatus.Name(status))
    sys.exit(status != health_pb2.HealthCheckResponse.SERVING)


def _own_address() -> str:
    """Where a server that was started in this environment listens."""
    host = os.environ.get("TENSORD_HOST", "").strip("[]")
    if host.startswith("unix:"):
        return host
    if host in ("", "0.0.0.0", "::"):
        host = "localhost"
    port = os.environ.get("TENSORD_PORT") or 7470
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
