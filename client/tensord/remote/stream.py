"""One `Execute` stream: what is sent on it, and the replies that come back."""

import collections
import threading
from collections.abc import Callable, Sequence

from tensord.ir.dtypes import HostArray
from tensord.remote.request import Definition, Request
from tensord.remote.wires import Wire
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import framing
from tensord.wire.graphs import MAX_DEFINED_WEIGHT

# Each defined program takes memory on the server, so one that has gone unused is forgotten.
_MAX_DEFINED = 256
_MAX_WEIGHT = MAX_DEFINED_WEIGHT // 16
# Enough to make a message's own cost small. The server must weigh a much larger one first.
_JOINED_BYTES = 24 << 10


class Stream:
    def __init__(self, wire: Wire, moved: Callable[[int], None]) -> None:
        """`moved` is told of each piece of an attachment, either way."""
        self._wire, self.moved, self.cancel = wire, moved, wire.cancel
        # Guards all below. The wire takes one message at a time, and the rest wait here.
        self._lock = threading.Lock()
        self._is_sending = False
        self._outbox: collections.deque[Request] = collections.deque()
        # The weights of the programs defined on this stream, least recently used first.
        self._defined: dict[int, int] = {}
        self._defined_weight = 0

    def send(self, request: Request) -> None:
        with self._lock:
            self._outbox.append(request)
            if not self._is_sending:
                self._send_waiting()

    def sent(self) -> None:
        with self._lock:
            self._send_waiting()

    def _send_waiting(self) -> None:
        self._is_sending = True
        while self._outbox:
            message, attachments = self._next_commands()
            if not self._wire.send(message, attachments, self):
                return
        self._is_sending = False

    def receive(self) -> tuple[Sequence[pb.Reply], int, Sequence[HostArray]]:
        """Blocks for some replies, with their size and the attachments of the last.

        It also keeps the sending going. Only one thread at a time may call it.
        """
        data = self._wire.receive()
        replies = pb.ExecuteResponse.FromString(data).replies[:]
        if not replies or not replies[-1].attachments:
            return replies, len(data), ()
        arrays = [*map(framing.allocate, replies[-1].attachments)]
        self._wire.fill(arrays, self)
        return replies, len(data), arrays

    def _next_commands(self) -> tuple[bytes, Sequence[HostArray]]:
        """Messages cost more than bytes, so the commands that are waiting go as one."""
        parts: list[bytes] = []
        size = 0
        while self._outbox and size < _JOINED_BYTES:
            request = self._outbox.popleft()
            if request.definition is not None:
                size += self._define(request, request.definition, parts)
            parts.append(request.message)
            size += len(request.message)
            if request.sends:
                break
        if self._is_above(1):
            parts.append(self._forget_oldest())
        return b"".join(parts), request.sends

    def _define(self, request: Request, definition: Definition, parts: list[bytes]) -> int:
        is_new = self._defined.pop(definition.id, None) is None
        self._defined[definition.id] = definition.weight
        if not is_new:
            return 0
        self._defined_weight += definition.weight
        parts.append(definition.message)
        request.traffic.bytes_sent += len(definition.message)
        return len(definition.message)

    def _is_above(self, share: float) -> bool:
        return (
            len(self._defined) > share * _MAX_DEFINED or self._defined_weight > share * _MAX_WEIGHT
        )

    def _forget_oldest(self) -> bytes:
        forget = []
        while self._is_above(0.75) and len(self._defined) > 1:
            forget.append(next(iter(self._defined)))
            self._defined_weight -= self._defined.pop(forget[-1])
        return pb.ExecuteRequest(forget=forget).SerializeToString()
