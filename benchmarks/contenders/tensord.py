"""tensord, through its public interface only."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace

import psutil

import tensord as td
from benchmarks.contenders import Call
from benchmarks.drivers import DRIVERS, Steps
from benchmarks.workloads import WORKLOADS, Workload

_serials = itertools.count()


def _add_rows(table: td.Tensor, ids: td.Tensor, rows: td.Tensor) -> tuple[td.Tensor, td.Tensor]:
    table = table.at[ids].add(rows)
    return table, table[ids[:1]]


NAMESPACE = SimpleNamespace(**vars(td), add_rows=_add_rows)


def serve() -> AbstractContextManager[td.Client]:
    return td.local()


def server_process() -> psutil.Process:
    (server,) = psutil.Process().children()
    return server


def settle(client: td.Client, call: Call, calls: int = 20, limit: float = 5) -> None:
    """Calls until nothing is compiling or on trial, and the share of batched calls stops rising."""
    end, batched = time.monotonic() + limit, [client.stats().batched_runs]
    while time.monotonic() < end:
        for _ in range(calls):
            call()
        if any(entry.tier in ("compiling", "trial") for entry in client.cache()):
            batched.clear()
        batched.append(client.stats().batched_runs)
        if len(batched) > 2 and batched[-1] - batched[-2] <= batched[-2] - batched[-3]:
            return


def stateful(work: Workload) -> Callable[..., td.Tensor]:
    """The workload's step, on a session's variables."""

    def step(s: td.Session, *inputs: td.Tensor) -> td.Tensor:
        changed, output = work.step(NAMESPACE, s, *inputs)
        s.update(changed)
        return output

    return step


@contextmanager
def function(
    server: td.Client,
    workload: str,
    driver: str = "blocking",
    mode: str = "auto",
    shortcut: bool = True,
) -> Iterator[Call]:
    """Without `shortcut` it speaks gRPC, as a client on another machine does."""
    work, driving = WORKLOADS[workload], DRIVERS[driver]
    step = td.function(stateful(work))
    with td.connect(server.address, shortcut=shortcut) as client, ExitStack() as opened:
        assert client.has_shortcut == shortcut
        first = opened.enter_context(client.session(compile=mode))
        first.update(work.initial_state())
        forks = [
            opened.enter_context(client.session(parent=first, compile=mode))
            for _ in range(1, driving.pattern.sessions)
        ]
        arguments = [(s, *work.inputs(number)) for number, s in enumerate([first, *forks])]
        steps = Steps(
            call=lambda session: step(*arguments[session]).numpy(),
            submit=lambda session: step.submit(*arguments[session]),
            gather=lambda futures: [future.result().numpy() for future in futures],
        )
        yield opened.enter_context(driving.drive(steps))


@contextmanager
def op_by_op(client: td.Client, workload: str) -> Iterator[Call]:
    work = WORKLOADS[workload]
    step, (x,) = stateful(work), work.inputs()
    with client.session() as s:
        s.update(work.initial_state())
        yield lambda: step(s, td.asarray(x)).numpy()


def never_seen(t: td.Tensor) -> td.Tensor:
    """The same value, through ops that make its program unlike any before it.

    The ops spell a serial number. A changed constant would not do: it may become an input.
    """
    for bit in f"{next(_serials):020b}":
        t = t * 1 if bit == "1" else t + 0
    return t
