"""Tensors as bytes: the one encoding behind constants, the wire and the store."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import TensorType


class Constant(NamedTuple):
    """A tensor inside a graph. It compares by its bytes, so 0.0 differs from -0.0."""

    type: TensorType
    data: bytes

    @classmethod
    def of(cls, array: HostArray) -> "Constant":
        return cls(TensorType(array.dtype, array.shape), to_bytes(array))

    def array(self) -> HostArray:
        return from_bytes(self.type, self.data)

    def __str__(self) -> str:
        return repr(self.array().tolist()) if len(self.data) <= 64 else f"<{len(self.data)} bytes>"


def to_bytes(array: HostArray) -> bytes:
    """The elements in row-major order. Strings are all their lengths, then all their bytes."""
    if not array.dtype.hasobject:
        return array.tobytes()
    strings = array.ravel().tolist()
    return b"".join([np.array([len(s) for s in strings], dtypes.uint64).tobytes(), *strings])


def from_bytes(type_: TensorType, data: bytes | HostArray) -> HostArray:
    """The inverse of `to_bytes`, checked. Numbers come back as a view of `data`."""
    dtype, shape = type_
    try:
        if dtype.hasobject:
            return _strings_from(type_, data).reshape(shape)
        if len(data) == math.prod(shape) * dtype.itemsize:
            if dtype.kind == "b" and np.frombuffer(data, dtypes.uint8).max(initial=0) > 1:
                raise ValueError("a bool must be the byte 0 or 1")
            return np.ndarray(shape, dtype, data)
    except ValueError as error:
        raise InvalidArgumentError(f"malformed {type_}: {error}") from None
    raise InvalidArgumentError(f"{type_} takes {type_.nbytes} bytes, but {len(data)} were given")


def _strings_from(type_: TensorType, data: bytes | HostArray) -> HostArray:
    if len(data) < type_.nbytes:
        raise ValueError(f"the lengths alone take {type_.nbytes} bytes, but {len(data)} were given")
    lengths = np.frombuffer(data, dtypes.uint64, type_.size).tolist()
    offsets = list(itertools.accumulate(lengths, initial=type_.nbytes))
    if offsets[-1] != len(data):
        raise ValueError(f"the lengths call for {offsets[-1]} bytes, but {len(data)} were given")
    view = np.frombuffer(data, dtypes.uint8).data
    return np.array([bytes(view[a:b]) for a, b in itertools.pairwise(offsets)], dtypes.string)
