"""Errors to and from status codes. No other place translates them."""

from typing import Any

from grpc import StatusCode

from tensord.ir import errors
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.framing import Packet

_CODES = {code.value[0]: code for code in StatusCode}
_CLASSES = {
    (kind.code, kind.reason): kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.Error)
}
# gRPC drops a status whose message is longer than a few kilobytes, once escaped.
_MAX_MESSAGE = 600


def encode_error(error: errors.Error) -> pb.Error:
    message = error.message
    if len(message) > _MAX_MESSAGE:
        message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
    return pb.Error(code=error.code.value[0], message=message, reason=error.reason)


def failure(sequence: int, error: errors.Error, **response: Any) -> Packet:
    """The reply to a command that failed."""
    reply = pb.Reply(sequence=sequence, error=encode_error(error), **response)
    return Packet(pb.ExecuteResponse(replies=[reply]).SerializeToString())


def decode_error(message: pb.Error) -> errors.Error:
    return from_status(
        _CODES.get(message.code, StatusCode.UNKNOWN), message.message, message.reason
    )


def from_status(code: StatusCode, message: str, reason: str = "") -> errors.Error:
    kind = _CLASSES.get((code, reason)) or _CLASSES.get((code, ""))
    return kind(message) if kind else errors.Error(f"{code.name}: {message}")
