"""What a session is made of."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensord.ir.errors import NotFoundError
from tensord.ir.types import Name, TensorType, Type, leaves
from tensord.wire.framing import Packet
from tensord_server.engine.budget import Charge, Memory
from tensord_server.engine.memory import Buffer
from tensord_server.store.patches import Selection

_SMALL_REPLIES, _SMALL_REPLY_BYTES = 64, 1024
_VARIANT_BYTES = 128


@dataclass(slots=True)
class Value:
    type: Type
    tensors: Sequence[Buffer]
    # For a variant's own tree, which can be large without holding any tensor.
    charge: Charge | None = None

    @staticmethod
    def take(type_: Type, tensors: Iterator[Buffer], memory: Memory) -> "Value":
        """A value from as many of the tensors as its type has."""
        if type(type_) is TensorType:
            return Value(type_, (next(tensors),))
        return Value(
            type_, [next(tensors) for _ in leaves(type_)], Charge(memory, _tree_bytes(type_))
        )

    def share(self) -> "Value":
        return Value(self.type, [tensor.share() for tensor in self.tensors], self.charge)

    @property
    def nbytes(self) -> int:
        return sum([tensor.storage.nbytes for tensor in self.tensors])


def _tree_bytes(type_: Type) -> int:
    if isinstance(type_, TensorType):
        return 0
    keys = sum([len(str(key)) for key in type_.keys])
    return _VARIANT_BYTES + keys + sum(map(_tree_bytes, type_.items))


class Change(NamedTuple):
    """What one transaction did."""

    writes: dict[Name, Value]
    deletes: Sequence[Name]
    # For each written tensor, by position, that differs from the old one in these places alone.
    selections: dict[int, list[Selection]]


# It makes a record all the same, which raises the version and holds the client's progress.
NO_CHANGE = Change({}, (), {})


@dataclass(slots=True)
class Visitor:
    """What a session keeps for one client."""

    handles: dict[int, Buffer] = field(default_factory=dict)
    # The last command applied, and the replies that the client has not acknowledged.
    sequence: int = 0
    replies: dict[int, Packet] = field(default_factory=dict)
    # The last command whose reply has gone to the store.
    stored_sequence: int = 0
    broken_chains: tuple[int, ...] = ()
    # How many times the client has opened the session and not closed it.
    opens: int = 0
    # It opened another's scratch session by its id, so its close does not free it.
    is_guest: bool = False

    def handle(self, id_: int) -> Buffer:
        if id_ not in self.handles:
            raise NotFoundError(
                f"the tensor under handle {id_} is gone: the step that made it failed, "
                "its variable was deleted before it was read, or the server restarted"
            )
        return self.handles[id_]

    def record(self, sequence: int, reply: Packet, memory: Memory) -> Packet:
        """Keeps a reply until it is acknowledged. Send the one returned, which carries its cost."""
        size = len(reply.message)
        # Small ones are counted in bulk, which spares most steps the time.
        if len(self.replies) % _SMALL_REPLIES == _SMALL_REPLIES - 1:
            size += _SMALL_REPLIES * _SMALL_REPLY_BYTES
        if size > _SMALL_REPLY_BYTES:
            reply = Packet(reply.message, reply.attachments, (reply.keeps, Charge(memory, size)))
        self.sequence, self.replies[sequence] = sequence, reply
        return reply

    def checkpoint(self) -> Callable[[], None]:
        """What takes back the commands from now on, so that they can be sent again."""
        sequence, handles, broken_chains = self.sequence, self.handles.copy(), self.broken_chains

        def roll_back() -> None:
            self.sequence, self.handles, self.broken_chains = sequence, handles, broken_chains
            while self.replies and next(reversed(self.replies)) > sequence:
                self.replies.popitem()

        return roll_back

    def acknowledge(self, sequence: int) -> None:
        """Drops the replies to commands below this one."""
        replies = self.replies
        while replies and (oldest := next(iter(replies))) < sequence:
            del replies[oldest]
