"""A bare gRPC stream echo: the least that a round trip to a Python server can cost."""

import queue
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import grpc
import uvloop

from benchmarks.contenders import Call, free_port, running

MESSAGE = bytes(64)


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


async def _echo(_: object, context: grpc.aio.ServicerContext) -> None:
    while (message := await context.read()) is not grpc.aio.EOF:
        await context.write(message)


async def _listen(address: str) -> None:
    methods = {"Stream": grpc.stream_stream_rpc_method_handler(_echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_listen(sys.argv[1]))
