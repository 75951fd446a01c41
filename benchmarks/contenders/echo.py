"""Bare gRPC echoes: the least that a round trip to a Python server can cost."""

import queue
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import grpc
import numpy as np
import uvloop

from benchmarks.contenders import Call, free_port, running
from benchmarks.workloads import WORKLOADS

MESSAGE = bytes(64)
COMPUTED = "counter", "lstm", "train"


@contextmanager
def serve() -> Iterator[grpc.Channel]:
    address = f"127.0.0.1:{free_port()}"
    with (
        running([sys.executable, "-m", __name__, address]),
        grpc.insecure_channel(address) as channel,
    ):
        grpc.channel_ready_future(channel).result(timeout=60)
        yield channel


@contextmanager
def stream(channel: grpc.Channel) -> Iterator[Call]:
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    replies = channel.stream_stream("/Echo/Stream")(iter(requests.get, None))

    def call() -> bytes:
        requests.put(MESSAGE)
        return next(replies)

    try:
        yield call
    finally:
        requests.put(None)


@contextmanager
def unary(channel: grpc.Channel, workload: str) -> Iterator[Call]:
    """Raw bytes each way, and between them the workload's step on NumPy."""
    method, (x,) = channel.unary_unary(f"/Echo/{workload}"), WORKLOADS[workload].inputs()
    yield lambda: np.frombuffer(method(x.tobytes()), np.float32)


def _computing(workload: str) -> Callable[[bytes, object], Awaitable[bytes]]:
    advance, shape = WORKLOADS[workload].in_process(), WORKLOADS[workload].input_shape

    async def answer(message: bytes, _: object) -> bytes:
        return advance(0, np.frombuffer(message, np.float32).reshape(shape)).tobytes()

    return answer


async def _echo(_: object, context: grpc.aio.ServicerContext) -> None:
    while (message := await context.read()) is not grpc.aio.EOF:
        await context.write(message)


async def _listen(address: str) -> None:
    methods = {"Stream": grpc.stream_stream_rpc_method_handler(_echo)}
    for workload in COMPUTED:
        methods[workload] = grpc.unary_unary_rpc_method_handler(_computing(workload))
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_listen(sys.argv[1]))
