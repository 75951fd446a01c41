"""The two facts about an ONNX file that ONNX Runtime doesn't tell: open ranks, and external data.

They are read straight from the protobuf encoding, which skips the weights and needs no schema.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path

# Field numbers from onnx.proto, each named after its message and itself.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_TENSOR, _ATTRIBUTE_GRAPH = 5, 6
_TENSOR_EXTERNAL_DATA = 13
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TYPE_OPTIONAL = 1, 9
_OPTIONAL_TYPE = 1
_TENSOR_TYPE_SHAPE = 2

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def ranked_ports(path: Path) -> set[str]:
    """The inputs and outputs whose rank the file declares."""
    shape = (_TYPE_TENSOR, _TENSOR_TYPE_SHAPE)
    model = _map(path)
    return {
        _text(value, _VALUE_NAME)
        for side in (_GRAPH_INPUT, _GRAPH_OUTPUT)
        for value in _find(model, _MODEL_GRAPH, side)
        for wrapper in ((), (_TYPE_OPTIONAL, _OPTIONAL_TYPE))
        for _ in _find(value, _VALUE_TYPE, *wrapper, *shape)
    }


def external_files(path: Path) -> set[str]:
    """The files that hold the model's weights, relative to its folder."""
    return {
        _text(entry, _ENTRY_VALUE)
        for graph in _find(_map(path), _MODEL_GRAPH)
        for tensor in _tensors(graph)
        for entry in _find(tensor, _TENSOR_EXTERNAL_DATA)
        if _text(entry, _ENTRY_KEY) == "location"
    }


def _tensors(graph: memoryview) -> Iterator[memoryview]:
    yield from _find(graph, _GRAPH_INITIALIZER)
    for attribute in _find(graph, _GRAPH_NODE, _NODE_ATTRIBUTE):
        yield from _find(attribute, _ATTRIBUTE_TENSOR)
        for subgraph in _find(attribute, _ATTRIBUTE_GRAPH):
            yield from _tensors(subgraph)


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _text(message: memoryview, number: int) -> str:
    return b"".join(_find(message, number)).decode()


def _find(message: memoryview, number: int, *deeper: int) -> Iterator[memoryview]:
    """Every message or string at the end of a path of field numbers."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        field, encoding = divmod(tag, 8)
        if encoding == _DELIMITED:
            length, at = _varint(message, at)
            if field == number:
                found = message[at : at + length]
                yield from _find(found, *deeper) if deeper else [found]
            at += length
        elif encoding == _VARINT:
            _, at = _varint(message, at)
        elif encoding in _FIXED_BYTES:
            at += _FIXED_BYTES[encoding]
        else:
            raise ValueError("it is not an ONNX model")


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """A number, and the position after it."""
    number = 0
    for index, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, start + index + 1
    raise ValueError("it is not an ONNX model")
