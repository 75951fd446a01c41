"""Every feature through every interface that offers it, small and large."""

import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

import tensord as td
from benchmarks import interfaces
from benchmarks.contenders.tensord import settle
from benchmarks.feature_calls import FEATURES, Feature, double, tally
from benchmarks.harness.agent import durations
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Latency, table
from benchmarks.workloads import noise

SIZES = {"small": 64, "large": 1 << 20}
INTERFACES = {
    "client": "Python client",
    "unary": "Unary RPCs",
    "inference": "Inference protocol",
    "cli": "Command line",
}
SPAN = {"seconds": 0, "calls": 1000, "limit": 0.8}
CLI_SPAN = {"seconds": 0, "calls": 2, "limit": 3}
NEGATE = """
    <ir_version: 9, opset_import: ["": 20]>
    negate (float[n] x) => (float[n] output) { output = Neg(x) }
"""

# By feature and interface.
Latencies = dict[str, dict[str, Latency]]


def measure(
    client: td.Client, x: np.ndarray, feature: Feature, interface: str, quick: bool
) -> Latency:
    name = uuid.uuid4().hex if feature.is_durable else None
    with interfaces.opened(client, x, name) as opened:
        call = partial(getattr(feature, interface), opened)
        start, output = time.perf_counter(), call()
        first = time.perf_counter() - start
        seen = feature.seen_by(opened) if feature.seen_by else output
        np.testing.assert_array_equal(seen, feature.expected(opened))
        if quick:
            return Latency.of([first])
        if interface == "cli":  # Each call starts a process, so the first is like any other.
            return Latency.of([first, *durations(call, **CLI_SPAN)])
        settle(client, call)
        return Latency.of(durations(call, **SPAN))


def measure_all(_: None, size: str, quick: bool) -> Latencies:
    x = noise((SIZES[size] // 4,), seed=0)
    with tempfile.TemporaryDirectory() as models:
        onnx.save(onnx.parser.parse_model(NEGATE), Path(models, "negate.onnx"))
        with td.local(models=models) as client, client.session() as parent:
            parent["total"] = np.zeros_like(x)
            client.publish("double", double, x)
            client.publish("tally", tally, parent, x)
            return {
                title: {
                    interface: measure(client, x, feature, interface, quick)
                    for interface in INTERFACES
                    if getattr(feature, interface)
                }
                for title, feature in FEATURES.items()
                if feature.is_sized or size == "small"
            }


def survey(bench: Bench, size: str) -> Iterator[Latencies]:
    found = bench.run_fresh("nobody", measure_all, size=size, quick=bench.quick)
    yield {title: {k: Latency(*v) for k, v in cells.items()} for title, cells in found.items()}


def markdown(found: Mapping[str, Sequence[Latencies]]) -> str:
    def cell(latency: Latency | None) -> str:
        return f"{latency.figures()} <sub>{latency.samples:,}</sub>" if latency else ""

    return "\n\n".join(
        table(
            [f"With {SIZES[size]:,} bytes", *INTERFACES.values()],
            "lrrrr",
            [[title, *[cell(cells.get(i)) for i in INTERFACES]] for title, cells in lines.items()],
        )
        for size, (lines,) in found.items()
    )


ROWS = {size: partial(survey, size=size) for size in SIZES}
