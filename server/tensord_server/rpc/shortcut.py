"""Shortcuts: `Execute` streams on a Unix socket, for clients on this machine.

A client gets its ticket through gRPC, so whatever guards that port guards this socket too.
"""

import asyncio
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import cachetools

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import Error, ResourceExhaustedError
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import framing
from tensord.wire.errors import encode_error
from tensord.wire.shortcut import LAST, LENGTH, TICKET_BYTES, socket_address
from tensord_server.rpc.wires import Wire
from tensord_server.sizes import format_bytes

# Serves a stream that has these headers, and returns the error that ended it.
Serve: TypeAlias = Callable[[Wire, Mapping[str, str]], Awaitable[Error | None]]

_TICKET_SECONDS = 10
_BUFFER_BYTES = 32 << 10
# The system lowers this to its own limit.
_SOCKET_BYTES = 4 << 20


class Shortcuts:
    def __init__(self, serve: Serve) -> None:
        self._serve, self._name = serve, secrets.token_hex(16)
        self._tickets: cachetools.TTLCache[bytes, Mapping[str, str]] = cachetools.TTLCache(
            4096, _TICKET_SECONDS
        )
        self._address = ""
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, address: str) -> None:
        """Starts to offer them to those who connect to gRPC's `address` directly."""
        if sys.platform == "linux":
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(socket_address(self._name))
            # It would close if nothing held it.
            self._listener = await asyncio.get_running_loop().create_unix_server(
                lambda: _Socket(self._start), sock=listener, backlog=1024
            )
            self._address = address

    def offer(self, dialled: str, headers: Mapping[str, str]) -> pb.OpenShortcutResponse:
        # Whoever put a proxy in between wants the stream to pass through it.
        if not self._address or not _is_same(dialled, self._address):
            return pb.OpenShortcutResponse()
        self._tickets[ticket := secrets.token_bytes(TICKET_BYTES)] = headers
        return pb.OpenShortcutResponse(socket=self._name, ticket=ticket)

    async def drain(self, seconds: float) -> None:
        """Waits for the streams, which have been told to end."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    def _start(self, wire: "_Socket") -> asyncio.Task[None]:
        return asyncio.create_task(self._admit(wire))

    async def _admit(self, wire: "_Socket") -> None:
        task = cast(asyncio.Task[None], asyncio.current_task())
        try:
            # A client sends its ticket as it connects.
            async with asyncio.timeout(_TICKET_SECONDS):
                ticket = await wire.exactly(TICKET_BYTES)
            if (headers := self._tickets.pop(ticket, None)) is not None:
                self._tasks.add(task)
                if error := await self._serve(wire, headers):
                    await wire.end(error)
        except (TimeoutError, asyncio.CancelledError):
            pass  # Kept by the task, a cancellation would hold the stream's memory in a cycle.
        finally:
            self._tasks.discard(task)
            wire.close()


def _is_same(dialled: str, listening: str) -> bool:
    (host, _, port), (own, _, own_port) = dialled.rpartition(":"), listening.rpartition(":")
    if host == "unix":
        return own == "unix" and port.lstrip("/") == own_port.lstrip("/")
    is_any = own in ("0.0.0.0", "[::]") or "localhost" in (host.lower(), own.lower())
    return port == own_port and (is_any or host == own)


class _Socket(asyncio.BufferedProtocol):
    """A `Wire`. When its client goes, its task is cancelled, as that of a gRPC call is."""

    def __init__(self, start: Callable[["_Socket"], asyncio.Task[None]]) -> None:
        self._start_task, self._loop = start, asyncio.get_running_loop()
        # What has come and has not been read lies from `_start` to `_end`.
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = 0
        # While it isn't empty, bytes go straight there instead.
        self._target = self._buffer[:0]
        self._arrival: asyncio.Future[None] | None = None
        self._is_drained = asyncio.Event()
        self._is_drained.set()

    # Called by the event loop

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        # So `write` can tell when the system has all of an array, which may then change.
        transport.set_write_buffer_limits(0)
        transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES
        )
        self._task = self._start_task(self)

    def get_buffer(self, _: int) -> memoryview:
        return self._target or self._buffer[self._end :]

    def buffer_updated(self, size: int) -> None:
        if self._target:
            self._target = self._target[size:] if size < len(self._target) else self._buffer[:0]
        else:
            self._end += size
            if self._end == _BUFFER_BYTES:
                self._transport.pause_reading()
        if not self._target and self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def pause_writing(self) -> None:
        self._is_drained.clear()

    def resume_writing(self) -> None:
        self._is_drained.set()

    def connection_lost(self, _: object) -> None:
        self._is_drained.set()
        self._task.cancel()

    # Reading

    @property
    def has_more(self) -> bool:
        size = self._end - self._start - LENGTH.size
        return size >= 0 and size >= LENGTH.unpack_from(self._buffer, self._start)[0]

    async def read(self) -> bytes:
        if self._start == self._end:
            await self._wait()
        if self.has_more:
            start = self._start + LENGTH.size
            self._start = start + LENGTH.unpack_from(self._buffer, self._start)[0]
            return self._buffer[start : self._start].tobytes()
        (size,) = LENGTH.unpack(await self.exactly(LENGTH.size))
        if size > framing.MAX_MESSAGE_BYTES:
            raise ResourceExhaustedError(
                f"a message of {format_bytes(size)} is above the limit of "
                f"{format_bytes(framing.MAX_MESSAGE_BYTES)}"
            )
        return await self.exactly(size)

    async def exactly(self, size: int) -> bytes:
        await self.fill([data := framing.allocate(size)])
        return data.tobytes()

    async def fill(self, attachments: Sequence[HostArray]) -> bool:
        for array in attachments:
            early = min(len(array), self._end - self._start)
            array.data[:early] = self._buffer[self._start : self._start + early]
            self._start += early
            if early < len(array):
                self._target = array.data[early:]
                await self._wait()
        return True

    async def skip(self, size: int) -> None:
        space = framing.allocate(framing.CHUNK_BYTES)
        for start in range(0, size, len(space)):
            await self.fill([space[: size - start]])

    def _wait(self) -> asyncio.Future[None]:
        """Call it only when all of the buffer has been read."""
        if self._end == _BUFFER_BYTES:
            self._transport.resume_reading()
        self._start = self._end = 0
        self._arrival = self._loop.create_future()
        return self._arrival

    # Writing

    async def write(self, message: bytes, attachments: Sequence[HostArray] = ()) -> None:
        if not self._put(LENGTH.pack(len(message)) + message):
            await self._is_drained.wait()
        for array in attachments:
            for piece in framing.pieces(array):
                if self._transport.is_closing():
                    return
                await (asyncio.sleep(0) if self._put(piece) else self._is_drained.wait())

    def _put(self, data: bytes | memoryview) -> bool:
        """Whether it has gone, rather than waits for room."""
        if not self._transport.is_closing():
            self._transport.write(data)
        return self._is_drained.is_set()

    async def end(self, error: Error) -> None:
        message = encode_error(error).SerializeToString()
        self._put(LENGTH.pack(len(message) | LAST) + message)
        await self._is_drained.wait()

    def close(self) -> None:
        self._transport.abort()
