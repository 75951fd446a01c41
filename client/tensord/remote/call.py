"""A two-way gRPC call that runs in the threads that use it.

grpcio's public stream sends from one helper thread and polls from another, and those hops cost more
than all else that the client does for a tiny step. So this module, and no other, uses the layer
beneath, on which grpcio's own blocking calls are written.

That layer frees a call when its last event is taken, or when a signal interrupts the wait, and to
ask for another event then would crash the process. So `_due` may err low, but never high.
"""

import contextlib
import itertools
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
import grpc._cython.cygrpc as cygrpc

from tensord.ir.dtypes import HostArray
from tensord.remote.wires import Ended, Progress
from tensord.wire import framing

_EXECUTE = b"/tensord.v1.Runtime/Execute"
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_OPENED, _ENDED, _SENT, _RECEIVED = range(4)
_LOCKING = (threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__)


def unlock_after(interrupt: BaseException) -> None:
    """Frees the channel's lock, if the interrupt came as grpcio was taking or leaving it."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_code in _LOCKING:
            with contextlib.suppress(RuntimeError):  # This thread does not hold it.
                frame.f_locals["self"].release()


class Call:
    """A `Wire`."""

    def __init__(self, channel: Any, metadata: Sequence[tuple[str, str]]) -> None:
        batches = (
            ((cygrpc.SendInitialMetadataOperation(tuple(metadata), 0),), _OPENED),
            ((cygrpc.ReceiveInitialMetadataOperation(0),), _OPENED),
            ((cygrpc.ReceiveStatusOnClientOperation(0),), _ENDED),
        )
        self._call = channel._channel.segregated_call(0, _EXECUTE, None, None, None, None, batches)
        self._lock = threading.Lock()
        self._due = len(batches)
        self._status: tuple[grpc.StatusCode, str] | None = None
        self._is_interrupted = False
        # gRPC takes one message at a time. While one is on its way: what follows, and who waits.
        self._sending: tuple[Iterator[bytes] | None, Progress] | None = None

    def send(self, message: bytes, attachments: Sequence[HostArray], progress: Progress) -> bool:
        chunks = itertools.chain(*map(framing.chunks, attachments)) if attachments else None
        self._sending = chunks, progress
        self._start(cygrpc.SendMessageOperation(message, 0), _SENT)
        return False

    def _send_more(self) -> None:
        assert self._sending is not None
        chunks, progress = self._sending
        if chunks is None or (chunk := next(chunks, None)) is None:
            self._sending = None
            return progress.sent()
        progress.moved(len(chunk))
        return self._start(cygrpc.SendMessageOperation(chunk, 0), _SENT)

    def fill(self, attachments: Sequence[HostArray], progress: Progress) -> None:
        assembler = framing.Assembler(attachments)
        while not assembler.is_complete:
            chunk = framing.chunk_in(self.receive())
            assert chunk is not None
            assembler.add(chunk)
            progress.moved(len(chunk))

    def receive(self) -> bytes:
        if self._is_interrupted:
            raise Ended(grpc.StatusCode.CANCELLED, "a wait was interrupted")
        self._is_interrupted = True
        self._start(cygrpc.ReceiveMessageOperation(0), _RECEIVED)
        while self._status is None or self._due > 0:
            event = self._call.next_event()
            with self._lock:
                self._due -= 1
            if event.tag == _RECEIVED:
                if (message := event.batch_operations[0].message()) is not None:
                    self._is_interrupted = False
                    return message  # type: ignore[no-any-return]
            elif event.tag == _SENT:
                if event.success and self._status is None:
                    self._send_more()
            elif event.tag == _ENDED:
                status = event.batch_operations[0]
                self._status = _CODES[status.code()], status.details() or ""
        raise Ended(*self._status)

    def cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "cancelled by the client")

    def _start(self, operation: Any, tag: int) -> None:
        with self._lock:
            if self._call.operate((operation,), tag):
                self._due += 1
