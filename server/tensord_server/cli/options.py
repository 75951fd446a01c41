"""What the commands that call a server have in common."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensord_server.terminal import printable

if TYPE_CHECKING:
    import tensord


def _pem(name: str, help: str) -> Any:
    return typer.Option(envvar=f"TENSORD_{name}", help=help, exists=True, dir_okay=False)


Address = Annotated[str, typer.Option(envvar="TENSORD_ADDRESS", help="host:port or unix:PATH.")]
CaFile = Annotated[Path | None, _pem("CA_FILE", "Use TLS, and trust this authority.")]
CertFile = Annotated[Path | None, _pem("CERT_FILE", "A client certificate.")]
KeyFile = Annotated[Path | None, _pem("KEY_FILE", "Its private key.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON rather than a table.")]

DEFAULT_ADDRESS = "localhost:7470"


@contextlib.contextmanager
def connected(address: str, timeout: float = 3600) -> "Iterator[tensord.Client]":
    """A client whose errors end the command with their message.

    The token and TLS files come from the environment, which keeps them out of `ps`.
    """
    import os

    import tensord

    files: dict[str, Any] = {
        k: os.environ.get(f"TENSORD_{k.upper()}") for k in ("ca_file", "cert_file", "key_file")
    }
    try:
        with tensord.connect(address, timeout=timeout, **files) as client:
            yield client
    except BrokenPipeError:
        raise  # As after `| head`. Typer ends the command quietly.
    except (tensord.Error, OSError, UnicodeError) as error:
        sys.exit(f"tensord: {printable(str(error))}")
