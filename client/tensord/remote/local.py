"""A private server, for scripts and tests."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensord.ir.errors import UnavailableError
from tensord.remote.client import Client, connect

_STOP_SECONDS = 10


@contextlib.contextmanager
def local(
    *, token: str | None = None, timeout: float = 300.0, **serve_options: Any
) -> Iterator[Client]:
    """Starts a server on a free port with a temporary data folder, and yields its client.

    The options are those of `tensord serve`, such as `max_memory="1GiB"`, except for `token` and
    `timeout`, which are the client's. It needs the `server` extra.
    """
    with tempfile.TemporaryDirectory(prefix="tensord-") as folder:
        options = {"port": 0, "http_port": 0, "data": Path(folder, "data"), **serve_options}
        command = [
            sys.executable,
            "-m",
            "tensord_server",
            "serve",
            "--supervised",
            *_flags(options),
        ]
        # Settings meant for another server must not reach this one.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("TENSORD_")}
        log = Path(folder, "log")
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                # Ctrl-C is for the caller to handle, and it may want its server while it does.
                start_new_session=True,
            ) as server,
        ):
            assert server.stdout is not None
            try:
                if not (address := server.stdout.readline().strip()):
                    raise UnavailableError(f"the server did not start: {log.read_text().strip()}")
                with connect(address, token=token, timeout=timeout) as client:
                    yield client
            finally:
                server.terminate()
                try:
                    server.wait(_STOP_SECONDS)
                except subprocess.TimeoutExpired:
                    server.kill()


def _flags(options: dict[str, Any]) -> Iterator[str]:
    for name, setting in options.items():
        flag = "--" + name.replace("_", "-")
        if setting is True:
            yield flag
        elif isinstance(setting, dict):
            yield from (f"{flag}={key}={item}" for key, item in setting.items())
        elif isinstance(setting, list | tuple):
            yield from (f"{flag}={item}" for item in setting)
        elif setting is not None and setting is not False:
            yield f"{flag}={setting}"
