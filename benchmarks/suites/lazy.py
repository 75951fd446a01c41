"""Recording an op is cheap, and a long trace costs in proportion to its length."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.tensord import never_seen
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, ratio
from benchmarks.workloads import Array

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
        "recording 1,000 ops": Case("tensord", recording, ops=1000),
        "NumPy's 1,000": Case("tensord", computing, ops=1000),
    }
    yield ratio(bench.time(cases), *cases, Target("under", 10))


def scale(bench: Bench) -> Iterator[Result]:
    lengths = (10_000, 1_000) if bench.quick else (100_000, 10_000)
    cases = {f"{ops:,} ops": Case("tensord", interpreting, ops=ops) for ops in lengths}
    yield ratio(bench.time(cases), *cases, Target("at most", 12))


ROWS = {"record": record, "scale": scale}
