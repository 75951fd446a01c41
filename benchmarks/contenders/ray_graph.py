"""Ray's compiled graphs, its way to low latency: the actor loops on channels in shared memory.

That loop spins even without work, so it has a worker of its own, which is paused in others' turns.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.contenders import Call
from benchmarks.contenders.ray import serve as serve
from benchmarks.contenders.ray import steppers
from benchmarks.drivers import DRIVERS, Steps
from benchmarks.workloads import WORKLOADS


@contextmanager
def compiled_graph(_: None, workload: str, driver: str = "blocking") -> Iterator[Call]:
    from ray.dag import InputNode  # Only after `contenders.ray` has set Ray up.

    pattern = DRIVERS[driver].pattern
    arguments = [(i, *WORKLOADS[workload].inputs(i)) for i in range(pattern.sessions)]
    with steppers(workload, pattern.sessions, 1) as (stepper,):
        with InputNode() as given:
            graph = stepper.step_packed.bind(given)
        # An array is a view that blocks its channel's buffer. So the actor needs a second buffer to
        # keep its input, and outputs that are kept must be copied.
        compiled = graph.experimental_compile(_max_inflight_executions=max(*pattern, 2))
        steps = Steps(
            call=lambda session: compiled.execute(arguments[session]).get(),
            submit=lambda session: compiled.execute(arguments[session]),
            gather=lambda references: [reference.get().copy() for reference in references],
        )
        try:
            with DRIVERS[driver].drive(steps) as call:
                yield call
        finally:
            compiled.teardown()
