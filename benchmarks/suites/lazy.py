"""Recording an op is cheap, and a long trace costs in proportion to its length."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.tensord import never_seen
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, ratio
from benchmarks.workloads import WORKLOADS, Array

ONES = np.ones(16, np.float32)


def chain(x: Array, ops: int) -> Array:
    total = x
    for _ in range(ops):
        total = total + x
    return total


@contextmanager
def computing(_: td.Client, ops: int) -> Iterator[Call]:
    yield lambda: chain(ONES, ops)


@contextmanager
def recording(client: td.Client, ops: int) -> Iterator[Call]:
    with client.session() as s:
        s["x"] = ONES
        x = s["x"]
        yield lambda: chain(x, ops)


@contextmanager
def interpreting(client: td.Client, ops: int) -> Iterator[Call]:
    with client.session(compile="never") as s:
        s["x"] = ONES

        def call() -> None:
            # A program that the server knows already would not be sent or checked again.
            total = chain(never_seen(s["x"]), ops).numpy()
            assert (total == ops + 1).all()

        yield call


def record(bench: Bench) -> Iterator[Result]:
    cases = {
        "Recording 1,000 ops": Case("tensord", recording, ops=1000),
        "running them on NumPy": Case("tensord", computing, ops=1000),
    }
    yield ratio(bench.time(cases), *cases, Target("under", 10))


def scale(bench: Bench) -> Iterator[Result]:
    lengths = (10_000, 1_000) if bench.quick else (100_000, 10_000)
    cases = {f"{ops:,} ops": Case("tensord", interpreting, ops=ops) for ops in lengths}
    yield ratio(bench.time(cases), *cases, Target("at most", 12))


def op_by_op(bench: Bench) -> Iterator[Result]:
    ours, theirs = "tensord", "TensorFlow's remote eager mode"
    cases = {ours: Case("tensord", "op_by_op", workload="lstm")}
    if bench.has("tensorflow"):
        cases[theirs] = Case("tensorflow", "op_by_op", workload="lstm")
    times = bench.time(cases, WORKLOADS["lstm"].expected())
    if theirs in times:
        yield ratio(times, theirs, ours, Target("at least", 4))
    else:
        yield Result(ours, times[ours] * 1e6, unit=" µs")


ROWS = {"record": record, "scale": scale, "lstm-op-by-op": op_by_op}
