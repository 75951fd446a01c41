"""A Ray actor that keeps its state in NumPy."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import Call
from benchmarks.drivers import DRIVERS, Steps
from benchmarks.workloads import WORKLOADS

# Ray reads these as it is imported. Without the second it finds its address by a public host.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

CORES = len(os.sched_getaffinity(0))
# Cases take turns, so Ray may promise the same cores to each of them.
MAX_CASES = 16


@ray.remote(enable_task_events=False)  # They only feed the dashboard.
class Stepper:
    def __init__(self, workload: str, sessions: int) -> None:
        self._advance = WORKLOADS[workload].in_process(sessions)

    def step(self, session: int, *inputs: np.ndarray) -> np.ndarray:
        return self._advance(session, *inputs)

    def step_packed(self, arguments: tuple[Any, ...]) -> np.ndarray:
        return self._advance(*arguments)


@contextmanager
def serve() -> Iterator[None]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Even with usage statistics off, Ray asks cloud metadata services where it is running,
        # unless it finds this file in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        with ray.init(
            address="local",
            num_cpus=CORES * MAX_CASES,
            num_gpus=0,
            resources={"TPU": 0},  # Detecting TPUs asks a metadata service too.
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        ):
            yield


@contextmanager
def actor(_: None, workload: str, driver: str = "blocking", actors: int = 1) -> Iterator[Call]:
    """The sessions are dealt out among the actors."""
    sessions = DRIVERS[driver].pattern.sessions
    inputs = list(map(WORKLOADS[workload].inputs, range(sessions)))
    with steppers(workload, sessions, actors) as started:
        methods = [stepper.step.remote for stepper in started]

        def submit(session: int) -> ray.ObjectRef:
            return methods[session % actors](session, *inputs[session])

        steps = Steps(lambda session: ray.get(submit(session)), submit, ray.get)
        with DRIVERS[driver].drive(steps) as call:
            yield call


@contextmanager
def steppers(workload: str, sessions: int, count: int) -> Iterator[list[Any]]:
    # Ray gives BLAS as many threads as the actor has CPUs.
    sized = Stepper.options(num_cpus=max(1, CORES // count))
    started = [sized.remote(workload, sessions) for _ in range(count)]
    try:
        yield started
    finally:
        for stepper in started:
            ray.kill(stepper)
