"""What it costs that replicas share their sessions, and how soon they take over from each other."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psycopg

import tensord as td
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Result, Skipped, Target, ratio
from benchmarks.suites.durable import count
from benchmarks.workloads import noise

# The tests' cluster, which runs the shipped configuration of the proxy.
sys.path.append(str(Path(__file__).parents[2] / "tests"))
from cluster import Cluster, Postgres, missing_programs, paused

X = noise((16,), seed=0)


def medians(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """In short turns, so that drift falls on all alike. The first round warms up."""
    seconds: dict[str, list[float]] = {label: [] for label in calls}
    for number in range(1 + rounds):
        for label, call in calls.items():
            end = time.perf_counter() + 0.15
            while (start := time.perf_counter()) < end:
                call()
                if number:
                    seconds[label].append(time.perf_counter() - start)
    return {label: statistics.median(times) for label, times in seconds.items()}


def counter(client: td.Client, name: str | None) -> td.Session:
    s = client.session(name)
    s["total"] = X
    return s


def small_step(bench: Bench, cluster: Cluster) -> Iterator[Result]:
    with cluster.connect() as client, psycopg.connect(cluster.store, autocommit=True) as database:
        named, scratch = counter(client, "timed"), counter(client, None)
        database.execute("CREATE TABLE bare AS SELECT ''::bytea AS value")
        values = (number.to_bytes(64) for number in itertools.count())
        calls = {
            "durable step through the proxy": lambda: count(named, X).numpy(),
            "scratch step through it": lambda: count(scratch, X).numpy(),
            "durable read through it": lambda: named["total"].numpy(),
            "bare commit": lambda: database.execute("UPDATE bare SET value = %s", [next(values)]),
            "256": lambda: [count.submit(named, X) for _ in range(256)][-1].result(),
        }
        times = medians(calls, 1 if bench.quick else 10)
    both = "(scratch step through it + bare PostgreSQL commit)"
    times[both] = times["scratch step through it"] + times["bare commit"]
    times["one of 256 submitted"] = times["256"] / 256
    yield ratio(times, "durable step through the proxy", both, Target("at most", 1.5))
    yield ratio(times, "durable read through it", "scratch step through it")
    yield ratio(times, "one of 256 submitted", "bare commit")


def failover(bench: Bench, cluster: Cluster) -> Iterator[Result]:
    with cluster.connect() as client:
        sessions = [counter(client, f"user {n}") for n in range(30 if bench.quick else 300)]
        shares = [[s for s in sessions if s.id in held] for held in cluster.holdings()]
        even = len(sessions) / len(shares)
        yield Result(
            f"Largest departure from an even spread of {len(sessions)} sessions",
            100 * max(abs(len(share) - even) for share in shares) / even,
            None if bench.quick else Target("at most", 30),
            " + ".join(str(len(share)) for share in shares),
            unit="%",
        )

        def until_all_answer(fault: str, share: list[td.Session], target: Target | None) -> Result:
            start = time.perf_counter()
            for future in [count.submit(s, X) for s in share]:
                future.result()
            seconds, source = time.perf_counter() - start, f"{len(share)} sessions"
            return Result(
                f"Until a {fault} replica's sessions all answer", seconds, target, source, " s"
            )

        if not bench.quick:
            with paused(cluster.replicas[1]):
                result = until_all_answer("paused", shares[1], None)
            yield result
            cluster.wait_until_up()
        cluster.replicas[0].kill()
        yield until_all_answer("killed", shares[0], Target("at most", 5))


def three_replicas(bench: Bench) -> Iterator[Result | Skipped]:
    if missing := missing_programs():
        why = f"needs PostgreSQL and HAProxy; not found: {', '.join(missing)}"
        yield Skipped("Three replicas behind the proxy", why)
        return
    with Postgres() as postgres, Cluster(postgres.new_database()) as cluster:
        yield from small_step(bench, cluster)
        yield from failover(bench, cluster)


ROWS = {"three": three_replicas}
