"""Triton's server with its Python backend, called through tritonclient over gRPC."""

import json
import os
import queue
import shutil
import sysconfig
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton

from benchmarks.contenders import Call, free_port, running
from benchmarks.workloads import WORKLOADS

PACKAGES = Path(sysconfig.get_path("purelib"))
HOME = PACKAGES / "pytriton/tritonserver"
STUB = HOME / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
MODEL = Path(__file__).with_name("triton_model.py")


@contextmanager
def serve() -> Iterator[triton.InferenceServerClient]:
    # The wheel has a stub for each version of Python, and leaves the choice to its user.
    shutil.copy(STUB, HOME / "backends/python")
    libraries = sysconfig.get_config_var("LIBDIR"), PACKAGES / "nvidia_pytriton.libs"
    env = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        # The stub ignores PYTHONPATH: it takes its packages from the first Python on PATH.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
    }
    port = free_port()
    with tempfile.TemporaryDirectory() as repository:
        command = [
            HOME / "bin/tritonserver",
            f"--backend-directory={HOME / 'backends'}",
            f"--model-repository={repository}",
            "--model-control-mode=explicit",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={port}",
            "--allow-http=false",
            "--allow-metrics=false",
        ]
        with (
            running(command, env) as server,
            triton.InferenceServerClient(f"127.0.0.1:{port}") as client,
        ):
            while not _is_ready(client):
                if server.poll() is not None:
                    raise RuntimeError(f"tritonserver exited with status {server.returncode}")
                time.sleep(0.1)
            yield client


@contextmanager
def unary(client: triton.InferenceServerClient, workload: str) -> Iterator[Call]:
    with _loaded(client, workload) as (model, x):
        yield lambda: client.infer(model, _inputs(x)).as_numpy("y")


@contextmanager
def stream(client: triton.InferenceServerClient, workload: str) -> Iterator[Call]:
    replies: queue.SimpleQueue[triton.InferResult | Exception] = queue.SimpleQueue()
    with _loaded(client, workload) as (model, x):

        def call() -> np.ndarray:
            client.async_stream_infer(model, _inputs(x))
            if isinstance(reply := replies.get(), Exception):
                raise reply
            return reply.as_numpy("y")

        client.start_stream(lambda result, error: replies.put(error or result))
        try:
            yield call
        finally:
            client.stop_stream()


@contextmanager
def _loaded(
    client: triton.InferenceServerClient, workload: str
) -> Iterator[tuple[str, np.ndarray]]:
    """The name of a new model with fresh state, and its input."""
    model, work = uuid.uuid4().hex, WORKLOADS[workload]
    config = {
        "backend": "python",
        "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": work.input_shape}],
        "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1]}],
        "instance_group": [{"kind": "KIND_CPU", "count": 1}],
        "parameters": {"workload": {"string_value": workload}},
    }
    client.load_model(
        model, config=json.dumps(config), files={"file:1/model.py": MODEL.read_bytes()}
    )
    try:
        yield model, work.input()
    finally:
        client.unload_model(model)


def _inputs(x: np.ndarray) -> list[triton.InferInput]:
    return [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]


def _is_ready(client: triton.InferenceServerClient) -> bool:
    with suppress(triton.InferenceServerException):
        return client.is_server_ready()
    return False
