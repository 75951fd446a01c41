"""A server that is asked for more than it can do."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

import tensord as td
from benchmarks.contenders.tensord import function
from benchmarks.contenders.tensord_tenants import SECOND
from benchmarks.crowd import Crowd, crowd
from benchmarks.harness.agent import durations
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Latency, Result, Target
from benchmarks.interfaces import is_serving

EXCESS, DEFAULT_BACKLOG = 10, 1024
# The peak is the best rate of these many callers.
CALLERS = 2, 8, 32
HEALTH_PAUSE_SECONDS = 0.05


def steady_rate(users: Crowd, callers: int, seconds: float) -> float:
    with users.closed_loop(callers):
        time.sleep(seconds / 4)
        before, start = users.total("served"), time.perf_counter()
        time.sleep(seconds)
        return (users.total("served") - before) / (time.perf_counter() - start)


def health_checks(address: str, seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    with grpc.insecure_channel(address) as channel:
        while (start := time.perf_counter()) < end:
            assert is_serving(channel)
            times.append(time.perf_counter() - start)
            time.sleep(HEALTH_PAUSE_SECONDS)
    return times


def measure_excess(_: None, seconds: float, backlog: int) -> dict[str, float]:
    with (
        td.local(max_queued=backlog) as server,
        crowd(server.address, users=3 * backlog + 1024) as users,
        ThreadPoolExecutor(1) as pool,
    ):
        peak = max(steady_rate(users, callers, seconds / 6) for callers in CALLERS)
        sent, served = users.total("sent"), users.total("served")
        health, used = pool.submit(health_checks, server.address, seconds), time.process_time()
        users.open_loop(EXCESS * peak, seconds)
        sent, served = users.total("sent") - sent, users.total("served") - served
        used = time.process_time() - used
    return {
        "peak": peak,
        "offered": sent / seconds,
        "served": served / seconds,
        "refused": users.total("refused") / sent,
        "generator": used / seconds,
        "checks": len(health.result()),
        "slowest": max(health.result()),
    }


def excess(bench: Bench) -> Iterator[Result]:
    # A quick run is too short to fill the usual backlog.
    seconds, backlog = (1, 64) if bench.quick else (8, DEFAULT_BACKLOG)
    m = bench.run_fresh("nobody", measure_excess, seconds=seconds, backlog=backlog)

    def of_peak(rate: float) -> str:
        return f"{rate:,.0f} / {m['peak']:,.0f} steps a second"

    source = f"{of_peak(m['offered'])}, for {m['generator']:.2f} of a core"
    yield Result("Load offered / the peak rate", m["offered"] / m["peak"], source=source)
    yield Result(
        "Refused with `RESOURCE_EXHAUSTED`", 100 * m["refused"], None, "The rest were answered", "%"
    )
    share = 100 * m["served"] / m["peak"]
    yield Result("Served / the peak rate", share, Target("at least", 80), of_peak(m["served"]), "%")
    source = f"Of {m['checks']}"
    yield Result(
        "The slowest health check", 1e3 * m["slowest"], Target("under", 1000), source, " ms"
    )


def measure_neighbours(client: td.Client, workload: str, seconds: float) -> list[list[float]]:
    """The first tenant's calls alone, and then beside the second's heavy steps."""
    span = {"seconds": seconds / 2, "calls": 1000, "limit": seconds}
    with function(client, workload) as call, crowd(client.address, 64, SECOND) as users:
        durations(call, **span)
        alone = durations(call, **span)
        with users.closed_loop(32):
            time.sleep(seconds / 10)
            beside = durations(call, **span)
    assert users.total("served")
    return [alone, beside]


def neighbours(bench: Bench) -> Iterator[Result]:
    arguments = {"workload": "counter", "seconds": 0.2 if bench.quick else 3}
    times = bench.run_fresh("tensord_tenants", measure_neighbours, **arguments)
    alone, beside = map(Latency.of, times)
    measure = "A tiny call while another tenant fills the cores / alone"
    yield Result(measure, beside.median / alone.median, source=f"{beside} against {alone}")


ROWS = {"excess": excess, "neighbours": neighbours}
