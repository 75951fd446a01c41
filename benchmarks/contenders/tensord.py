"""tensord, through its public interface only."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import tensord as td
from benchmarks.contenders import Call
from benchmarks.workloads import WORKLOADS

_serials = itertools.count()


def serve() -> AbstractContextManager[td.Client]:
    return td.local()


@contextmanager
def function(client: td.Client, workload: str, mode: str = "auto") -> Iterator[Call]:
    work = WORKLOADS[workload]

    @td.function
    def step(s: td.Session, x: td.Tensor) -> td.Tensor:
        changed, output = work.step(td, s, x)
        s.update(changed)
        return output

    with client.session(compile=mode) as s:
        s.update(work.initial_state())
        x = work.input()
        yield lambda: step(s, x).numpy()


@contextmanager
def op_by_op(client: td.Client, workload: str) -> Iterator[Call]:
    work = WORKLOADS[workload]
    with client.session() as s:
        s.update(work.initial_state())
        x = work.input()

        def call() -> object:
            changed, output = work.step(td, s, td.asarray(x))
            s.update(changed)
            return output.numpy()

        yield call


def never_seen(t: td.Tensor) -> td.Tensor:
    """The same value, through ops that make its program unlike any before it.

    The ops spell a serial number. A changed constant would not do: it may become an input.
    """
    for bit in f"{next(_serials):020b}":
        t = t * 1 if bit == "1" else t + 0
    return t
