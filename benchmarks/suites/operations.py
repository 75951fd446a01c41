"""What it costs to start a server, to keep sessions in it, and to guard and watch it."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import grpc

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.tensord import function, server_process
from benchmarks.contenders.tensord_tenants import FIRST
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, duration, ratio
from benchmarks.interfaces import is_serving
from benchmarks.suites.overhead import unary_run
from benchmarks.workloads import WORKLOADS, noise

UNDER_5_PERCENT = Target("under", 1.05)
RECORDED_AT_ONCE = 100


def seconds_to_healthy(_: None) -> float:
    start = time.perf_counter()
    with td.local() as client, grpc.insecure_channel(client.address) as channel:
        assert is_serving(channel)
        return time.perf_counter() - start


def start_up(bench: Bench) -> Iterator[Result]:
    times = [bench.run_fresh("nobody", seconds_to_healthy) for _ in range(1 if bench.quick else 3)]
    source = f"The slowest of {len(times)}; the median is {statistics.median(times):.2f} s"
    yield Result(
        "From launch to a passed health check", max(times), Target("under", 4), source, " s"
    )


def idle_sessions(client: td.Client, count: int) -> list[td.Session]:
    """Each has a small variable of its own."""
    sessions, x = [client.session() for _ in range(count)], noise((16,), seed=0)
    assign = td.function(lambda s, x: s.update(total=x))
    for future in [assign.submit(s, x) for s in sessions]:
        future.result()
    return sessions


def bytes_for_sessions(client: td.Client, count: int) -> int:
    # What the first ones import and compile belongs to the baseline.
    sessions, before = idle_sessions(client, 200), server_process().memory_info().rss
    sessions += idle_sessions(client, count)
    assert client.stats().sessions == len(sessions)
    return server_process().memory_info().rss - before


@contextmanager
def among_idle(_: None, count: int) -> Iterator[Call]:
    with td.local() as client:
        sessions = idle_sessions(client, count)
        with function(client, "counter") as call:
            yield call
        assert client.stats().sessions == len(sessions)


def idle(bench: Bench) -> Iterator[Result]:
    count = 500 if bench.quick else 10_000
    size = bench.run_fresh("tensord", bytes_for_sessions, count=count)
    source = f"{size / (1 << 20):.1f} MiB / {count:,}"
    yield Result(
        "Memory for an idle session", size / count / 1024, Target("under", 20), source, " KiB"
    )
    cases = {
        f"A tiny call among {count:,}": Case("nobody", among_idle, count=count),
        "alone": Case("nobody", among_idle, count=0),
    }
    yield ratio(bench.time(cases, WORKLOADS["counter"].expected()), *cases, UNDER_5_PERCENT)


def tokens(bench: Bench) -> Iterator[Result]:
    """A stream shows its token once, and a unary call every time."""
    case = partial(Case, workload="counter")
    cases = {
        "A tiny call with a token": case("tensord_tenants", function),
        "without": case("tensord", function),
        "A unary call with a token": case("tensord_tenants", unary_run, token=FIRST),
        "one without": case("tensord", unary_run),
    }
    times = bench.time(cases, WORKLOADS["counter"].expected())
    yield ratio(times, "A tiny call with a token", "without", UNDER_5_PERCENT)
    yield ratio(times, "A unary call with a token", "one without")


@contextmanager
def recording(_: td.Client) -> Iterator[Call]:
    """What the server records of a tiny call. It cannot be turned off, so it is timed apart."""
    from tensord_server.rpc.auth import Caller
    from tensord_server.rpc.span import Span
    from tensord_server.telemetry.metrics import STEP_SECONDS

    caller = Caller("", is_admin=False)

    def call() -> None:
        for sequence in range(RECORDED_AT_ONCE):
            span, start = Span("execute", "call", caller, sequence), time.perf_counter()
            STEP_SECONDS["interpreter"].observe(time.perf_counter() - start)
            span.end()

    yield call


def metrics(bench: Bench) -> Iterator[Result]:
    cases = {
        "recording": Case("tensord", recording),
        "call": Case("tensord", function, workload="counter"),
    }
    times = bench.time(cases)
    one, call = times["recording"] / RECORDED_AT_ONCE, times["call"]
    source = f"{duration(one)} / {duration(call)}"
    yield Result(
        "Recording a tiny call / that call", 100 * one / call, Target("under", 5), source, "%"
    )


ROWS = {"start-up": start_up, "idle": idle, "tokens": tokens, "metrics": metrics}
