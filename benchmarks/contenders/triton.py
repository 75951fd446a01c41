"""Triton's server with its Python backend, called through tritonclient over gRPC."""

import json
import os
import shutil
import sysconfig
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tritonclient.grpc as triton

from benchmarks.contenders import Call, free_port, inference_client, running
from benchmarks.networks import Load

PACKAGES = Path(sysconfig.get_path("purelib"))
HOME = PACKAGES / "pytriton/tritonserver"
STUB = HOME / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
NETWORK = Path(__file__).with_name("triton_network.py")
PORT = free_port()
ADDRESS = f"127.0.0.1:{PORT}"
TYPES = {"float32": "TYPE_FP32", "int64": "TYPE_INT64"}
# A batch goes as soon as it is full, and the callers fill it, so this only bounds the wait.
MAX_DELAY_MICROSECONDS = 100_000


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
    with tempfile.TemporaryDirectory() as repository:
        command = [
            HOME / "bin/tritonserver",
            f"--backend-directory={HOME / 'backends'}",
            f"--model-repository={repository}",
            "--model-control-mode=explicit",
            "--grpc-address=127.0.0.1",
            f"--grpc-port={PORT}",
            "--grpc-infer-allocation-pool-size=512",  # At least the requests in flight.
            "--allow-http=false",
            "--allow-metrics=false",
        ]
        with (
            running(command, env) as server,
            triton.InferenceServerClient(ADDRESS) as client,
        ):
            inference_client.wait_until_ready(client, server)
            yield client


@contextmanager
def network(
    client: triton.InferenceServerClient, streamed: bool, waits: bool, **fields: Any
) -> Iterator[Call]:
    """With `waits`, its batcher holds requests until it has one from every caller."""
    load, model = Load(**fields), uuid.uuid4().hex
    files = {"file:1/model.py": NETWORK.read_bytes()}
    client.load_model(model, config=json.dumps(_config(load, waits)), files=files)
    try:
        with inference_client.sending(
            ADDRESS,
            model,
            load.requests(),
            load.output,
            streamed=streamed,
            in_sequences=load.is_stateful,
        ) as call:
            yield call
    finally:
        client.unload_model(model)


def _config(load: Load, waits: bool) -> dict[str, Any]:
    batcher = {"max_queue_delay_microseconds": MAX_DELAY_MICROSECONDS if waits else 0}
    scheduler: dict[str, Any] = {"dynamic_batching": batcher}
    if load.is_stateful:
        oldest = {"max_candidate_sequences": load.callers, **batcher}
        scheduler = {
            "sequence_batching": {"oldest": oldest, "max_sequence_idle_microseconds": 10**8}
        }
    return {
        "backend": "python",
        "max_batch_size": load.callers,
        "input": [
            {"name": name, "data_type": TYPES[x.dtype.name], "dims": x.shape[1:]}
            for name, x in load.batches()[0].items()
        ],
        "output": [
            {
                "name": load.output,
                "data_type": "TYPE_FP32",
                "dims": [1] if load.is_stateful else [-1, -1],
            }
        ],
        "instance_group": [{"kind": "KIND_CPU", "count": 1}],
        "parameters": {"model": {"string_value": load.model}, "file": {"string_value": load.file}},
        **scheduler,
    }
