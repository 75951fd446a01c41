"""What it costs that a session is on disk."""

import itertools
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.tensord import server_process
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, duration, ratio
from benchmarks.suites.decode import checkpoint
from benchmarks.suites.patch import TOUCHED, WIDTH, add_rows
from benchmarks.workloads import noise

MIB = 1 << 20
_names = (f"session {number}" for number in itertools.count())


@td.function
def count(s: td.Session, x: td.Tensor) -> td.Tensor:
    s["total"] += x
    return s["total"]


@contextmanager
def counting(client: td.Client, durable: bool, together: int = 1) -> Iterator[Call]:
    x = noise((16,), seed=0)
    with client.session(next(_names) if durable else None) as s:
        s["total"] = x
        if together == 1:
            yield lambda: count(s, x).numpy()
        else:
            yield lambda: [count.submit(s, x) for _ in range(together)][-1].result()


@contextmanager
def committing(_: td.Client) -> Iterator[Call]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(sqlite3.connect(Path(folder, "bare.db"), isolation_level=None)) as database,
    ):
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "CREATE TABLE t (value BLOB); INSERT INTO t VALUES (x'')"
        )
        values = (number.to_bytes(64) for number in itertools.count())
        yield lambda: database.execute("UPDATE t SET value = ?", [next(values)]).rowcount


def small_step(bench: Bench) -> Iterator[Result]:
    times = bench.time(
        {
            "A durable step": Case("tensord", counting, durable=True),
            "scratch step": Case("tensord", counting, durable=False),
            "bare commit": Case("tensord", committing),
            "256 submitted": Case("tensord", counting, durable=True, together=256),
        }
    )
    times["(scratch step + bare commit)"] = times["scratch step"] + times["bare commit"]
    times["One of 256 submitted"] = times["256 submitted"] / 256
    yield ratio(times, "A durable step", "(scratch step + bare commit)", Target("at most", 1.5))
    yield ratio(times, "One of 256 submitted", "bare commit")


def measure_patches(client: td.Client, mebibytes: int, updates: int) -> tuple[float, float]:
    """The mean seconds and bytes written. Enough updates include rewrites of the whole table."""
    height, rng = mebibytes * MIB // (WIDTH * 4), np.random.default_rng(0)
    rows, patch = noise((TOUCHED, WIDTH), seed=0), td.function(add_rows)
    with client.session("table") as s:
        s["t"] = np.ones((height, WIDTH), np.float32)
        written, start = server_process().io_counters().write_bytes, time.perf_counter()
        for _ in range(updates):
            patch(s, rng.integers(0, height, TOUCHED), rows)
        seconds = time.perf_counter() - start
        return seconds / updates, (server_process().io_counters().write_bytes - written) / updates


def patches(bench: Bench) -> Iterator[Result]:
    large = 64 if bench.quick else 1024
    # As many bytes of patches as the large table has, and eight times those of the small one.
    to_fill = MIB // (TOUCHED * WIDTH * 4)
    (seconds, written), (small_seconds, small_written) = (
        bench.run_fresh("tensord", measure_patches, mebibytes=n, updates=times * n * to_fill)
        for n, times in ((large, 1), (16, 8))
    )
    sizes, target = f"{large} MiB / 16 MiB", Target("at most", 2)
    source = f"{duration(seconds)} / {duration(small_seconds)}"
    yield Result(f"Time, {sizes}", seconds / small_seconds, target, source)
    source = f"{written / 1024:,.0f} KiB / {small_written / 1024:,.0f} KiB"
    yield Result(f"Bytes written, {sizes}", written / max(small_written, 1), target, source)


@contextmanager
def forking(client: td.Client, mebibytes: int) -> Iterator[Call]:
    with client.session(next(_names)) as parent:
        parent.update({i: td.zeros(mebibytes * MIB // 8, dtype=td.uint8) for i in range(8)})
        yield lambda: client.session(next(_names), parent=parent).close()


def measure_forks(client: td.Client, file: str, forks: int) -> dict[str, int]:
    server = server_process()
    folder = Path(next(a for a in server.cmdline() if a.startswith("--data=")).partition("=")[2])

    def used() -> dict[str, int]:
        on_disk = sum(path.stat().st_size for path in folder.glob("store.db*"))
        return {"memory": server.memory_info().rss, "disk": on_disk}

    with client.session("weights") as weights:
        weights.load(file)
        before = used()
        for _ in range(forks):
            client.session(next(_names), parent=weights).close()
        return {kind: size - before[kind] for kind, size in used().items()}


def forks(bench: Bench) -> Iterator[Result]:
    cases = {f"fork of {n} MiB": Case("tensord", forking, mebibytes=n) for n in (256, 1)}
    yield ratio(bench.time(cases), *cases, Target("at most", 1.5))
    number = 20 if bench.quick else 1000
    for kind, size in bench.run_fresh(
        "tensord", measure_forks, file=checkpoint(), forks=number
    ).items():
        measure = f"{kind.capitalize()} added by {number:,} forks of distilgpt2"
        yield Result(measure, size / MIB, Target("under", 100), unit=" MiB")


ROWS = {"small-step": small_step, "patches": patches, "forks": forks}
