"""What a suite measures with: cases timed in short turns, so that drift falls on all alike."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from benchmarks.harness.report import duration
from benchmarks.harness.worker import Worker, WorkerError

SETTLE_SECONDS = 0.15  # Thread pools spin for a while after their last job.
IDLE_CORES = 0.05  # The most that a waiting contender may use before the figures are in doubt.

log = logging.getLogger(__name__)


class Case:
    """One thing to time in a contender's worker.

    `setup(server, **arguments)` is a context manager that yields the call to time. Give the
    function, or its name in the contender's module, which only that worker may be able to import.
    """

    def __init__(self, contender: str, setup: str | Callable[..., Any], **arguments: Any) -> None:
        in_contender = f"benchmarks.contenders.{contender}:{setup}"
        self.contender = contender
        self.setup = in_contender if isinstance(setup, str) else _address(setup)
        self.arguments = arguments


class Bench:
    def __init__(self, peers: Sequence[str], *, quick: bool) -> None:
        self.peers = peers
        self.quick = quick
        self._workers: dict[str, Worker] = {}
        self._running = ExitStack()
        if quick:
            self._rounds, self._settle = 1, 0.0
            self._warm_up = self._turn = {"seconds": 0.02, "calls": 1, "limit": 0.02}
        else:
            self._rounds, self._settle = 7, SETTLE_SECONDS
            # Long enough for `auto` to compile in the background and then try both tiers.
            self._warm_up = {"seconds": 1.5, "calls": 100, "limit": 6}
            self._turn = {"seconds": 0.2, "calls": 3, "limit": 1}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def time(
        self, cases: Mapping[str, Case], expected: Sequence[np.ndarray] = (), atol: float = 1e-7
    ) -> dict[str, float]:
        """Each case's median seconds a call, once its first outputs have matched `expected`."""
        workers = {label: self._worker(case.contender) for label, case in cases.items()}
        for label, worker in workers.items():
            case = cases[label]
            worker.ask("open", label=label, setup=case.setup, arguments=case.arguments)
            _check(label, worker.ask("outputs", label=label, steps=len(expected)), expected, atol)
            worker.ask("time", label=label, **self._warm_up)
        medians = self._take_turns(workers)
        for worker in set(workers.values()):
            worker.ask("close_all")
        for label, seconds in medians.items():
            log.info("  %-32s %10s", label, duration(seconds))
        return medians

    def run_fresh(self, contender: str, function: Callable[..., Any], **arguments: Any) -> Any:
        """The result of `function(server, **arguments)` in a new worker, ended afterwards."""
        with Worker(contender) as worker:
            return worker.ask("run", function=_address(function), arguments=arguments)

    def _worker(self, contender: str) -> Worker:
        if contender not in self._workers:
            self._workers[contender] = self._running.enter_context(Worker(contender))
        return self._workers[contender]

    def _take_turns(self, workers: Mapping[str, Worker]) -> dict[str, float]:
        durations: dict[str, list[float]] = {label: [] for label in workers}
        stolen = dict.fromkeys(self._workers, 0.0)
        for _ in range(self._rounds):
            for label, worker in workers.items():
                time.sleep(self._settle)
                idle = {name: w.cpu_seconds() for name, w in self._workers.items() if w != worker}
                durations[label] += worker.ask("time", label=label, **self._turn)
                for name, before in idle.items():
                    stolen[name] += self._workers[name].cpu_seconds() - before
        timed = sum(map(sum, durations.values()))
        for name, seconds in stolen.items():
            if seconds > IDLE_CORES * timed and not self.quick:
                log.warning("  warning: %s used %.2f cores in others' turns", name, seconds / timed)
        return {label: statistics.median(times) for label, times in durations.items()}


def _address(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _check(label: str, outputs: Sequence[Any], expected: Sequence[np.ndarray], atol: float) -> None:
    for step, (got, wanted) in enumerate(zip(outputs, expected, strict=True), start=1):
        # Compare flat, since Triton has no scalars.
        got, wanted = np.ravel(got), np.ravel(wanted)
        if got.size != wanted.size or not np.allclose(got, wanted, rtol=1e-5, atol=atol):
            raise WorkerError(f"{label} is wrong at step {step}:\n{got}\nNumPy gives:\n{wanted}")
