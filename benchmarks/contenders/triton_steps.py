"""The workloads on Triton, through each kind of client that it has."""

import json
import math
import queue
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype
from tritonclient.utils import shared_memory as regions

from benchmarks.contenders import Call
from benchmarks.contenders.triton import ADDRESS, TYPES
from benchmarks.contenders.triton import serve as serve
from benchmarks.drivers import BLOCKING, DRIVERS, Pattern, Steps
from benchmarks.workloads import WORKLOADS

MODEL = Path(__file__).with_name("triton_model.py")

Client = triton.InferenceServerClient


@contextmanager
def over_grpc(
    server: Client, workload: str, streamed: bool, driver: str = "blocking"
) -> Iterator[Call]:
    pattern = DRIVERS[driver].pattern
    replies = [queue.SimpleQueue() for _ in range(pattern.sessions)]

    def receive(result: triton.InferResult, error: Exception | None) -> None:
        for waiting in replies if error else [replies[int(result.get_response().id)]]:
            waiting.put(error or result)

    def read(session: int) -> np.ndarray:
        if isinstance(reply := replies[session].get(), Exception):
            raise reply
        return reply.as_numpy("y")

    def filled(session: int) -> list[triton.InferInput]:
        return [port.set_data_from_numpy(x) for port, x in inputs[session]]

    def submit(session: int) -> int:
        if streamed:
            client.async_stream_infer(model, filled(session), request_id=str(session))
        else:
            client.async_infer(model, filled(session), receive, request_id=str(session))
        return session

    def call(session: int) -> np.ndarray:
        if streamed:
            return read(submit(session))
        return client.infer(model, filled(session), request_id=str(session)).as_numpy("y")

    inputs = [_inputs(workload, pattern, session) for session in range(pattern.sessions)]
    steps = Steps(call, submit, lambda sessions: list(map(read, sessions)))
    # A client has one stream, so each of the cases that take turns needs its own.
    with _loaded(server, workload, pattern) as model, Client(ADDRESS) as client:
        if streamed:
            client.start_stream(receive)
        with DRIVERS[driver].drive(steps) as driven:
            yield driven


@contextmanager
def shared_memory(client: Client, workload: str) -> Iterator[Call]:
    """Tensors go through system shared memory. The output is read in place, without a copy."""
    inputs, output = _inputs(workload, BLOCKING, 0), triton.InferRequestedOutput("y")
    count = math.prod(WORKLOADS[workload].output_shape)
    with _loaded(client, workload, BLOCKING) as model, ExitStack() as opened:
        sources = [(opened.enter_context(_region(client, p, x.nbytes)), x) for p, x in inputs]
        result = opened.enter_context(_region(client, output, 4 * count))
        ports = [port for port, _ in inputs]

        def call() -> np.ndarray:
            for region, x in sources:
                regions.set_shared_memory_region(region, [x])
            client.infer(model, ports, outputs=[output], request_id="0")
            return regions.get_contents_as_numpy(result, np.float32, [count])

        yield call


@contextmanager
def _region(client: Client, port: Any, size: int) -> Iterator[Any]:
    name = uuid.uuid4().hex
    region = regions.create_shared_memory_region(name, f"/{name}", size)
    try:
        client.register_system_shared_memory(name, f"/{name}", size)
        port.set_shared_memory(name, size)
        yield region
        client.unregister_system_shared_memory(name)
    finally:
        regions.destroy_shared_memory_region(region)


def _inputs(workload: str, pattern: Pattern, session: int) -> list[tuple[Any, np.ndarray]]:
    arrays = [x if pattern == BLOCKING else x[None] for x in WORKLOADS[workload].inputs(session)]
    return [
        (triton.InferInput(f"x{i}", x.shape, np_to_triton_dtype(x.dtype)), x)
        for i, x in enumerate(arrays)
    ]


@contextmanager
def _loaded(client: Client, workload: str, pattern: Pattern) -> Iterator[str]:
    """The name of a new model with fresh state."""
    parameters = {"workload": workload, "sessions": str(pattern.sessions)}
    config: dict[str, Any] = {
        "backend": "python",
        "input": [
            {"name": f"x{i}", "data_type": TYPES[x.dtype.name], "dims": x.shape}
            for i, x in enumerate(WORKLOADS[workload].inputs())
        ],
        "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1]}],
        "instance_group": [{"kind": "KIND_CPU", "count": 1}],
        "parameters": {name: {"string_value": value} for name, value in parameters.items()},
    }
    if pattern != BLOCKING:
        # The batcher hands all waiting requests to Python at once, which saves most of their cost.
        config |= {"max_batch_size": max(pattern), "dynamic_batching": {}}
    model, files = uuid.uuid4().hex, {"file:1/model.py": MODEL.read_bytes()}
    client.load_model(model, config=json.dumps(config), files=files)
    try:
        yield model
    finally:
        client.unload_model(model)
