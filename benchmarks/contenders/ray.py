"""A Ray actor that keeps its state in NumPy."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.contenders import Call
from benchmarks.workloads import WORKLOADS

# Ray reads these as it is imported. Without the second it finds its address by a public host.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

CORES = len(os.sched_getaffinity(0))


# Ray gives BLAS as many threads as the actor has CPUs. Task events only feed the dashboard.
@ray.remote(num_cpus=CORES, enable_task_events=False)
class Stepper:
    def __init__(self, workload: str) -> None:
        self._advance = WORKLOADS[workload].in_process()

    def step(self, x: np.ndarray) -> np.ndarray:
        return self._advance(x)


@contextmanager
def serve() -> Iterator[None]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Even with usage statistics off, Ray asks cloud metadata services where it is running,
        # unless it finds this file in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        with ray.init(
            address="local",
            num_cpus=CORES,
            num_gpus=0,
            resources={"TPU": 0},  # Detecting TPUs asks a metadata service too.
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        ):
            yield


@contextmanager
def actor(_: None, workload: str) -> Iterator[Call]:
    stepper, x = Stepper.remote(workload), WORKLOADS[workload].input()
    try:
        yield lambda: ray.get(stepper.step.remote(x))
    finally:
        ray.kill(stepper)
