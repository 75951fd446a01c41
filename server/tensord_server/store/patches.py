"""A patch holds new values, not the op that made them: the tiers may differ in their last bits."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import HostArray
from tensord.ir.indexing import Key, native_index
from tensord.ir.types import TensorType
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import decode_attribute, encode_attribute
from tensord.wire.values import decode_tensor, encode_tensor
from tensord_server.store.v1.record_pb2 import Patch

Selection: TypeAlias = tuple[Key, Sequence[HostArray]]


def encode(array: HostArray, selections: Sequence[Selection]) -> HostArray:
    """The bytes of a patch that sets the selected places to what `array` has there."""
    patch = Patch()
    for key, indices in selections:
        values = _tensor(array[native_index(key, indices)])
        part = patch.parts.add(indices=map(_tensor, indices), values=values)
        encode_attribute(key, part.key)
    return np.frombuffer(patch.SerializeToString(), np.uint8)


def apply(array: HostArray, data: HostArray) -> None:
    for part in Patch.FromString(data.tobytes()).parts:
        index = native_index(decode_attribute(part.key), [*map(decode_tensor, part.indices)])
        array[index] = decode_tensor(part.values)


def _tensor(array: HostArray) -> pb.Tensor:
    return encode_tensor(TensorType(array.dtype, array.shape), data=to_bytes(array))
