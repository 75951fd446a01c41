"""What a command brings besides its request, and how its tensors come and go."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import ResourceExhaustedError
from tensord.ir.graph import tensor_types
from tensord.ir.types import Type, leaves
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import values
from tensord.wire.framing import MAX_MESSAGE_BYTES, Attachments
from tensord_server.engine.budget import Charge
from tensord_server.engine.demand import Demand
from tensord_server.engine.memory import Buffer
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.span import Span
from tensord_server.serving.model import ModelCall
from tensord_server.sessions.state import Value, Visitor
from tensord_server.sizes import format_bytes

# A number in a list takes up to this many bytes.
_NUMBER_BYTES = 10


@dataclass(slots=True)
class Context:
    """Who sent a command, with what, and where its reply's tensors go."""

    span: Span
    demand: Demand
    # For the message that it came in, until its turn comes and buffers count for its tensors.
    charge: Charge | None = None
    # The rest is empty for a unary call.
    client: str = ""
    attachments: Attachments | None = None
    # Whether the client has sent this command on an earlier stream.
    is_resent: bool = False
    received: Sequence[HostArray] = ()
    mode: str = ""
    visitor: Visitor | None = None
    # The buffers behind the reply's attachments.
    keeps: tuple[Any, ...] = ()

    # Bound when the command arrives, so that a later unload or reload cannot fail it.
    model: ModelCall | None = None

    @property
    def caller(self) -> Caller:
        return self.span.caller

    @property
    def tenant(self) -> str:
        return self.span.caller.tenant

    def decode(self, message: pb.Value) -> Value:
        memory = self.demand.memory
        type_, arrays = values.decode_value(message, self.received)
        memory.check(sum([array.nbytes for array in arrays]), type_)
        return Value.take(
            type_, map(Buffer.of, leaves(type_), arrays, itertools.repeat(memory)), memory
        )

    def encode(self, value: Value, as_numbers: bool) -> pb.Value:
        if as_numbers:
            return values.encode_value(
                value.type, (values.as_numbers(x.host()) for x in value.tensors)
            )
        return values.encode_value(value.type, map(self.elements, value.tensors))

    def check_reply_size(self, types: Iterable[Type], as_numbers: bool) -> None:
        """Call it before the step commits: an error afterwards would hide that it had applied."""
        if self.attachments is None or as_numbers:
            sizes = [
                max(t.nbytes, t.size * _NUMBER_BYTES * as_numbers) for t in tensor_types(types)
            ]
            if sum(sizes) > MAX_MESSAGE_BYTES:
                raise ResourceExhaustedError(
                    f"the reply would take {format_bytes(sum(sizes))}, above a message's limit "
                    f"of {format_bytes(MAX_MESSAGE_BYTES)}; the Execute stream has none"
                )

    def inline(self, tensor: Buffer) -> bytes:
        """The tensor's elements, or nothing if it becomes the reply's next attachment."""
        if self.attachments is None:
            return to_bytes(tensor.host())
        if not (data := self.attachments.inline(tensor.host())):
            self.keeps = (tensor.share(), self.keeps)
        return data

    def elements(self, tensor: Buffer) -> dict[str, Any]:
        """The field of a Tensor that holds them."""
        if (data := self.inline(tensor)) or self.attachments is None or not tensor.type.size:
            return {"data": data}
        return {"attachment": len(self.attachments.arrays) - 1}
