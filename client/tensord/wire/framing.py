"""Large tensors travel beside a command or reply as attachments, cut into chunks.

One huge message would be copied whole several times and stall the receiver while it is parsed.
A chunk's message is framed by hand, which saves protobuf's two copies on each side. It is still
what protobuf would write, so other clients need only the schema.
"""

import mmap
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import InvalidArgumentError

MAX_MESSAGE_BYTES = 256 << 20
CHUNK_BYTES = 1 << 20
# A tensor up to this size goes inside its command or reply, while they have room.
INLINE_BYTES = 256 << 10
# XLA can use memory with this alignment without copying it.
ALIGNMENT = 64

# Fields 1 and 2, length-delimited, in both ExecuteRequest and ExecuteResponse.
_ITEM_TAG, _CHUNK_TAG = b"\x0a", b"\x12"
# Touching a page of a file may map its neighbours too, as far as a huge page reaches.
_HUGE_PAGE_BYTES = 2 << 20


class Packet(NamedTuple):
    """A serialized message with one command or reply. Joining such messages merges them."""

    message: bytes
    attachments: Sequence[HostArray] = ()
    # Whatever keeps the attachments from changing until they are sent.
    keeps: Any = None


class Attachments:
    """Decides, tensor by tensor, what a command or reply carries inside it."""

    __slots__ = ("_most", "_room", "arrays")

    def __init__(self, inline_bytes: int = INLINE_BYTES) -> None:
        self._most = inline_bytes
        self.arrays: list[HostArray] = []
        self._room = CHUNK_BYTES

    def inline(self, array: HostArray) -> bytes:
        """The array's elements, or nothing if it becomes the next attachment."""
        dtype = array.dtype
        if dtype.hasobject:
            array = np.frombuffer(to_bytes(array), np.uint8)
        size = array.nbytes
        if size > 64 and (size > self._most or size > self._room):
            self.arrays.append(array)
            return b""
        self._room -= size
        return (array if dtype.isnative else array.astype(dtype.newbyteorder())).tobytes()

    def add(self, array: HostArray) -> dict[str, Any]:
        """The field of a Tensor that holds the array's elements."""
        data = self.inline(array)
        return {"data": data} if data or not array.size else {"attachment": len(self.arrays) - 1}

    @property
    def sizes(self) -> list[int]:
        return [array.nbytes for array in self.arrays]


class MappedFile(mmap.mmap):
    """A read-only map whose pages leave the process as they are sent.

    Only such a map is safe to treat so: a private one would lose what was written to it.
    """

    @classmethod
    def of(cls, file: BinaryIO) -> Self:
        return cls(file.fileno(), 0, access=mmap.ACCESS_READ)

    @staticmethod
    def behind(array: HostArray) -> "MappedFile | None":
        base: object = array
        while isinstance(base, np.ndarray):
            base = base.base
        return base if isinstance(base, MappedFile) and array.flags.c_contiguous else None

    def drop(self, address: int, size: int) -> None:
        """Frees the pages under these bytes. They are read again if the command is resent."""
        if hasattr(mmap, "MADV_DONTNEED"):
            offset = address - np.frombuffer(self, np.uint8).ctypes.data
            start = max(offset - offset % mmap.PAGESIZE - _HUGE_PAGE_BYTES, 0)
            self.madvise(mmap.MADV_DONTNEED, start, offset + size - start)


def chunks(array: HostArray) -> Iterator[bytes]:
    """The messages that carry an array."""
    return (b"".join((_header(_CHUNK_TAG, len(piece)), piece)) for piece in pieces(array))


def flat_bytes(array: HostArray) -> HostArray:
    """Its bytes as they travel. It is copied, whole, unless it has them already."""
    flat = array.astype(_native(array), "C", copy=False)
    return flat.reshape(-1).view(np.uint8)


def pieces(array: HostArray) -> Iterator[memoryview]:
    """The bytes of an array of any layout. Each piece is valid until the next is asked for."""
    parts = np.nditer(  # type: ignore[call-overload]
        array,
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_flags=[["readonly", "contig"]],
        op_dtypes=[_native(array)],
        order="C",
        buffersize=CHUNK_BYTES // array.itemsize,
    )
    mapped, address = MappedFile.behind(array), array.ctypes.data
    for part in parts:
        yield part.view(np.uint8).data
        if mapped is not None:
            mapped.drop(address, part.nbytes)
            address += part.nbytes


def _native(array: HostArray) -> Any:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder()


def alone_in_message(item: bytes) -> bytes:
    """The serialized message that holds only this serialized command, or this reply."""
    size = len(item)
    return (_SHORT_ITEM_HEADERS[size] if size < 1024 else _header(_ITEM_TAG, size)) + item


def _header(tag: bytes, size: int) -> bytes:
    header = bytearray(tag)
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    header.append(size)
    return bytes(header)


_SHORT_ITEM_HEADERS = [_header(_ITEM_TAG, size) for size in range(1024)]


def chunk_in(message: bytes) -> memoryview | None:
    """The chunk, if the message holds one and nothing else."""
    if message.startswith(_CHUNK_TAG):
        for start in range(2, 7):
            if start <= len(message) and message[:start] == _header(
                _CHUNK_TAG, len(message) - start
            ):
                return memoryview(message)[start:]
    return None


def allocate(size: int) -> HostArray:
    """Aligned, uninitialized bytes."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


class Assembler:
    """Fills attachments from their chunks."""

    def __init__(self, arrays: Sequence[HostArray]) -> None:
        self._unfilled = [array.data for array in reversed(arrays) if array.size]

    @property
    def is_complete(self) -> bool:
        return not self._unfilled

    def add(self, chunk: memoryview) -> None:
        space = self._unfilled.pop()
        if len(chunk) > len(space):
            raise InvalidArgumentError("a chunk runs past the end of its attachment")
        space[: len(chunk)] = chunk
        if len(chunk) < len(space):
            self._unfilled.append(space[len(chunk) :])
