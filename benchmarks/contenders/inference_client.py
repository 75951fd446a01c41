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
    rounds: Iterator[list[dict[str, np.ndarray]]],
    output: str,
    *,
    streamed: bool,
    in_sequences: bool,
) -> Iterator[Call]:
    """Each call sends a round, on one stream or as unary calls at once, and joins its outputs."""
    replies: queue.SimpleQueue[triton.InferResult | Exception] = queue.SimpleQueue()
    is_first = True

    def receive(result: triton.InferResult, error: Exception | None) -> None:
        replies.put(error or result)

    def call(is_last: bool = False) -> np.ndarray:
        nonlocal is_first
        feeds = next(rounds)
        for caller, feed in enumerate(feeds):
            options: dict[str, Any] = {"request_id": str(caller)}
            if in_sequences:
                options.update(
                    sequence_id=caller + 1, sequence_start=is_first, sequence_end=is_last
                )
            if streamed:
                client.async_stream_infer(model, _inputs(feed), **options)
            elif len(feeds) > 1:
                client.async_infer(model, _inputs(feed), receive, **options)
            else:
                replies.put(client.infer(model, _inputs(feed), **options))
        is_first, outputs = False, {}
        for _ in feeds:
            if isinstance(reply := replies.get(), Exception):
                raise reply
            outputs[int(reply.get_response().id)] = reply.as_numpy(output)
        return np.concatenate([outputs[caller] for caller in range(len(feeds))])

    # A client has one stream, so each of the cases that take turns needs its own.
    with triton.InferenceServerClient(address) as client:
        if streamed:
            client.start_stream(receive)
        yield call
        call(is_last=True)  # Triton keeps a model until its sequences have ended.


def _inputs(feed: dict[str, np.ndarray]) -> list[triton.InferInput]:
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feed.items()
    ]
