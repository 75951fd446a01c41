"""What a suite measures with: cases timed in short turns, so that drift falls on all alike."""

import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np

from benchmarks.harness.agent import comparable
from benchmarks.harness.environments import peer_of
from benchmarks.harness.report import duration
from benchmarks.harness.worker import Worker, WorkerError

SETTLE_SECONDS = 0.04  # Thread pools spin for a while after their last job.
IDLE_CORES = 0.05  # The most that a waiting contender may use before the figures are in doubt.
CLEARLY_SLOWER = 1.3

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


class Best(NamedTuple):
    """An entrant's fastest way, and its median time."""

    way: str
    seconds: float


class Bench:
    def __init__(self, peers: Sequence[str], *, quick: bool) -> None:
        self.peers = peers
        self.quick = quick
        self._workers: dict[str, Worker] = {}
        self._running = ExitStack()
        if quick:
            self._rounds, self._settle = 1, 0.0
            self._turn = {"seconds": 0.02, "calls": 1, "limit": 0.02}
            self._warm_up = self._peer_warm_up = self._turn
        else:
            self._rounds, self._settle = 7, SETTLE_SECONDS
            self._turn = {"seconds": 0.1, "calls": 3, "limit": 0.3}
            # Long enough for `auto` to compile in the background and then try both tiers.
            self._warm_up = {"seconds": 1, "calls": 100, "limit": 2.5}
            # A peer has compiled by the time that its outputs are checked.
            self._peer_warm_up = {"seconds": 0.4, "calls": 10, "limit": 0.6}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def time(
        self, cases: Mapping[str, Case], expected: Sequence[np.ndarray] = (), atol: float = 1e-7
    ) -> dict[str, float]:
        """Each case's median seconds a call, once its first outputs have matched `expected`."""
        for label, case in cases.items():
            self._open(label, case, expected, atol)
        return self._take_turns(cases)

    def race(
        self,
        entrants: Mapping[str, Mapping[str, Case]],
        expected: Sequence[np.ndarray],
        atol: float = 1e-7,
    ) -> dict[str, Best]:
        """Each entrant's fastest way. Those that are clearly slower as they warm up are dropped."""
        finalists: dict[str, dict[str, str]] = {}
        cases: dict[str, Case] = {}
        for entrant, ways in entrants.items():
            heat, labels = {}, {way: f"{entrant}: {way}".removesuffix(": ") for way in ways}
            for way, case in ways.items():
                # The quickest tenth, since noise only ever adds, and must not drop the best way.
                heat[way] = np.quantile(self._open(labels[way], case, expected, atol), 0.1)
            for way, case in ways.items():
                if heat[way] <= CLEARLY_SLOWER * min(heat.values()):
                    cases[labels[way]] = case
                    finalists.setdefault(entrant, {})[way] = labels[way]
                else:
                    log.info("  %-52s %10s, dropped", labels[way], duration(heat[way]))
                    self._worker(case.contender).ask("close", label=labels[way])
        times = self._take_turns(cases)
        return {
            entrant: min((Best(w, times[label]) for w, label in ways.items()), key=lambda b: b[1])
            for entrant, ways in finalists.items()
        }

    def run_fresh(self, contender: str, function: Callable[..., Any], **arguments: Any) -> Any:
        """The result of `function(server, **arguments)` in a new worker, ended afterwards."""
        self._pause_peers()
        with Worker(contender) as worker:
            return worker.ask("run", function=_address(function), arguments=arguments)

    def restart(self) -> None:
        """Ends all workers. Those that are needed again start anew."""
        self._running.close()
        self._workers.clear()

    def has(self, contender: str) -> bool:
        """Whether it takes part in this run."""
        return peer_of(contender) in (None, *self.peers)

    def _worker(self, contender: str) -> Worker:
        """That worker, with the machine to itself."""
        self._pause_peers(but=contender)
        if contender not in self._workers:
            self._workers[contender] = self._running.enter_context(Worker(contender))
        self._workers[contender].resume()
        return self._workers[contender]

    def _pause_peers(self, but: str = "") -> None:
        for contender, worker in self._workers.items():
            if peer_of(contender) and contender != but:
                worker.pause()

    def _open(
        self, label: str, case: Case, expected: Sequence[np.ndarray], atol: float
    ) -> list[float]:
        """Sets it up, checks it, and returns the durations of its warm-up."""
        worker = self._worker(case.contender)
        worker.ask("open", label=label, setup=case.setup, arguments=case.arguments)
        _check(label, worker.ask("outputs", label=label, steps=len(expected)), expected, atol)
        warm_up = self._peer_warm_up if peer_of(case.contender) else self._warm_up
        return worker.ask("time", label=label, **warm_up)

    def _take_turns(self, cases: Mapping[str, Case]) -> dict[str, float]:
        """The median of each open case, which is then closed."""
        durations: dict[str, list[float]] = {label: [] for label in cases}
        awake = {name: worker for name, worker in self._workers.items() if not peer_of(name)}
        stolen = dict.fromkeys(awake, 0.0)
        for _ in range(self._rounds):
            for label, case in cases.items():
                worker = self._worker(case.contender)
                time.sleep(self._settle)
                idle = {name: w.cpu_seconds() for name, w in awake.items() if w != worker}
                durations[label] += worker.ask("time", label=label, **self._turn)
                for name, before in idle.items():
                    stolen[name] += self._workers[name].cpu_seconds() - before
        timed = sum(map(sum, durations.values()))
        for name, seconds in stolen.items():
            if seconds > IDLE_CORES * timed and not self.quick:
                log.warning("  warning: %s used %.2f cores in others' turns", name, seconds / timed)
        for contender in {case.contender for case in cases.values()}:
            self._worker(contender).ask("close_all")
        medians = {label: statistics.median(times) for label, times in durations.items()}
        for label, seconds in medians.items():
            log.info("  %-52s %10s", label, duration(seconds))
        return medians


def _address(function: Callable[..., Any]) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _check(label: str, outputs: Sequence[Any], expected: Sequence[np.ndarray], atol: float) -> None:
    for step, (got, wanted) in enumerate(zip(outputs, expected, strict=True), start=1):
        got, wanted = np.array(got), comparable(wanted)
        if got.size != wanted.size or not np.allclose(got, wanted, rtol=1e-5, atol=atol):
            raise WorkerError(f"{label} is wrong at step {step}:\n{got}\nNumPy gives:\n{wanted}")
