"""Carries a client's commands, for all its sessions, and resends them if the stream breaks.

One thread reads replies at a time. A blocking caller that finds nobody reading reads for itself,
since handing a reply from one thread to another costs a fifth of a round trip. Otherwise the pump
thread reads until nothing is pending.
"""

import collections
import functools
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence

import grpc

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    UnavailableError,
)
from tensord.remote.call import Ended
from tensord.remote.request import Request, Traffic
from tensord.remote.stream import Stream
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.errors import from_status

# How long calls wait for a server that cannot be reached, unless their timeout is shorter.
RECONNECT_SECONDS = 30.0
_PING_SECONDS = 1.0
# Submitting blocks while this much is unanswered.
_WINDOW_COMMANDS = 2048
_WINDOW_BYTES = 256 << 20
_RETRYABLE = (
    grpc.StatusCode.OK,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
)


class Connection:
    def __init__(self, address: str, channel: grpc.Channel, token: str | None, timeout: float):
        self.address, self.timeout = address, timeout
        self.patience = RECONNECT_SECONDS
        # The bytes of large tensors moved so far, either way, for progress bars.
        self.transferred = 0
        # The named sessions that are open. A server that has restarted must be told of them.
        self.attended: collections.Counter[str] = collections.Counter()
        self._channel = channel
        self._metadata = [("tensord-client", secrets.token_hex(16))]
        if token:
            self._metadata.append(("authorization", f"Bearer {token}"))

        # Guards all below. It is never held while waiting on the network.
        self._lock = threading.Lock()
        self._has_room = threading.Condition(self._lock)
        self._stream: Stream | None = None
        # The last stream that we ended ourselves. Its next reader finds out, and opens another.
        self._cancelled: Stream | None = None
        self._sequence = 0
        self._pending: dict[int, Request] = {}
        self._pending_bytes = 0
        self._is_reading = False
        self._is_closed = False
        # Since when and why the server cannot be reached.
        self._outage: tuple[float, str] | None = None

        self._pump_wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Runs a function soon in another thread. It takes no lock, so finalizers can call it.
        self.defer = self._chores.put
        for work in (self._pump, self._keep):
            threading.Thread(target=work, name=f"tensord{work.__name__}", daemon=True).start()

    def send(
        self, request: Request, message: pb.ExecuteRequest, attachments: Sequence[HostArray] = ()
    ) -> None:
        """Sends the message's one command. Unless the request has `on_done`, waits for its end."""
        command = message.commands[0]
        request.session = session = command.session
        request.deadline = time.monotonic() + self.timeout
        blocks = request.on_done is None
        with self._lock:
            if self._is_closed:
                raise FailedPreconditionError("the client is closed")
            request.sequence = command.sequence = self._sequence = self._sequence + 1
            self._pending[request.sequence] = request
            for oldest in self._pending.values():
                if oldest.session == session:
                    command.acknowledged = oldest.sequence
                    break
            request.message, request.sends = message.SerializeToString(), attachments
            request.size = size = len(request.message)
            if attachments:
                request.size = size = size + sum(array.nbytes for array in attachments)
            self._pending_bytes += size
            reads = blocks and not self._is_reading
            if blocks and not reads:
                request.latch = threading.Lock()
                request.latch.acquire()
            elif not self._is_reading and not blocks:
                self._pump_wakes.put(None)
            self._is_reading = True
            request.traffic.round_trips += 1
            request.traffic.bytes_sent += size
            if self._stream is not None:
                self._stream.send(request)
        if blocks:
            self._wait(request)

    def wait_for_room(self) -> None:
        if self._is_full():
            with self._has_room:
                self._has_room.wait_for(lambda: not self._is_full())

    def _is_full(self) -> bool:
        return len(self._pending) >= _WINDOW_COMMANDS or self._pending_bytes >= _WINDOW_BYTES

    def _wait(self, request: Request) -> None:
        try:
            if request.latch is not None:
                request.latch.acquire()
            while not request.is_done:
                self._receive()
        except BaseException:
            self._abandon([request], lambda: UnavailableError("the call was interrupted"))
            raise
        finally:
            if request.latch is None:
                with self._lock:
                    self._is_reading = bool(self._pending)
                    if self._is_reading:
                        self._pump_wakes.put(None)

    def _pump(self) -> None:
        while not self._is_closed:
            self._pump_wakes.get()
            while self._has_pending_or_stop_reading():
                self._receive()

    def _has_pending_or_stop_reading(self) -> bool:
        with self._lock:
            self._is_reading = bool(self._pending)
            return self._is_reading

    def _receive(self) -> None:
        if (stream := self._stream or self._open()) is None:
            return None
        try:
            replies, size, attachments = stream.receive()
        except Ended as end:
            return self._broke(stream, end.code, end.details)
        except MemoryError:
            return self._broke(stream, grpc.StatusCode.DATA_LOSS, "no memory here for the reply")
        if self._outage is not None:
            self._outage = None
            for session in +self.attended:
                self.defer(functools.partial(self._ping, session))
        answered = []
        with self._lock:
            for reply in replies:
                if (request := self._take(reply.sequence)) is not None:
                    request.reply = reply
                    request.traffic.bytes_received += (
                        size if len(replies) == 1 else reply.ByteSize()
                    )
                    if attachments and reply.attachments:
                        request.attachments = attachments
                        request.traffic.bytes_received += sum(reply.attachments)
                    answered.append(request)
        for request in answered:
            request.finish()
        return None

    def _open(self) -> Stream | None:
        with self._lock:
            if self._stream is None and self._pending:
                self._stream = Stream(self._channel, self._metadata, self._count_chunk)
                for request in self._pending.values():
                    self._stream.send(request)
            return self._stream

    def _count_chunk(self, size: int) -> None:
        self.transferred += size

    def _broke(self, stream: Stream, code: grpc.StatusCode, details: str) -> None:
        stream.cancel()
        with self._lock:
            self._stream = None
            pending = list(self._pending.values())
        if stream is self._cancelled:
            return
        if code not in _RETRYABLE:
            self._abandon(pending, lambda: from_status(code, details))
            return
        if self._outage is not None:
            time.sleep(0.05)
        self._outage = (self._outage[0] if self._outage else time.monotonic(), details)

    def _take(self, sequence: int) -> Request | None:
        """Removes a request from those pending. Hold the lock."""
        if (request := self._pending.pop(sequence, None)) is not None:
            if self._pending_bytes >= _WINDOW_BYTES or len(self._pending) >= _WINDOW_COMMANDS - 1:
                self._has_room.notify_all()
            self._pending_bytes -= request.size
        return request

    def _abandon(self, requests: Sequence[Request], error: Callable[[], Error]) -> None:
        """Fails requests. The stream goes too, as it may be sending from their callers' arrays."""
        with self._lock:
            taken = [request for request in requests if self._take(request.sequence)]
            self._cancelled = self._stream
            if self._stream is not None:
                self._stream.cancel()
        for request in taken:
            request.error = error()
            request.finish()

    def _keep(self) -> None:
        """Runs chores, enforces deadlines, and keeps a stream open."""
        last_sequence, last_active = 0, 0.0
        while not self._is_closed:
            try:
                self._chores.get(timeout=min(0.25, self.timeout / 8))()
            except queue.Empty:
                pass
            except Error:
                continue  # The client was closed meanwhile.
            self._fail_overdue()
            if self._pending or self._sequence != last_sequence:
                last_sequence, last_active = self._sequence, time.monotonic()
            elif last_sequence and time.monotonic() > last_active + _PING_SECONDS:
                self.defer(self._ping)

    def _ping(self, session: str = "") -> None:
        """A stream's end shows only to a reader, and without a stream our sessions would expire."""
        ignored = Request(Traffic(), on_done=lambda _: None)
        self.send(ignored, pb.ExecuteRequest(commands=[pb.Command(session=session)]))

    def _fail_overdue(self) -> None:
        now, outage = time.monotonic(), self._outage
        # A request is overdue if its deadline is before this.
        cutoff = now
        if outage is not None and now - outage[0] >= self.patience:
            cutoff += max(self.timeout - self.patience, 0)
        with self._lock:
            oldest = next(iter(self._pending.values()), None)
            if oldest is None or oldest.deadline > cutoff:
                return
            overdue = [request for request in self._pending.values() if request.deadline <= cutoff]
        if outage is not None:
            message = f"cannot reach the server at {self.address}: {outage[1]}"
            self._abandon(overdue, lambda: UnavailableError(message))
        else:
            message = f"no reply within {self.timeout:g} s; the step may still apply"
            self._abandon(overdue, lambda: DeadlineExceededError(message))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            pending = list(self._pending.values())
        self._abandon(pending, lambda: UnavailableError("the client was closed during the call"))
        self._pump_wakes.put(None)
        self._channel.close()

    def drain(self) -> None:
        """Waits until every command sent so far is answered or has failed."""
        last = self._sequence
        while True:
            with self._lock:
                if not any(r.session and r.sequence <= last for r in self._pending.values()):
                    return
            time.sleep(0.002)
