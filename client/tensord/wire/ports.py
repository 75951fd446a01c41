"""The ports of a model."""

from tensord.ir.dtypes import NAMES, as_dtype
from tensord.ir.ports import Port
from tensord.v1 import runtime_pb2 as pb


def encode_port(port: Port) -> pb.Port:
    message = pb.Port(
        name=port.name,
        dtype=NAMES[port.dtype],
        any_rank=port.shape is None,
        optional=port.is_optional,
    )
    for size in port.shape or ():
        if isinstance(size, int):
            message.shape.add(size=size)
        else:
            message.shape.add(size=-1, name=size or "")
    return message


def decode_port(message: pb.Port) -> Port:
    shape = tuple(d.size if d.size >= 0 else d.name or None for d in message.shape)
    return Port(
        message.name, as_dtype(message.dtype), None if message.any_rank else shape, message.optional
    )
