"""Tensors to and from the protocol's forms. Decoding trusts nothing."""

import functools
import struct

import numpy as np

from tensord.ir import dtypes
from tensord.ir.constant import from_bytes
from tensord.ir.dtypes import DType, HostArray
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import Shape, TensorType, checked_shape
from tensord_server.rpc.inference.v1 import inference_pb2 as pb

# Each datatype's dtype, and the list of `Contents` that can carry it.
_TABLE = {
    "BOOL": (dtypes.bool_, "bool_contents"),
    "INT8": (dtypes.int8, "int_contents"),
    "INT16": (dtypes.int16, "int_contents"),
    "INT32": (dtypes.int32, "int_contents"),
    "INT64": (dtypes.int64, "int64_contents"),
    "UINT8": (dtypes.uint8, "uint_contents"),
    "UINT16": (dtypes.uint16, "uint_contents"),
    "UINT32": (dtypes.uint32, "uint_contents"),
    "UINT64": (dtypes.uint64, "uint64_contents"),
    "FP16": (dtypes.float16, None),
    "BF16": (dtypes.bfloat16, None),
    "FP32": (dtypes.float32, "fp32_contents"),
    "FP64": (dtypes.float64, "fp64_contents"),
    "BYTES": (dtypes.string, "bytes_contents"),
}
# The protocol has no complex numbers.
DATATYPES: dict[DType, str] = {dtype: datatype for datatype, (dtype, _) in _TABLE.items()}
_LISTS: dict[DType, str | None] = dict(_TABLE.values())

_LENGTH = struct.Struct("<I")


@functools.lru_cache(maxsize=1024)
def decode_type(datatype: str, shape: Shape) -> TensorType:
    if datatype not in _TABLE:
        raise InvalidArgumentError(f"{datatype!r:.60} is none of {', '.join(_TABLE)}")
    return TensorType(_TABLE[datatype][0], checked_shape(shape))


def decode_raw(type_: TensorType, data: bytes) -> HostArray:
    if type_.dtype.hasobject:
        return _shaped(type_, _split(data))
    return from_bytes(type_, data)


def encode_raw(array: HostArray) -> bytes:
    if array.dtype.hasobject:
        return b"".join([part for item in array.flat for part in (_LENGTH.pack(len(item)), item)])
    return array.tobytes()


def decode_contents(type_: TensorType, contents: pb.Contents) -> HostArray:
    fitting = _LISTS[type_.dtype]
    for field, _ in contents.ListFields():
        if field.name != fitting:
            raise InvalidArgumentError(
                f"{type_} goes in {fitting or 'raw_input_contents'}, not {field.name}"
            )
    return _shaped(type_, getattr(contents, fitting)[:] if fitting else [])


def _split(data: bytes) -> list[bytes]:
    items, end = [], 0
    while end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(data[start:end])
    if end != len(data):
        raise InvalidArgumentError(
            "the last element is cut short; each of BYTES is a 4-byte length, then its bytes"
        )
    return items


def _shaped(type_: TensorType, items: list[bytes] | list[float]) -> HostArray:
    if len(items) != type_.size:
        raise InvalidArgumentError(
            f"{type_} takes {type_.size} elements, but {len(items)} were given"
        )
    try:
        return np.array(items, type_.dtype).reshape(type_.shape)
    except (OverflowError, ValueError) as error:
        raise InvalidArgumentError(f"malformed {type_}: {error}") from None
