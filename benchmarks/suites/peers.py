"""tensord as it comes, and over gRPC alone, against the fastest way to use each peer."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.drivers import BLOCKING, CONCURRENT, PIPELINED, Pattern
from benchmarks.harness.bench import Bench, Best, Case
from benchmarks.harness.report import Result, Target, duration, table
from benchmarks.workloads import WORKLOADS

OURS = ["tensord", "tensord, gRPC only"]
OVER_GRPC = ["Triton", "TensorFlow"]
RAY = ["Ray", "Ray, compiled graph"]
RIVALS = ["Triton", "Triton, shared memory", "TensorFlow", *RAY]
MEAN_TARGET = Target("at least", 2)
CORES = len(os.sched_getaffinity(0))

Entrants = dict[str, dict[str, Case]]


class Row(NamedTuple):
    title: str
    workload: str
    pattern: Pattern
    # Against the best peer. A transfer has `TRANSFER_TARGETS` instead.
    target: Target | None


ONE_CALLER, TWICE = Target("at least", 1.5), Target("at least", 2)
TABLE = {
    "counter": Row("Add to 16 floats", "counter", BLOCKING, ONE_CALLER),
    "lstm": Row("LSTM cell, 128 wide", "lstm", BLOCKING, ONE_CALLER),
    "train": Row("Perceptron's training step", "train", BLOCKING, ONE_CALLER),
    "adam": Row("Adam over 4M floats", "adam", BLOCKING, ONE_CALLER),
    "counter-pipelined": Row("Add, without waiting", "counter", PIPELINED, Target("at least", 4)),
    "lstm-pipelined": Row("LSTM, without waiting", "lstm", PIPELINED, Target("at least", 4)),
    "counter-sessions": Row("Add, 32 sessions", "counter", CONCURRENT, TWICE),
    "lstm-sessions": Row("LSTM, 32 sessions", "lstm", CONCURRENT, TWICE),
    "upload": Row("64 MiB up", "upload", BLOCKING, None),
    "download": Row("64 MiB down", "download", BLOCKING, None),
    "patch": Row("1,024 rows of a 256 MiB table", "patch", BLOCKING, TWICE),
}
OTHER_MEANS = {
    "The mean against the peers' ordinary clients": [*OVER_GRPC, "Ray"],
    "The mean against the gRPC peers": OVER_GRPC,
}
TRANSFER_TARGETS = {
    "the gRPC peers": (OVER_GRPC, Target("at least", 2.5)),
    "Ray": (RAY, Target("over", 1)),
}


def one_caller(workload: str) -> Entrants:
    case = partial(Case, workload=workload)
    triton = partial(case, "triton_steps", "over_grpc")
    entrants = {
        "Triton": {"unary": triton(streamed=False), "stream": triton(streamed=True)},
        "TensorFlow": {
            api + ", XLA" * xla: case("tensorflow", api, xla=xla)
            for api in ("session", "function")
            for xla in (False, True)
            if not (xla and workload in ("upload", "download"))  # They compute nothing.
        },
        "Ray": {"": case("ray", "actor")},
        "Ray, compiled graph": {"": case("ray_graph", "compiled_graph")},
    }
    if workload in ("train", "upload", "download", "patch"):  # The others send a few bytes.
        entrants["Triton, shared memory"] = {"": case("triton_steps", "shared_memory")}
    return entrants


def without_waiting(workload: str) -> Entrants:
    """Only these clients keep the order of calls that are in flight together."""
    case = partial(Case, workload=workload, driver="pipelined")
    return {
        "Triton": {"stream": case("triton_steps", "over_grpc", streamed=True)},
        "TensorFlow": {
            "function": case("tensorflow", "function", xla=False),
            "function, XLA": case("tensorflow", "function", xla=True),
        },
        "Ray": {"": case("ray", "actor")},
        "Ray, compiled graph": {"": case("ray_graph", "compiled_graph")},
    }


def many_sessions(workload: str) -> Entrants:
    case = partial(Case, workload=workload)
    triton = partial(case, "triton_steps", "over_grpc")
    return {
        "Triton": {
            "unary, threads": triton(streamed=False, driver="threads"),
            "unary, rolling": triton(streamed=False, driver="rolling"),
            "stream, rolling": triton(streamed=True, driver="rolling"),
            "stream, waves": triton(streamed=True, driver="waves"),
        },
        "TensorFlow": {
            "session, threads": case("tensorflow", "session", xla=False, driver="threads"),
            "function, waves": case("tensorflow", "function", xla=False, driver="waves"),
        },
        "Ray": {
            "one actor, rolling": case("ray", "actor", driver="rolling"),
            "one actor, waves": case("ray", "actor", driver="waves"),
            "an actor a core, waves": case("ray", "actor", driver="waves", actors=CORES),
        },
        "Ray, compiled graph": {"rolling": case("ray_graph", "compiled_graph", driver="rolling")},
    }


# The peers' entrants, and tensord's drivers by the name of the way.
WAYS = {
    BLOCKING: (one_caller, {"": "blocking"}),
    PIPELINED: (without_waiting, {"": "pipelined"}),
    CONCURRENT: (many_sessions, {d: d for d in ("waves", "rolling", "asyncio", "threads")}),
}


def race(bench: Bench, row: Row) -> Iterator[dict[str, Best]]:
    """Yields each entrant's fastest way, with its time for one step."""
    rivals, drivers = WAYS[row.pattern]
    ours = partial(Case, "tensord", "function", workload=row.workload)
    entrants = {
        name: {way: ours(driver=driver, shortcut=shortcut) for way, driver in drivers.items()}
        for name, shortcut in zip(OURS, (True, False), strict=True)
    }
    for name, ways in rivals(row.workload).items():
        if all(bench.has(case.contender) for case in ways.values()):
            entrants[name] = ways
    found = bench.race(entrants, WORKLOADS[row.workload].expected(*row.pattern))
    steps = row.pattern.sessions * row.pattern.steps
    yield {name: Best(way, seconds / steps) for name, (way, seconds) in found.items()}


