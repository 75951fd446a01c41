"""Carries a client's commands, for all its sessions, and resends them if the stream breaks.

One thread reads replies at a time. A blocking caller that finds nobody reading reads for itself,
since handing a reply from one thread to another costs a fifth of a round trip. Otherwise the pump
thread reads until nothing is pending.

Ctrl-C can stop a caller between any two lines. `send` then gives up that one request and the
stream, so no state here may be left in a form that those two steps don't repair.
"""

import atexit
import collections
import contextlib
import functools
import os
import queue
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import grpc

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    UnavailableError,
)
from tensord.remote.call import Call, unlock_after
from tensord.remote.request import Request, Traffic
from tensord.remote.shortcut import open_shortcut
from tensord.remote.stream import Stream
from tensord.remote.wires import Ended, Wire
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import framing
from tensord.wire.errors import from_status
from tensord.wire.shortcut import INLINE_BYTES

# How long calls wait for a server that cannot be reached, unless their timeout is shorter.
RECONNECT_SECONDS = 30.0
# After this long a silence, the server may have forgotten what it applied, so nothing is resent.
_RESEND_SECONDS = 300.0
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
_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE.value[0]
_PUMP = object()


class Connection:
    # With replicas: the routing key of its streams, and who last said that it serves them.
    key = replica = ""

    def __init__(
        self,
        address: str,
        channel: grpc.Channel,
        token: str | None,
        timeout: float,
        *,
        shortcut: bool = False,
    ):
        self.address, self.timeout = address, timeout
        # Equal for connections that see the same sessions.
        self.identity = address, token
        self.patience = RECONNECT_SECONDS
        self.tick_seconds = min(0.25, timeout / 8)
        # The bytes of large tensors moved so far, either way, for progress bars.
        self.transferred = 0
        self.has_shortcut = False
        # The named sessions that are open. A server that has restarted must be told of them.
        self.attended: collections.Counter[str] = collections.Counter()
        # When the server could not be told of one, as while its database is down. Oldest first.
        self._untold: collections.deque[tuple[float, str]] = collections.deque()
        self._channel, self._tries_shortcut = channel, shortcut
        self._metadata = [("tensord-client", secrets.token_hex(16))]
        if token:
            self._metadata.append(("authorization", f"Bearer {token}"))
        # Once it takes no more commands: why.
        self._closed: str | None = None

        # Guards all below. It is never held while waiting on the network.
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        # The last stream that we ended ourselves. Its reader finds out, and opens another.
        self._cancelled: Stream | None = None
        self._sequence = 0
        # The last sequence that went on any stream before the present one.
        self._sent_before = 0
        self._pending: dict[int, Request] = {}
        self._pending_bytes = 0
        # The request whose caller is reading, or `_PUMP`, or None.
        self._reader: object = None
        # Those that the reader has taken and has yet to finish.
        self._answered: collections.deque[Request] = collections.deque()
        # By the wall clock, which also counts the time that the machine sleeps.
        self._heard_at = time.time()
        # Since when and why the server cannot be reached.
        self._outage: tuple[float, str] | None = None
        # The last sequence that `look_after` saw, and when it last saw anything happen.
        self._active = 0, 0.0

        self._pump_wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._chores: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Runs a function soon in another thread. It takes no lock, so finalizers can call it.
        self.defer = self._chores.put
        self._start_threads()
        _connections.add(self)

    def _start_threads(self) -> None:
        for work in (self._pump, self._keep):
            threading.Thread(target=work, name=f"tensord{work.__name__}", daemon=True).start()

    def check_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError(self._closed)

    def new_attachments(self) -> framing.Attachments:
        return framing.Attachments(INLINE_BYTES if self.has_shortcut else framing.INLINE_BYTES)

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def let_go(self) -> None:
        """Undoes `Router.hold`."""

    # Sending

    def send(
        self, request: Request, message: pb.ExecuteRequest, attachments: Sequence[HostArray] = ()
    ) -> None:
        """Sends the message's one command. Unless the request has `on_done`, waits for its end."""
        if self._closed:
            raise FailedPreconditionError(self._closed)
        try:
            self._enqueue(request, message, attachments)
            if request.latch is not None:
                request.latch.acquire()
            elif self._reader is request:
                while not request.is_done:
                    self._receive()
                self._stop_reading(request)
        except BaseException as error:
            unlock_after(error)
            self._abandon([request], lambda _: UnavailableError("the call was interrupted"))
            if self._reader is request:
                self._finish_answered()
                self._stop_reading(request)
            raise

    def _enqueue(
        self, request: Request, message: pb.ExecuteRequest, attachments: Sequence[HostArray]
    ) -> None:
        command = message.commands[0]
        request.session = session = command.session
        request.sent_at = request.first_in_line_at = time.monotonic()
        request.sends = attachments
        with self._lock:
            if self._closed:
                raise FailedPreconditionError(self._closed)
            self._sequence = request.sequence = self._sequence + 1
            command.sequence = command.acknowledged = self._sequence
            for oldest in self._pending.values():
                if oldest.session == session:
                    command.acknowledged = oldest.sequence
                    break
            request.message = message.SerializeToString()
            size = len(request.message)
            if attachments:
                size += sum(array.nbytes for array in attachments)
            request.size = size
            self._pending[request.sequence] = request
            self._pending_bytes += size
            if request.on_done is not None:
                self._wake_pump()
            elif self._reader is None:
                self._reader = request
            else:
                request.latch = threading.Lock()
                request.latch.acquire()
            if self._stream is not None:
                self._stream.send(request)
            request.traffic.round_trips += 1
            request.traffic.bytes_sent += size

    def wait_for_room(self) -> None:
        while len(self._pending) >= _WINDOW_COMMANDS or self._pending_bytes >= _WINDOW_BYTES:
            if self._closed:
                return
            time.sleep(0.001)

    # Reading

    def _wake_pump(self) -> None:
        """Has the pump read, unless somebody is. Hold the lock."""
        if self._reader is None:
            self._reader = _PUMP
            self._call_pump()

    def _stop_reading(self, request: Request) -> None:
        with self._lock:
            if self._reader is request:
                self._reader = None
                if self._needs_reader() or self._closed:
                    self._wake_pump()

    def _needs_reader(self) -> bool:
        # gRPC keeps a cancelled stream's socket until the stream has been read to its end.
        return bool(self._pending) or (self._stream is not None and self._stream is self._cancelled)

    def _call_pump(self) -> None:
        self._pump_wakes.put(None)

    def _pump(self) -> None:
        while True:
            self._pump_wakes.get()
            if self._read_while_needed():
                return self._channel.close()

    def _read_while_needed(self) -> bool:
        """Returns whether that was the last, since the connection is closed."""
        while self._reader is _PUMP:
            with self._lock:
                if not self._needs_reader():
                    self._reader = None
                    return bool(self._closed)
            self._receive()
        return False

    def _receive(self) -> None:
        try:
            stream = self._stream or self._open()
        except Ended as end:
            return self._note_outage(end.details)
        if stream is None:
            return None
        try:
            replies, size, attachments = stream.receive()
        except Ended as end:
            return self._broke(stream, end.code, end.details)
        except MemoryError:
            no_memory = "this process has no memory for a reply; the step may have applied"
            return self._abandon(self._all_pending(), lambda _: UnavailableError(no_memory))
        self._heard_at = time.time()
        if self._outage is not None:
            self._outage = None
            for session in +self.attended:
                self.defer(functools.partial(self._ping, session))
        with self._lock:
            for reply in replies:
                if (request := self._pending.get(reply.sequence)) is not None:
                    request.reply = reply
                    request.traffic.bytes_received += (
                        size if len(replies) == 1 else reply.ByteSize()
                    )
                    if attachments and reply.attachments:
                        request.attachments = attachments
                        request.traffic.bytes_received += sum(reply.attachments)
                    self._answered.append(request)
                    self._take(request)
        return self._finish_answered()

    def _finish_answered(self) -> None:
        while self._answered:
            self._answered[0].finish()
            self._answered.popleft()

    def _take(self, request: Request) -> bool:
        """Removes a request from those pending, and says whether it was. Hold the lock."""
        if is_pending := self._pending.pop(request.sequence, None) is not None:
            self._pending_bytes = self._pending_bytes - request.size if self._pending else 0
        return is_pending

    def _all_pending(self) -> list[Request]:
        with self._lock:
            return list(self._pending.values())

    # Failures

    def _open(self) -> Stream | None:
        if time.time() - self._heard_at > _RESEND_SECONDS:
            sent = [r for r in self._all_pending() if r.sequence <= self._sent_before]
            lost = "the connection was lost for too long to tell whether the step applied"
            self._abandon(sent, lambda _: UnavailableError(lost))
        metadata = [*self._metadata, ("tensord-resent", str(self._sent_before))]
        wire: Wire | None = None
        if self._tries_shortcut:
            wire = open_shortcut(self._channel, self.address, metadata, min(self.timeout / 4, 2))
        with self._lock:
            if self._stream is None and self._pending:
                self.has_shortcut = wire is not None
                self._stream = Stream(wire or Call(self._channel, metadata), self._count_chunk)
                for request in self._pending.values():
                    self._stream.send(request)
            return self._stream

    def _count_chunk(self, size: int) -> None:
        self.transferred += size

    def _broke(self, stream: Stream, code: grpc.StatusCode, details: str) -> None:
        stream.cancel()
        with self._lock:
            self._stream = None
            resent, self._sent_before = self._sent_before, self._sequence
            pending = list(self._pending.values())
            if stream is self._cancelled:
                self._cancelled = None
                return
        if code not in _RETRYABLE:
            # A refusal of this stream says nothing of what an earlier one brought.
            unknown = UnavailableError(f"the step may have applied; the server now says: {details}")
            self._abandon(
                pending, lambda r: unknown if r.sequence <= resent else from_status(code, details)
            )
            return
        self._note_outage(details)

    def _note_outage(self, details: str) -> None:
        if self._outage is not None:
            time.sleep(0.05)
        self._outage = (self._outage[0] if self._outage else time.monotonic(), details)

    def _abandon(self, requests: Sequence[Request], error: Callable[[Request], Error]) -> None:
        """Fails requests. The stream goes too, as it may be sending from their callers' arrays."""
        with self._lock:
            taken = [request for request in requests if self._take(request)]
            self._cancelled = self._stream
            if self._stream is not None:
                self._stream.cancel()
            self._wake_pump()
            self._call_pump()
        for request in taken:
            request.error = error(request)
            request.finish()

    def _keep(self) -> None:
        while not self._closed:
            # A chore fails if the client was closed meanwhile.
            with contextlib.suppress(queue.Empty, Error):
                self._chores.get(timeout=self.tick_seconds)()
            self.look_after(_PING_SECONDS)

    def look_after(self, ping_seconds: float) -> None:
        """Enforces deadlines, and keeps a stream open. Call it every `tick_seconds`."""
        if self._pending:
            self._fail_overdue()
        while self._untold and time.monotonic() > self._untold[0][0] + ping_seconds:
            if self.attended[session := self._untold.popleft()[1]]:
                self.defer(functools.partial(self._ping, session))
        sequence, since = self._active
        if self._pending or self._sequence != sequence:
            self._active = self._sequence, time.monotonic()
        elif sequence and time.monotonic() > since + ping_seconds:
            self._active = sequence, time.monotonic()
            self.defer(self._ping)

    def _ping(self, session: str = "") -> None:
        """A stream's end shows only to a reader, and without a stream our sessions would expire."""

        def on_done(ping: Request) -> None:
            if session and ping.reply and ping.reply.error.code == _UNAVAILABLE:
                self._untold.append((time.monotonic(), session))

        message = pb.ExecuteRequest(commands=[pb.Command(session=session)])
        self.send(Request(Traffic(), on_done=on_done), message)

    def _fail_overdue(self) -> None:
        now, outage, pending = time.monotonic(), self._outage, self._all_pending()
        if outage is not None:
            since = now - min(self.patience, self.timeout)
            if overdue := [r for r in pending if max(r.sent_at, outage[0]) <= since]:
                message = f"cannot reach the server at {self.address}: {outage[1]}"
                self._abandon(overdue, lambda _: UnavailableError(message))
            return
        # A call's time starts when those before it in its session are answered.
        firsts: dict[str, Request] = {}
        for request in pending:
            if request.session and firsts.setdefault(request.session, request) is not request:
                request.first_in_line_at = now
        since = now - self.timeout
        if overdue := [r for r in pending if firsts.get(r.session, r).first_in_line_at <= since]:
            message = f"no reply within {self.timeout:g} s; the step may still apply"
            self._abandon(overdue, lambda _: DeadlineExceededError(message))

    # Ending

    def drain(self, session: str | None = None) -> None:
        """Waits for the commands so far of this session, or of all, to be answered or to fail."""
        if self._closed:
            return
        for request in self._all_pending():
            while request.session and session in (None, request.session) and not request.is_done:
                time.sleep(0.002)

    def close(self) -> None:
        if self._closed:
            return
        with self._lock:
            self._closed = "the client is closed"
        message = "the client was closed during the call"
        self._abandon(self._all_pending(), lambda _: UnavailableError(message))


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


@atexit.register
def _finish_submitted_calls() -> None:
    for connection in list(_connections):
        connection.drain()


def _disown() -> None:
    """The server would take a child's commands for resends of its parent's."""
    for connection in list(_connections):
        connection._closed = "a client cannot be used after a fork; connect again in this process"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
