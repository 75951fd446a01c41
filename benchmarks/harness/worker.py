"""The outside of a worker: one contender's client and server, in processes of their own."""

import json
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.harness import network
from benchmarks.harness.environments import peer_of, python_for

ROOT = Path(__file__).parents[2]
REPLY_SECONDS = 300
EXIT_SECONDS = 20

# These hold OpenBLAS to one kernel for the sake of repeatable bits, which slows NumPy's users only.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class WorkerError(Exception):
    """A contender could not start, crashed, hung or gave a wrong answer."""


class PeerCrashError(WorkerError):
    """It was a peer that crashed or hung."""


class Worker:
    def __init__(self, contender: str) -> None:
        if peer_of(contender) and not network.can_be_private():
            raise WorkerError(
                f"{contender} runs only in a private network, and `unshare --map-root-user --net` "
                "fails here; allow user namespaces, or pass --peers none"
            )
        prefix = network.PRIVATE if network.can_be_private() else ()
        command = [*prefix, python_for(contender), "-m", "benchmarks.harness.agent", contender]
        variables = {name: value for name, value in os.environ.items() if name not in UNSET}
        inherited = [] if peer_of(contender) else [os.environ.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), *inherited]))
        if not contender.endswith("_gpu"):
            variables["CUDA_VISIBLE_DEVICES"] = ""  # Or only some contenders would use it.
        self._contender = contender
        self._paused: list[psutil.Process] = []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = psutil.Popen(
            command,
            cwd=ROOT,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()
        family = self._family()
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            psutil.wait_procs([self._process], EXIT_SECONDS)
        finally:
            # The group has the orphans of a crashed worker; the family has those that left it.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            _signal(family, signal.SIGKILL)
            self._process.stdout.close()
            self._log.close()

    def ask(self, method: str, **arguments: Any) -> Any:
        """Call a method of the worker's `Agent`."""
        with suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        answered, _, _ = select.select([self._process.stdout], [], [], REPLY_SECONDS)
        if answered and (reply := self._process.stdout.readline()):
            return json.loads(reply)
        if answered:
            psutil.wait_procs([self._process], EXIT_SECONDS)  # It may still be writing its log.
        self._log.seek(0)
        tail = self._log.read()[-8000:].decode(errors="replace")
        fate = "failed" if answered else "hung"
        error = PeerCrashError if peer_of(self._contender) else WorkerError
        raise error(f"{self._contender} {fate} in {method} {arguments}:\n{tail}")

    def pause(self) -> None:
        if not self._paused:
            self._paused = self._family()
            _signal(self._paused, signal.SIGSTOP)

    def resume(self) -> None:
        _signal(reversed(self._paused), signal.SIGCONT)
        self._paused = []

    def cpu_seconds(self) -> float:
        """Processor time that the client and its server have used so far."""
        total = 0.0
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                used = process.cpu_times()
                total += used.user + used.system + used.children_user + used.children_system
        return total

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
