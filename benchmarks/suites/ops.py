"""On large resident tensors, an op costs what it does in process, plus a round trip.

Each side counts its faster way: NumPy or jitted JAX in process, and either tier on the server.
The `tiers` suite shows that `auto` settles on that tier.
"""

import inspect
import logging
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import tensord as td
from benchmarks.contenders import Call
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Result, Target, duration
from benchmarks.op_calls import GROUPS, OpCall, operands

SMALL_SIDE = 4
TARGET = Target("at most", 1.3)
WORST_SHOWN = 8
TURN_SECONDS = 0.02
TURNS = 3
# A slow call gets no more turns after this long.
ENOUGH_SECONDS = 0.1

log = logging.getLogger(__name__)


def leaves(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def chosen(call: OpCall, arrays: Mapping[str, Any]) -> list[Any]:
    return [arrays[name] for name in inspect.signature(call).parameters]


def in_numpy(call: OpCall, arrays: Mapping[str, np.ndarray]) -> Call:
    given = chosen(call, arrays)
    # A view has done none of the work yet.
    return lambda: [np.require(x, requirements="CO") for x in leaves(call(*given))]


def in_jax(group: str, op: str, arrays: Mapping[str, np.ndarray]) -> Call:
    import jax  # Only the worker needs it.

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    nn = SimpleNamespace(
        **vars(jax.nn),
        attention=lambda q, k, v: jax.nn.softmax(q @ k.T * q.shape[-1] ** -0.5) @ v,
        layer_norm=jax.nn.standardize,
        rms_norm=lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-7),
        top_k=jax.lax.top_k,
    )
    beyond_numpy = SimpleNamespace(nn=nn, erf=jax.lax.erf)
    call = GROUPS[group].calls[op](beyond_numpy if group == "nn" else jax.numpy)
    jitted, given = jax.jit(call), jax.device_put(chosen(call, arrays))
    return lambda: jax.block_until_ready(jitted(*given))


def on_server(call: OpCall, s: td.Session, *, traced: bool = True) -> Call:
    names = list(inspect.signature(call).parameters)

    def step(s: td.Session) -> tuple[td.Tensor, ...]:
        return leaves(call(*[s[name] for name in names]))

    return partial(td.function(step), s) if traced else lambda: td.sync(*step(s))


def medians(calls: Sequence[Call], turns: int) -> list[float]:
    """Timed in turns, after a call that compiles."""
    durations: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    for _ in range(turns):
        for call, times in zip(calls, durations, strict=True):
            end = time.perf_counter() + TURN_SECONDS
            while sum(times) < ENOUGH_SECONDS and (start := time.perf_counter()) < end:
                call()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in durations]


def measure(
    s: td.Session, mode: str, group: str, ops: Sequence[str], side: int, turns: int
) -> Iterator[tuple[str, float, float]]:
    """Each op, its seconds on one tier, and those of the tier's library plus a round trip."""
    arrays, traced = operands(side), group != "data-dependent"
    s.update(arrays, counter=0)
    trip = on_server(lambda counter: counter + 1, s)
    for op in ops:
        bind = GROUPS[group].calls[op]
        theirs = in_jax(group, op, arrays) if mode == "strict" else in_numpy(bind(np), arrays)
        ours, *others = medians([on_server(bind(td), s, traced=traced), theirs, trip], turns)
        yield op, ours, sum(others)


def measure_all(client: td.Client, size: str, quick: bool) -> dict[str, tuple[float, float]]:
    found: dict[str, tuple[float, float]] = {}
    turns = TURNS if size == "large" and not quick else 1
    # One session at a time, since the server schedules a lone caller differently.
    for mode, left_out in {"never": "nn", "strict": "data-dependent"}.items():
        with client.session(compile=mode) as s:
            for group, (large_side, calls) in GROUPS.items():
                side = SMALL_SIDE if size == "small" else large_side // 8 if quick else large_side
                ops = [] if group == left_out else list(calls)[: 1 if quick else None]
                for op, ours, theirs in measure(s, mode, group, ops, side, turns):
                    before = found.get(op, (ours, theirs))
                    found[op] = min(ours, before[0]), min(theirs, before[1])
    return found


def survey(bench: Bench, size: str) -> Iterator[Result]:
    times = bench.run_fresh("tensord", measure_all, size=size, quick=bench.quick)
    ratios = {op: ours / theirs for op, (ours, theirs) in times.items()}
    results = [
        Result(
            f"{op} / (in process + round trip)",
            ratios[op],
            TARGET if size == "large" else None,
            " / ".join(map(duration, times[op])),
        )
        for op in sorted(ratios, key=ratios.__getitem__, reverse=True)
    ]
    for result in results:
        log.info("  %-52s %5.2fx  %s", result.measure, result.figure, result.source)
    yield from results[:WORST_SHOWN]
    yield Result(f"Median of {len(ratios)} ops", statistics.median(ratios.values()))
    if size == "large":
        share = 100 * statistics.mean(map(TARGET.met_by, ratios.values()))
        yield Result(f"Ops within {TARGET.bound}x", share, Target("at least", 100), unit="%")


ROWS = {size: partial(survey, size=size) for size in ("small", "large")}
