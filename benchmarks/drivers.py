"""The ways to put a load on a stateful step, written once for every contender.

Peers import this module in their own environments, so it may need nothing but NumPy.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from benchmarks.contenders import Call
from benchmarks.workloads import Array


class Steps(NamedTuple):
    """How a contender steps the session with a given number. It gives what its client can do."""

    call: Callable[[int], Array] | None = None
    # `submit` returns a ticket without waiting, and `gather` turns tickets into outputs.
    submit: Callable[[int], Any] | None = None
    gather: Callable[[list[Any]], Sequence[Array]] | None = None


class Pattern(NamedTuple):
    """One timed call takes this many sessions through this many steps each."""

    sessions: int
    steps: int


BLOCKING, PIPELINED, CONCURRENT = Pattern(1, 1), Pattern(1, 256), Pattern(32, 8)


@contextmanager
def blocking(steps: Steps, _: Pattern) -> Iterator[Call]:
    yield partial(steps.call, 0)


@contextmanager
def pipelined(steps: Steps, pattern: Pattern) -> Iterator[Call]:
    yield lambda: steps.gather([steps.submit(0) for _ in range(pattern.steps)])


@contextmanager
def waves(steps: Steps, pattern: Pattern) -> Iterator[Call]:
    """One thread submits a step for every session, and then reads all of their outputs."""

    def wave() -> Sequence[Array]:
        return steps.gather([steps.submit(session) for session in range(pattern.sessions)])

    yield lambda: list(zip(*[wave() for _ in range(pattern.steps)], strict=True))


@contextmanager
def rolling(steps: Steps, pattern: Pattern) -> Iterator[Call]:
    """One thread goes round the sessions: it reads an output, and submits that session's next."""

    def call() -> list[list[Array]]:
        tickets = [steps.submit(session) for session in range(pattern.sessions)]
        outputs: list[list[Array]] = [[] for _ in tickets]
        for left in reversed(range(pattern.steps)):
            for session, ticket in enumerate(tickets):
                outputs[session].extend(steps.gather([ticket]))
                if left:
                    tickets[session] = steps.submit(session)
        return outputs

    yield call


@contextmanager
def threads(steps: Steps, pattern: Pattern) -> Iterator[Call]:
    """Each session has a thread that makes blocking calls."""

    def run(session: int) -> list[Array]:
        return [steps.call(session) for _ in range(pattern.steps)]

    with ThreadPoolExecutor(pattern.sessions) as pool:
        yield lambda: list(pool.map(run, range(pattern.sessions)))


@contextmanager
def tasks(steps: Steps, pattern: Pattern) -> Iterator[Call]:
    """Each session has an asyncio task that awaits its tickets."""

    async def step(session: int) -> Array:
        await (ticket := steps.submit(session))
        return steps.gather([ticket])[0]

    async def run(session: int) -> list[Array]:
        return [await step(session) for _ in range(pattern.steps)]

    async def run_all() -> list[list[Array]]:
        return await asyncio.gather(*map(run, range(pattern.sessions)))

    with asyncio.Runner() as runner:
        yield lambda: runner.get_loop().run_until_complete(run_all())


class Driver(NamedTuple):
    way: Callable[[Steps, Pattern], AbstractContextManager[Call]]
    pattern: Pattern

    def drive(self, steps: Steps) -> AbstractContextManager[Call]:
        return self.way(steps, self.pattern)


DRIVERS = {
    "blocking": Driver(blocking, BLOCKING),
    "pipelined": Driver(pipelined, PIPELINED),
    "waves": Driver(waves, CONCURRENT),
    "rolling": Driver(rolling, CONCURRENT),
    "threads": Driver(threads, CONCURRENT),
    "asyncio": Driver(tasks, CONCURRENT),
}
