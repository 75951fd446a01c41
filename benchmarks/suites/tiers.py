"""`auto` starts as fast as the interpreter, and ends as fast as the better tier."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.tensord import function, never_seen
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, ratio
from benchmarks.workloads import WORKLOADS


@contextmanager
def new_programs(client: td.Client, mode: str) -> Iterator[Call]:
    """The LSTM's step, as a program that neither side has seen, on every call."""
    work = WORKLOADS["lstm"]

    def step(s: td.Session, x: td.Tensor) -> td.Tensor:
        changed, output = work.step(td, s, never_seen(x))
        s.update(changed)
        return output

    with client.session(compile=mode) as s:
        s.update(work.initial_state())
        (x,) = work.inputs()
        yield lambda: td.function(step)(s, x).numpy()


def first_call(bench: Bench) -> Iterator[Result]:
    cases = {mode: Case("tensord", new_programs, mode=mode) for mode in ("auto", "never")}
    times = bench.time(cases, WORKLOADS["lstm"].expected())
    yield ratio(times, "auto", "never", Target("at most", 3))


def steady(bench: Bench, workload: str) -> Iterator[Result]:
    modes = "auto", "strict", "never"
    cases = {mode: Case("tensord", function, workload=workload, mode=mode) for mode in modes}
    times = bench.time(cases, WORKLOADS[workload].expected())
    better = min("strict", "never", key=times.__getitem__)
    yield ratio(times, "auto", better, Target("at most", 1.15))


ROWS = {
    "first-call": first_call,
    **{name: partial(steady, workload=name) for name in ("counter", "lstm", "train", "adam")},
}
