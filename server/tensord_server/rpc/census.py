"""What a request would cost, found before protobuf parses it.

Two bytes on the wire can be an empty item of a list, which takes over a hundred in memory and
microseconds of the event loop. Only bulk, such as a tensor's elements, is as cheap as it is long.
"""

from google.protobuf.descriptor import Descriptor
from google.protobuf.descriptor import FieldDescriptor as Field

from tensord.ir.errors import ResourceExhaustedError
from tensord_server.engine.budget import Memory
from tensord_server.sizes import format_bytes

# Of all but bulk and graphs, which have limits of their own and are decoded off the event loop.
MAX_STRUCTURE_BYTES = 4 << 20
# No message up to this size can cost enough to matter.
_HARMLESS_BYTES = 32 << 10
# The most that one byte on the wire was seen to take once parsed: among messages, among numbers.
_NESTED_FACTOR, _FLAT_FACTOR = 80, 16
# A tenant whose memory is full must still be able to send what frees some.
_SPARED_BYTES = 32 << 20
_GRAPHS = ("Graph", "Program")
_ELEMENTS = ("Tensor", "Contents")
_BULK = (Field.TYPE_BYTES, Field.TYPE_STRING, Field.TYPE_DOUBLE, Field.TYPE_FLOAT, Field.TYPE_BOOL)
# The bytes of a varint that are not its last.
_UNFINISHED = bytes(range(128, 256))
# As in protobuf's own parser.
_MAX_DEPTH = 100
# By wire type.
_VARINT, _DELIMITED, _WIDTHS = 0, 2, {1: 8, 5: 4}


def parsed_bytes(descriptor: Descriptor, data: bytes, memory: Memory | None = None) -> int:
    """About the most that it takes once parsed. Raises if it is too intricate, or cannot fit."""
    if len(data) <= _HARMLESS_BYTES:
        return len(data)
    census = _Census(data)
    census.count(descriptor, 0, len(data), in_graph=False, depth=0)
    if census.structure > MAX_STRUCTURE_BYTES:
        raise ResourceExhaustedError(
            f"the request has {format_bytes(census.structure)} of items, names and settings, above "
            f"the limit of {format_bytes(MAX_STRUCTURE_BYTES)}; split it, or stack small tensors"
        )
    if memory is not None and census.growth > _SPARED_BYTES:
        memory.check(len(data) + census.growth, "the request")
    return len(data) + census.growth


class _Census:
    """Looks for the bulk. Whatever it has no time for, or cannot read, counts as the worst."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.structure = self.growth = 0
        # In fields. Each takes under a microsecond, so this is less than their decoding will.
        self._patience = min(len(data) // 32, 1_000_000)

    def count(self, kind: Descriptor, start: int, end: int, in_graph: bool, depth: int) -> None:
        in_graph, is_flat = in_graph or kind.name in _GRAPHS, kind.name in _ELEMENTS
        rest, place, seen = end - start, start, 0
        # Even with no patience left, a few fields lead past the envelope of something large.
        while place < end and depth < _MAX_DEPTH and (self._patience > 0 or seen < 8):
            self._patience, seen = self._patience - 1, seen + 1
            number, size, place = self._field_at(place, end)
            field = kind.fields_by_number.get(number) if size else None
            if field is None:
                continue
            if (inner := field.message_type) is not None:
                if size < (64 if self._patience > 0 else _HARMLESS_BYTES):
                    continue
                self.count(inner, place - size, place, in_graph, depth + 1)
            elif field.type not in _BULK:
                if not is_flat:
                    continue
                numbers = len(self._data[place - size : place].translate(None, _UNFINISHED))
                self.growth += numbers * _FLAT_FACTOR
            rest -= size
        self.growth += rest * (_FLAT_FACTOR if is_flat else _NESTED_FACTOR)
        self.structure += 0 if in_graph or is_flat else rest

    def _field_at(self, place: int, end: int) -> tuple[int, int, int]:
        """Its number, its content's size if it states one, and where it ends."""
        tag, place = self._varint_at(place)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            return number, 0, self._varint_at(place)[1]
        if wire_type != _DELIMITED:
            return number, 0, place + _WIDTHS.get(wire_type, end)
        size, place = self._varint_at(place)
        return number, size if place + size <= end else 0, place + size

    def _varint_at(self, place: int) -> tuple[int, int]:
        number = 0
        for position, byte in enumerate(self._data[place : place + 10]):
            number |= (byte & 127) << 7 * position
            if byte < 128:
                return number, place + position + 1
        return 0, len(self._data)
