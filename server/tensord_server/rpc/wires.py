"""What carries an `Execute` stream's messages and attachments."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Protocol

import grpc

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import InvalidArgumentError
from tensord.wire import framing
from tensord_server.rpc.gate import Rpc


class Wire(Protocol):
    """A client that dies can look like one that has ended its side."""

    @property
    def has_more(self) -> bool:
        """Whether `read` would return at once. It may err towards False."""

    async def read(self) -> bytes | None:
        """The next message, or None at the end."""

    async def fill(self, attachments: Sequence[HostArray]) -> bool:
        """Reads the bytes of the last message's attachments. False if the end came first."""

    async def skip(self, size: int) -> None:
        """In place of `fill`, for an upload that is refused."""

    async def write(self, message: bytes, attachments: Sequence[HostArray] = ()) -> None:
        """Does nothing if the client is gone. Its sessions keep the replies for when it resends."""


def misplaced_chunk() -> InvalidArgumentError:
    return InvalidArgumentError("a chunk must travel alone, and before any later command")


class GrpcWire:
    has_more = False

    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc

    async def read(self) -> bytes | None:
        while isinstance(data := await self._rpc.read(), bytes):
            if framing.chunk_in(data) is None:
                return data
        return None

    async def fill(self, attachments: Sequence[HostArray]) -> bool:
        assembler = framing.Assembler(attachments)
        while not assembler.is_complete:
            if not isinstance(data := await self._rpc.read(), bytes):
                return False
            if (chunk := framing.chunk_in(data)) is None:
                raise misplaced_chunk()
            assembler.add(chunk)
        return True

    async def skip(self, size: int) -> None:
        """`read` drops any chunk that no upload waits for."""

    async def write(self, message: bytes, attachments: Sequence[HostArray] = ()) -> None:
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            await self._rpc.write(message)
            for array in attachments:
                for chunk in framing.chunks(array):
                    await self._rpc.write(chunk)
