"""One blocking caller: tensord as it comes, against the fastest way to use each peer."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, ratio
from benchmarks.workloads import WORKLOADS


def variants(workload: str) -> dict[str, Case]:
    case = partial(Case, workload=workload)
    return {
        "ray actor": case("ray", "actor"),
        "tensorflow session": case("tensorflow", "session", xla=False),
        "tensorflow session, XLA": case("tensorflow", "session", xla=True),
        "tensorflow function": case("tensorflow", "function", xla=False),
        "tensorflow function, XLA": case("tensorflow", "function", xla=True),
        "triton unary": case("triton", "unary"),
        "triton stream": case("triton", "stream"),
    }


def against_peers(bench: Bench, workload: str) -> Iterator[Result]:
    rivals = {k: case for k, case in variants(workload).items() if case.contender in bench.peers}
    cases = {"tensord": Case("tensord", "function", workload=workload), **rivals}
    times = bench.time(cases, WORKLOADS[workload].expected())
    if not rivals:
        yield Result("tensord", times["tensord"] * 1e6, unit=" µs")
    fastest: dict[str, str] = {}
    for label in sorted(rivals, key=times.__getitem__):
        fastest.setdefault(rivals[label].contender, label)
    for rank, label in enumerate(fastest.values()):
        yield ratio(times, label, "tensord", Target("over", 1) if rank == 0 else None)


def against_echo(bench: Bench) -> Iterator[Result]:
    cases = {
        "tensord counter": Case("tensord", "function", workload="counter"),
        "bare echo": Case("echo", "stream"),
    }
    yield ratio(bench.time(cases), "tensord counter", "bare echo", Target("at most", 1.35))


def op_by_op(bench: Bench) -> Iterator[Result]:
    cases = {"tensord": Case("tensord", "op_by_op", workload="lstm")}
    if "tensorflow" in bench.peers:
        cases["tensorflow eager"] = Case("tensorflow", "op_by_op", workload="lstm")
    times = bench.time(cases, WORKLOADS["lstm"].expected())
    if "tensorflow" in bench.peers:
        yield ratio(times, "tensorflow eager", "tensord", Target("at least", 4))
    else:
        yield Result("tensord", times["tensord"] * 1e6, unit=" µs")


ROWS = {
    **{name: partial(against_peers, workload=name) for name in WORKLOADS},
    "echo": against_echo,
    "lstm-op-by-op": op_by_op,
}
