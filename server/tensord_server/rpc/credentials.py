"""Who may call: the token file and the TLS files. Both may change while the server runs."""

import ssl
from pathlib import Path

import grpc

from tensord.ir.errors import InvalidArgumentError
from tensord_server.rpc.auth import Tokens, parse_tokens
from tensord_server.rpc.reloading import Watched
from tensord_server.rpc.settings import Settings

Certificates = grpc.ServerCertificateConfiguration


def token_file(path: Path) -> Watched[Tokens]:
    return Watched("tokens", [path], lambda new, old: parse_tokens(path, new[0], old[0]))


def tls_files(settings: Settings) -> Watched[Certificates] | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")

    def load(pems: list[bytes], _: object) -> Certificates:
        _check(cert, key, client_ca)
        return grpc.ssl_server_certificate_configuration([(pems[0], pems[1])], *pems[2:])

    return Watched("certificates", [key, cert, *filter(None, [client_ca])], load)


def server_credentials(files: Watched[Certificates], is_mutual: bool) -> grpc.ServerCredentials:
    in_use = files.value

    def changed() -> Certificates | None:
        """gRPC asks before each handshake."""
        nonlocal in_use
        before, in_use = in_use, files.value
        return None if in_use is before else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, changed, is_mutual)  # type: ignore[arg-type]


def _check(cert: Path, key: Path, client_ca: Path | None) -> None:
    """gRPC would not say what is wrong, nor that it kept the old files."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask the terminal for one.
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        if getattr(error, "reason", None) == "KEY_VALUES_MISMATCH":
            raise InvalidArgumentError("the TLS key does not fit the certificate") from None
        raise InvalidArgumentError(
            f"{cert} and {key} are not a PEM certificate chain and its unencrypted key"
        ) from None
    try:
        if client_ca is not None:
            context.load_verify_locations(client_ca)
    except OSError:
        raise InvalidArgumentError(f"{client_ca} holds no PEM certificate") from None