ROWS = {name: partial(race, row=row) for name, row in TABLE.items()}

Found = Mapping[str, Sequence[Mapping[str, Best]]]


class Lead(NamedTuple):
    """How many times as fast as its fastest rival each of `OURS` is."""

    title: str
    rival: str
    ratios: list[float]
    target: Target | None

    def cells(self) -> list[str]:
        results = [Result("", ratio, self.target) for ratio in self.ratios]
        return [self.title, self.rival, *[r.shown() for r in results], results[0].aim()]


def lead(title: str, best: Mapping[str, Best], among: list[str], target: Target | None) -> Lead:
    rival = min(best.keys() & among, key=lambda name: best[name].seconds)
    return Lead(title, rival, [best[rival].seconds / best[name].seconds for name in OURS], target)


def leads(found: Found, among: list[str], mean: str, target: Target | None) -> list[Lead]:
    """One for each row, and last their geometric mean."""
    rows = [lead(TABLE[n].title, best, among, TABLE[n].target) for n, (best,) in found.items()]
    columns = zip(*[row.ratios for row in rows], strict=True)
    return [*rows, Lead(mean, "", list(map(statistics.geometric_mean, columns)), target)]


def ratios_table(found: Found, ran: set[str]) -> str:
    lines = leads(found, RIVALS, f"**Geometric mean of these {len(found)}**", MEAN_TARGET)
    lines += [
        leads(found, among, title, None)[-1]
        for title, among in OTHER_MEANS.items()
        if ran.intersection(among)
    ]
    lines += [
        lead(f"{TABLE[name].title}, against {whom}", best, among, target)
        for name, (best,) in found.items()
        for whom, (among, target) in TRANSFER_TARGETS.items()
        if TABLE[name].target is None and ran.intersection(among)
    ]
    header = ["Times as fast as the best peer", "Best peer", *OURS, "Target"]
    return table(header, "llrrl", [line.cells() for line in lines])


def times_table(found: Found, ran: set[str]) -> str:
    def cell(best: Best | None) -> str:
        return (
            duration(best.seconds) + f"<br><sub>{best.way}</sub>" * bool(best.way) if best else ""
        )

    names = [name for name in OURS + RIVALS if name in ran]
    lines = [[TABLE[n].title, *[cell(b.get(name)) for name in names]] for n, (b,) in found.items()]
    return table(["Time for a step", *names], "l" + "r" * len(names), lines)


def markdown(found: Found) -> str:
    ran = {name for (best,) in found.values() for name in best}
    tables = [ratios_table, times_table] if ran.intersection(RIVALS) else [times_table]
    return "\n\n".join(make(found, ran) for make in tables)


def draw(found: Found, path: Path) -> None:
    from benchmarks.harness import chart  # Matplotlib takes a second to import.

    bars = {row.title: row.ratios for row in leads(found, RIVALS, "Geometric mean", None)}
    chart.draw(path, bars, OURS, "Times as fast as the best peer on each row")
