"""The counts in Prometheus's text format.

It runs in a thread of the HTTP port while the counts change. So it copies each dict before walking
it, and reads nothing whose size grows with the sessions.
"""

import importlib.metadata
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import prometheus_client
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tensord_server.telemetry import metrics
from tensord_server.telemetry.metrics import Histogram

Key = TypeVar("Key", bound=tuple[str, ...])

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_EVENTS = {
    "cache_hits": "Steps whose signature was in the compile cache.",
    "evictions": "Entries dropped from the compile cache for room.",
    "compiles": "Programs compiled.",
    "failed_compiles": "Programs that could not be compiled.",
    "disk_hits": "Executables loaded from the disk cache.",
    "refusals": "Calls refused at a limit.",
}


class Levels(NamedTuple):
    """How full the server is now."""

    is_ready: bool
    calls: int
    sessions: int
    max_sessions: int
    cache_entries: int
    memory: int
    max_memory: int
    tenant_memory: Mapping[str, int]
    max_tenant_memory: int


def exposition(levels: Levels, names_tenants: bool) -> bytes:
    """With `names_tenants`, it has a series for each tenant too."""
    return prometheus_client.generate_latest(_Snapshot(levels, names_tenants))


class _Snapshot(Collector):
    _version = importlib.metadata.version("tensord")

    def __init__(self, levels: Levels, names_tenants: bool) -> None:
        self._levels, self._names_tenants = levels, names_tenants
        self._events = {tenant: dict(counts) for tenant, counts in metrics.EVENTS.copy().items()}

    def collect(self) -> Iterator[Metric]:
        yield from _calls()
        yield from _work()
        totals = sum(map(Counter, self._events.values()), Counter[str]())
        for name, meaning in _EVENTS.items():
            yield CounterMetricFamily(f"tensord_{name}", meaning, totals[name])
        yield from _levels(self._levels)
        if self._names_tenants:
            used = self._levels.tenant_memory
            yield _gauges("tenant_memory_bytes", "Memory that a tenant uses.", "tenant", used)
            refusals = {tenant: c.get("refusals", 0) for tenant, c in self._events.items()}
            yield _counters("tenant_refusals", "A tenant's calls refused.", "tenant", refusals)
        yield _gauges("build_info", "Always 1.", "version", {self._version: 1})
        yield from _process()


def _calls() -> Iterator[Metric]:
    labels = "interface", "action"
    calls = CounterMetricFamily("tensord_calls", "Calls answered.", labels=(*labels, "code"))
    times = defaultdict(list)
    for key, histogram in metrics.CALL_SECONDS.copy().items():
        calls.add_metric(key, sum(histogram.counts))
        times[key[:2]].append(histogram)
    yield calls
    yield _histograms("call_seconds", "From a call's arrival until its reply.", labels, times)
    streams = {name: metrics.OPEN_STREAMS[name] for name in ("execute", "inference")}
    yield _gauges("open_streams", "Streams open now.", "interface", streams)
    queues = {"session": metrics.SESSION_QUEUE, "worker": metrics.WORKER_QUEUE}
    yield _gauges("queued", "Work waiting now.", "queue", {n: q.depth for n, q in queues.items()})
    waits = {name: queue.seconds for name, queue in queues.items()}
    yield _by("queue", "queue_seconds", "Waits of the work that had to wait.", waits)


def _work() -> Iterator[Metric]:
    yield _by("tier", "step_seconds", "Computing a step.", metrics.STEP_SECONDS.copy())
    yield _by("of", "batch_size", "Calls that ran as one.", metrics.BATCH_SIZES.copy())
    for name, meaning, histogram in (
        ("compile_seconds", "Compiling a program.", metrics.COMPILE_SECONDS),
        ("commit_seconds", "A transaction of the store.", metrics.COMMIT_SECONDS),
        ("commit_size", "Steps in a transaction of the store.", metrics.COMMIT_SIZES),
    ):
        yield _histograms(name, meaning, (), {(): [histogram]})


def _levels(now: Levels) -> Iterator[Metric]:
    largest = max(now.tenant_memory.values(), default=0)
    for name, meaning, value in (
        ("ready", "Whether it accepts work.", now.is_ready),
        ("backlog", "Calls that are waiting or running.", now.calls),
        ("sessions", "Sessions that this server holds.", now.sessions),
        ("sessions_limit", "The most that it may hold.", now.max_sessions),
        ("cache_entries", "Signatures in the compile cache.", now.cache_entries),
        ("memory_bytes", "What is taken of the memory budget.", now.memory),
        ("memory_limit_bytes", "The memory budget.", now.max_memory),
        ("largest_tenant_memory_bytes", "The most that one tenant takes now.", largest),
        ("tenant_memory_limit_bytes", "The most that one may take.", now.max_tenant_memory),
    ):
        yield GaugeMetricFamily(f"tensord_{name}", meaning, value)


def _process() -> Iterator[Metric]:
    failed = metrics.RELOAD_FAILED.copy()
    yield _gauges("reload_failed", "Whether a changed file was rejected.", "file", failed)
    unlogged = {cause: metrics.UNLOGGED[cause] for cause in ("rate", "stderr")}
    yield _counters("unlogged_lines", "Lines left out of the log.", "cause", unlogged)
    yield GaugeMetricFamily("tensord_threads", "Python's threads.", threading.active_count())
    yield from prometheus_client.PROCESS_COLLECTOR.collect()
    yield from prometheus_client.GC_COLLECTOR.collect()


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    return _filled(GaugeMetricFamily(f"tensord_{name}", meaning, labels=[label]), values)


def _counters(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    return _filled(CounterMetricFamily(f"tensord_{name}", meaning, labels=[label]), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


def _by(label: str, name: str, meaning: str, histograms: Mapping[str, Histogram]) -> Metric:
    return _histograms(name, meaning, [label], {(key,): [h] for key, h in histograms.items()})


def _histograms(
    name: str,
    meaning: str,
    labels: Sequence[str],
    series: Mapping[Key, Sequence[Histogram]],
) -> Metric:
    """Each series is the sum of its histograms."""
    family = HistogramMetricFamily(f"tensord_{name}", meaning, labels=labels)
    for key, parts in series.items():
        bounds = [*(str(float(bound)) for bound in parts[0].bounds), "+Inf"]
        counts = itertools.accumulate(map(sum, zip(*(h.counts for h in parts), strict=True)))
        family.add_metric(key, list(zip(bounds, counts, strict=True)), sum(h.sum for h in parts))
    return family
