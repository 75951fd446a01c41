"""A partial write costs what it touches, whatever the size of the table."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

import tensord as td
from benchmarks.contenders import Call
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, ratio
from benchmarks.workloads import Array, noise

TOUCHED, WIDTH = 1024, 64


def add_rows(s: td.Session, ids: Array, rows: Array) -> None:
    s["t"] = s["t"].at[ids].add(rows)


@contextmanager
def patching(client: td.Client, mebibytes: int, traced: bool) -> Iterator[Call]:
    height = (mebibytes << 20) // (WIDTH * 4)
    ids = np.random.default_rng(0).choice(height, TOUCHED, replace=False)
    rows = noise((TOUCHED, WIDTH), seed=0)
    patch = td.function(add_rows) if traced else add_rows
    with client.session() as s:
        s["t"] = np.ones((height, WIDTH), np.float32)
        patch(s, ids, rows)
        np.testing.assert_array_equal(s["t"][ids].numpy(), 1 + rows)
        yield lambda: patch(s, ids, rows)


def large_against_small(bench: Bench, traced: bool) -> Iterator[Result]:
    cases = {f"{n} MiB": Case("tensord", patching, mebibytes=n, traced=traced) for n in (256, 16)}
    yield ratio(bench.time(cases), "256 MiB", "16 MiB", Target("at most", 1.5))


ROWS = {
    "lazy": partial(large_against_small, traced=False),
    "function": partial(large_against_small, traced=True),
}
