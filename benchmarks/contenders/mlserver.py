"""MLServer with adaptive batching, called through tritonclient over gRPC."""

import json
import sysconfig
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tritonclient.grpc as triton

from benchmarks.contenders import Call, free_port, inference_client, running
from benchmarks.networks import Load

# A batch goes as soon as it is full, and the callers fill it, so this only bounds the wait.
MAX_BATCH_SECONDS = 0.1


class Server(NamedTuple):
    client: triton.InferenceServerClient
    address: str
    repository: Path


@contextmanager
def serve() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "host": "127.0.0.1",
            "grpc_port": free_port(),
            "http_port": free_port(),
            "metrics_endpoint": None,
            "debug": False,
            # The model runs in the server's own process. A worker would add a hop, and several
            # would each see only some of a stream's steps.
            "parallel_workers": 0,
            "metrics_dir": f"{folder}/metrics",
            "environments_dir": f"{folder}/environments",
        }
        Path(folder, "settings.json").write_text(json.dumps(settings))
        address = f"127.0.0.1:{settings['grpc_port']}"
        with (
            running([Path(sysconfig.get_path("scripts"), "mlserver"), "start", folder]) as process,
            triton.InferenceServerClient(address) as client,
        ):
            inference_client.wait_until_ready(client, process)
            yield Server(client, address, Path(folder))


@contextmanager
def network(server: Server, **fields: Any) -> Iterator[Call]:
    """Unary only: its streams don't wrap their replies as tritonclient expects."""
    load, name = Load(**fields), uuid.uuid4().hex
    settings = {
        "name": name,
        "implementation": "benchmarks.contenders.mlserver_network.Runtime",
        "parameters": {"extra": fields},
        "max_batch_size": load.callers,
        "max_batch_time": MAX_BATCH_SECONDS if load.callers > 1 else 0,
    }
    (server.repository / name).mkdir()
    (server.repository / name / "model-settings.json").write_text(json.dumps(settings))
    requests = load.requests()
    if load.is_stateful:  # It has no sequences, so an input says whose state to use.
        for feeds in requests:
            for caller, feed in enumerate(feeds):
                feed["stream"] = np.array([[caller]])
    server.client.load_model(name)
    try:
        with inference_client.sending(
            server.address, name, requests, load.output, streamed=False, in_sequences=False
        ) as call:
            yield call
    finally:
        server.client.unload_model(name)
