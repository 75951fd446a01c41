"""One `Execute` stream: what is sent on it, and the replies that come back."""

import queue
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from tensord.ir.dtypes import HostArray
from tensord.remote.request import Definition, Request
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import framing
from tensord.wire.graphs import MAX_DEFINED_WEIGHT

EXECUTE = "/tensord.v1.Runtime/Execute"


class Stream:
    def __init__(self, channel: grpc.Channel, metadata: Sequence[tuple[str, str]]) -> None:
        self._outbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self.send = self._outbox.put
        # The weights of the programs defined on this stream, least recently used first.
        self._defined: dict[int, int] = {}
        self._defined_weight = 0
        execute: Any = channel.stream_stream(EXECUTE)
        self._call = execute(self._messages(), metadata=tuple(metadata))

    @property
    def has_ended(self) -> bool:
        return bool(self._call.done())

    def cancel(self) -> None:
        self._call.cancel()
        self._outbox.put(None)

    def receive(self) -> tuple[Sequence[pb.Reply], int, Sequence[HostArray]]:
        """Blocks for some replies, with their size and the attachments of the last.

        Only one thread at a time may call it.
        """
        data = next(self._call)
        replies = pb.ExecuteResponse.FromString(data).replies[:]
        if not replies or not replies[-1].attachments:
            return replies, len(data), ()
        assembler = framing.Assembler(replies[-1].attachments)
        while not assembler.is_complete:
            chunk = framing.chunk_in(next(self._call))
            assert chunk is not None
            assembler.add(chunk)
        return replies, len(data), assembler.arrays

    def _messages(self) -> Iterator[bytes]:
        """Runs in gRPC's thread. Messages cost more than bytes, so what waits goes as one."""
        while (request := self._outbox.get()) is not None:
            parts: list[bytes] = []
            size = 0
            while True:
                if request.definition is not None:
                    size += self._define(request, request.definition, parts)
                message, attachments, _ = request.packet
                parts.append(message)
                size += len(message)
                if attachments or size >= framing.CHUNK_BYTES or self._outbox.empty():
                    break
                if (request := self._outbox.get()) is None:
                    return
            if self._defined_weight > MAX_DEFINED_WEIGHT // 16:
                parts.append(self._forget_oldest())
            del request
            yield b"".join(parts)
            for array in attachments:
                yield from framing.chunks(array)
            attachments = array = ()  # type: ignore[assignment]

    def _define(self, request: Request, definition: Definition, parts: list[bytes]) -> int:
        is_new = self._defined.pop(definition.id, None) is None
        self._defined[definition.id] = definition.weight
        if not is_new:
            return 0
        self._defined_weight += definition.weight
        parts.append(definition.message)
        request.traffic.bytes_sent += len(definition.message)
        return len(definition.message)

    def _forget_oldest(self) -> bytes:
        forget = []
        while self._defined_weight > MAX_DEFINED_WEIGHT // 32 and len(self._defined) > 1:
            forget.append(next(iter(self._defined)))
            self._defined_weight -= self._defined.pop(forget[-1])
        return pb.ExecuteRequest(forget=forget).SerializeToString()
