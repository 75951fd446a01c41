"""Real `tensord serve` processes, for tests that stop, kill or restart one."""

import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import tensord as td

TENSORD = (sys.executable, "-m", "tensord_server")
# Only a test that is about to fail waits this long.
PATIENCE_SECONDS = 60


class Server:
    """A server on a data folder. It picks free ports, and has the same ones after a restart.

        with Server(tmp_path, max_memory="1GiB") as server, server.connect() as client:
            server.kill()
            server.start()

    The options are those of `tensord serve`; one that is None is left out.
    """

    def __init__(
        self,
        data: Path | None,
        *,
        command: Sequence[str | Path] = TENSORD,
        env: Mapping[str, str] | None = None,
        **options: object,
    ) -> None:
        self.options = {"data": data, "port": 0, "http_port": 0, **options}
        self._command, self._env = command, env or {}

    def start(self) -> None:
        """Returns once it is serving."""
        self._log = tempfile.NamedTemporaryFile("a", suffix=".log")  # noqa: SIM115
        # A supervised server stops when its input closes, so it cannot outlive the tests.
        self.process = subprocess.Popen(
            [*self._command, "serve", "--supervised", *flags(self.options)],
            env=environment(**self._env),
            cwd=tempfile.gettempdir(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self.address = self.process.stdout.readline().strip()
        if not self.address:
            raise RuntimeError(f"the server exited with {self.wait()}:\n{self.log}")
        self.http_address = re.search(r"http://([^/]+)", self.log)[1]
        self.options["http_port"] = port_of(self.http_address)
        if not self.address.startswith("unix:"):
            self.options["port"] = port_of(self.address)

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit code."""
        self.process.terminate()
        return self.wait()

    def kill(self) -> None:
        """Sends SIGKILL, so that nothing is flushed or finished."""
        self.process.kill()
        self.wait()

    def restart(self) -> None:
        """Kills it, and starts another on the same folder and ports."""
        self.kill()
        self.start()

    def wait(self) -> int:
        code = self.process.wait(PATIENCE_SECONDS)
        self.process.stdin.close()
        self.process.stdout.close()
        return code

    def connect(self, **settings: object) -> td.Client:
        return td.connect(self.address, **settings)

    def probe(self, path: str, method: str = "GET") -> int:
        """The status of an HTTP request."""
        request = urllib.request.Request(f"http://{self.http_address}{path}", method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status

    @property
    def log(self) -> str:
        """What it has logged since it last started."""
        return Path(self._log.name).read_text()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log.close()


def run_tensord(*arguments: object, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs the command to its end, with these added to its environment."""
    return subprocess.run(
        [*TENSORD, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


def refusal(data: Path, **options: object) -> str:
    """The message of a server that must refuse to start."""
    result = run_tensord("serve", *flags(Server(data, **options).options))
    assert result.returncode != 0
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr


def environment(**variables: str) -> dict[str, str]:
    """This process's, less any settings that are meant for the developer's own server."""
    return {k: v for k, v in os.environ.items() if not k.startswith("TENSORD_")} | variables


def flags(options: Mapping[str, object]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if setting is True else f"={setting}")
        for name, setting in options.items()
        if setting is not None
    ]


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
