"""The client's end of a shortcut, which it takes when the server is on the same machine."""

import _thread
import contextlib
import ipaddress
import os
import socket
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import grpc

from tensord.ir.dtypes import HostArray
from tensord.remote.lending import SOCKET_BYTES, lend
from tensord.remote.wires import Ended, Progress
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import framing
from tensord.wire.errors import decode_error
from tensord.wire.shortcut import LAST, LENGTH, socket_address

_OPEN = "/tensord.v1.Runtime/OpenShortcut"
_READ_BYTES = 64 << 10
# Well below the system's limit for one call.
_MAX_PARTS = 64
_AT_ONCE = getattr(socket, "MSG_DONTWAIT", 0) | getattr(socket, "MSG_NOSIGNAL", 0)

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """Else a child that outlives a killed client would keep its scratch sessions from expiring."""
    for inherited in list(_sockets):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def is_nearby(address: str) -> bool:
    """Whether a server there may have a shortcut."""
    host = address.rpartition(":")[0].strip("[]").lower()
    with contextlib.suppress(ValueError):
        host = "localhost" if ipaddress.ip_address(host).is_loopback else host
    return sys.platform == "linux" and (host == "localhost" or address.startswith("unix:"))


def open_shortcut(
    channel: grpc.Channel, address: str, metadata: Sequence[tuple[str, str]], timeout: float
) -> "Shortcut | None":
    """None if there is none. Raises `Ended` if the server is away, and so cannot say."""
    ask: Any = channel.unary_unary(_OPEN)
    request = pb.OpenShortcutRequest(address=address).SerializeToString()
    try:
        offer = pb.OpenShortcutResponse.FromString(ask(request, timeout, tuple(metadata)))
        return Shortcut(offer) if offer.socket else None
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAVAILABLE:
            raise Ended(error.code(), error.details() or "") from None
    except OSError:
        pass  # As when a container's port is published.
    return None


class Shortcut:
    """A `Wire`. Its socket is closed only once no thread can be using it."""

    def __init__(self, offer: pb.OpenShortcutResponse) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        _sockets.add(self._socket)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
        # So that a server whose backlog is full fails the connection rather than holds it.
        self._socket.setblocking(False)
        self._socket.connect(socket_address(offer.socket))
        self._socket.send(offer.ticket, _AT_ONCE)
        self._socket.setblocking(True)
        # What has been read, and how much of that has been used.
        self._data, self._used = b"", 0
        self._is_cancelled = False

    def __del__(self) -> None:
        if hasattr(self, "_socket"):  # Unless making it failed, or was interrupted.
            self._socket.close()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._shut(socket.SHUT_RDWR)

    def _shut(self, how: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(how)

    def send(self, message: bytes, attachments: Sequence[HostArray], progress: Progress) -> bool:
        frame = LENGTH.pack(len(message)) + message
        parts: list[Any] = [frame]
        size, bulk = len(frame), sum([array.nbytes for array in attachments]) if attachments else 0
        if 0 < bulk <= framing.CHUNK_BYTES and len(attachments) < _MAX_PARTS:
            parts += map(framing.flat_bytes, attachments)
            size, attachments = size + bulk, ()
            progress.moved(bulk)
        try:
            sent = self._socket.sendmsg(parts, (), _AT_ONCE)
        except OSError:
            sent = 0
        if sent == size and not attachments:
            return True
        # The caller must be free to read, since the server may be waiting for that.
        rest = memoryview(b"".join(parts))[sent:], attachments, progress
        # `Thread.start` waits on a lock, where Ctrl-C can strand the thread or turn into an error.
        _thread.start_new_thread(self._finish, rest)
        return False

    def _finish(
        self, rest: memoryview, attachments: Sequence[HostArray], progress: Progress
    ) -> None:
        try:
            self._socket.sendall(rest, socket.MSG_NOSIGNAL)
            for array in attachments:
                for piece in framing.pieces(lend(self._socket, array, progress.moved)):
                    self._socket.sendall(piece, socket.MSG_NOSIGNAL)
                    progress.moved(len(piece))
        except (OSError, MemoryError):
            return self._shut(socket.SHUT_WR)  # The reader finds out, and opens another.
        return progress.sent()

    def receive(self) -> bytes:
        if self._used == len(self._data):
            self._data, self._used = self._read(), 0
        data, start = self._data, self._used + LENGTH.size
        if start <= len(data) and not self._is_cancelled:
            end = start + LENGTH.unpack_from(data, self._used)[0]
            if end <= len(data):
                self._used = end
                return data[start:end]
        (size,) = LENGTH.unpack(self._exactly(LENGTH.size))
        message = self._exactly(size & ~LAST)
        if size & LAST:
            error = decode_error(pb.Error.FromString(message))
            raise Ended(error.code, error.message)
        return message

    def fill(self, attachments: Sequence[HostArray], progress: Progress) -> None:
        for array in attachments:
            for start in range(0, len(array), framing.CHUNK_BYTES):
                self._read_into(piece := array.data[start : start + framing.CHUNK_BYTES])
                progress.moved(len(piece))

    def _exactly(self, size: int) -> bytes:
        self._read_into(memoryview(data := bytearray(size)))
        return bytes(data)

    def _read(self) -> bytes:
        try:
            return self._socket.recv(_READ_BYTES)
        except ConnectionError:
            return b""

    def _read_into(self, space: memoryview) -> None:
        early = self._data[self._used : self._used + len(space)]
        self._used += len(early)
        space[: len(early)], space = early, space[len(early) :]
        with contextlib.suppress(ConnectionError):
            while space and (size := self._socket.recv_into(space, 0, socket.MSG_WAITALL)):
                space = space[size:]
        if space or self._is_cancelled:
            raise Ended(grpc.StatusCode.UNAVAILABLE, "the connection was closed")
