"""One `ModelStreamInfer` stream. Its requests run side by side, and its answers go as they come."""

import asyncio
import contextlib
import functools
import itertools
import time
from typing import Any

import grpc

from tensord.wire.errors import encode_error
from tensord_server.engine.demand import Demand
from tensord_server.engine.turns import TURN_SECONDS
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.gate import Ending
from tensord_server.rpc.inference.calls import Answer, Calls
from tensord_server.rpc.inference.parameters import ASKS_FOR_FINAL_MARK, FINAL_MARK
from tensord_server.rpc.inference.v1 import inference_pb2 as pb
from tensord_server.rpc.span import Span

# The stream is not read while its unanswered requests are this many, or hold this much with their
# outputs. So a client that reads slowly holds back itself, and takes little memory from others.
MAX_UNANSWERED = 1024
MAX_HELD_BYTES = 64 << 20
# What a request's outputs are expected to take, until the stream has seen any.
_FIRST_GUESS_BYTES = 1 << 20


class Stream:
    def __init__(
        self,
        rpc: grpc.aio.ServicerContext[bytes, bytes],
        caller: Caller,
        demand: Demand,
        calls: Calls,
    ) -> None:
        self._rpc, self._caller, self._demand, self._calls = rpc, caller, demand, calls
        self._numbers = itertools.count(1)
        self._is_accepting = True
        # Each answer, with the bytes that are held until it is written.
        self._outbox: asyncio.Queue[tuple[Answer, int]] = asyncio.Queue()
        self._unanswered = self._held_bytes = 0
        self._expected_bytes = _FIRST_GUESS_BYTES
        self._answered = asyncio.Event()

    async def serve(self, ending: Ending) -> None:
        """Until the client ends its side or it must end, and all that was read is answered."""
        reading, writing = asyncio.create_task(self._read()), asyncio.create_task(self._write())
        try:
            ends: list[asyncio.Future[Any]] = [reading, ending]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            self._is_accepting = False
            while self._unanswered:
                await self._next_answer()
            if not (reading.done() and reading.result()):
                raise ending.result()
        except grpc.aio.BaseError:
            pass  # The client went away.
        finally:
            reading.cancel()
            writing.cancel()
            self._demand.withdraw()

    async def _read(self) -> bool:
        """Whether it took every request that the client had."""
        turns = self._demand.turns
        while isinstance(data := await self._rpc.read(), bytes):
            if turns.spent > TURN_SECONDS:
                await turns.wait()
            if not self._is_accepting:
                return False
            start = time.monotonic()
            self._accept(data)
            turns.spent += time.monotonic() - start
            while self._unanswered >= MAX_UNANSWERED or self._held_bytes >= MAX_HELD_BYTES:
                await self._next_answer()
        return True

    def _accept(self, data: bytes) -> None:
        self._unanswered += 1
        self._held_bytes += len(data) + self._expected_bytes
        span = Span("inference", "model_stream_infer", self._caller, next(self._numbers))
        deliver = functools.partial(self._deliver, span, len(data), self._expected_bytes)
        self._calls.submit(span, self._demand, data, deliver)

    def _deliver(self, span: Span, request_bytes: int, expected_bytes: int, answer: Answer) -> None:
        span.end()
        size = self._expected_bytes = sum([x.storage.nbytes for x in answer.outputs.values()])
        self._held_bytes += size - expected_bytes
        self._outbox.put_nowait((answer, request_bytes + size))

    async def _write(self) -> None:
        while True:
            await self._send(*await self._outbox.get())

    async def _send(self, answer: Answer, held_bytes: int) -> None:
        # If the client is gone, the answers still have to be counted off.
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            await self._rpc.write(_encode(answer))
        self._unanswered -= 1
        self._held_bytes -= held_bytes
        self._answered.set()

    async def _next_answer(self) -> None:
        self._answered.clear()
        await self._answered.wait()


def _encode(answer: Answer) -> bytes:
    message = pb.ModelStreamInferResponse()
    answer.fill(message.infer_response)
    if answer.error is not None:
        message.error_message = encode_error(answer.error).message
    if ASKS_FOR_FINAL_MARK in answer.request.parameters:
        message.infer_response.parameters[FINAL_MARK].bool_param = True
    return message.SerializeToString()
