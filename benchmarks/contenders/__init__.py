"""The systems under test, one module each, imported inside that contender's worker.

`serve()` is a context manager that starts the server and yields a handle to it. The other public
context managers take that handle, set a case up, and yield the `Call` to time. A peer also has
its pinned packages in `requirements/`, which a module named `<peer>_<anything>` uses too.
"""

import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# One whole step as a user sees it: from a NumPy input to a NumPy output.
Call = Callable[[], Any]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """A server process that ends with the block."""
    with subprocess.Popen(command, env=env) as process:
        try:
            yield process
        finally:
            process.terminate()
