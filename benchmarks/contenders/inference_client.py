"""A load sent through tritonclient, to any server of the Open Inference Protocol."""

import queue
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from benchmarks.contenders import Call
from benchmarks.networks import Feed


def wait_until_ready(client: triton.InferenceServerClient, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with suppress(triton.InferenceServerException):
            if client.is_server_ready():
                return
        time.sleep(0.1)
    raise RuntimeError(f"the server exited with status {server.returncode}")


@contextmanager
def sending(
    address: str,
    model: str,
    requests: list[list[Feed]],
    output: str,
    *,
    streamed: bool,
    in_sequences: bool,
) -> Iterator[Call]:
    """Each call takes every caller through its steps, and gives their last outputs."""
    replies: queue.SimpleQueue[triton.InferResult | Exception] = queue.SimpleQueue()
    callers, is_new = range(len(requests[0])), True

    def receive(result: triton.InferResult, error: Exception | None) -> None:
        replies.put(error or result)

    def send(caller: int, step: int, **marks: bool) -> None:
        inputs = _inputs(requests[step][caller])
        options: dict[str, Any] = {"request_id": str(caller)}
        if in_sequences:
            options.update(marks, sequence_id=caller + 1)
        if streamed:
            client.async_stream_infer(model, inputs, **options)
        elif len(callers) > 1:
            client.async_infer(model, inputs, receive, **options)
        else:
            replies.put(client.infer(model, inputs, **options))

    def call(*, ends: bool = False) -> list[np.ndarray]:
        nonlocal is_new
        outputs: list[list[np.ndarray]] = [[] for _ in callers]
        for caller in callers:
            send(caller, 0, sequence_start=is_new)
        is_new = False
        for _ in range(len(requests) * len(callers)):
            if isinstance(reply := replies.get(), Exception):
                raise reply
            caller = int(reply.get_response().id)
            outputs[caller].append(reply.as_numpy(output))
            if (step := len(outputs[caller])) < len(requests):
                send(caller, step, sequence_end=ends and step == len(requests) - 1)
        return [steps[-1] for steps in outputs]

    # A client has one stream, so each of the cases that take turns needs its own.
    with triton.InferenceServerClient(address) as client:
        if streamed:
            client.start_stream(receive)
        yield call
        call(ends=True)  # Triton keeps a model until its sequences have ended.


def _inputs(feed: Feed) -> list[triton.InferInput]:
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feed.items()
    ]
