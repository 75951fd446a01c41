"""A command on its way to the server."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import Error, ResourceExhaustedError
from tensord.ir.graph import Program
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.framing import CHUNK_BYTES, MAX_MESSAGE_BYTES
from tensord.wire.graphs import MAX_NODES, encode_program

# Leaves room for the commands that may share a message with a large one.
MAX_COMMAND_BYTES = MAX_MESSAGE_BYTES - 4 * CHUNK_BYTES


@dataclass
class Traffic:
    round_trips: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


class Definition(NamedTuple):
    """A program as the message that defines it."""

    id: int
    weight: int
    message: bytes


_definitions: weakref.WeakKeyDictionary[Program, Definition] = weakref.WeakKeyDictionary()
_program_ids = itertools.count(1)


def definition_of(program: Program) -> Definition:
    if (definition := _definitions.get(program)) is None:
        if program.weight > MAX_NODES:
            raise ResourceExhaustedError(
                f"the program has {len(program.graph.nodes)} nodes; with its constants that is "
                f"above the limit of {MAX_NODES}. Call td.sync part of the way"
            )
        id_ = next(_program_ids)
        message = pb.ExecuteRequest(define={id_: encode_program(program)}).SerializeToString()
        if len(message) > MAX_COMMAND_BYTES:
            raise ResourceExhaustedError(
                f"the program takes {len(message)} bytes, above the limit of {MAX_COMMAND_BYTES}; "
                "pass its large constants as arguments, or keep them in variables"
            )
        definition = _definitions[program] = Definition(id_, program.weight, message)
    return definition


class Request:
    """It ends with either `reply` or `error`: an error here means that no reply came."""

    sequence = 0
    session: str
    sent_at: float
    first_in_line_at: float
    # The serialized command, and its attachments.
    message: bytes
    sends: Sequence[HostArray]
    size = 0
    reply: pb.Reply | None = None
    attachments: Sequence[HostArray] = ()
    error: Error | None = None
    is_done = False
    # What a blocking caller waits on, if another thread is reading the replies.
    latch: "threading.Lock | None" = None

    def __init__(
        self,
        traffic: Traffic,
        definition: Definition | None = None,
        on_done: "Callable[[Request], None] | None" = None,
    ) -> None:
        self.traffic, self.definition, self.on_done = traffic, definition, on_done

    def finish(self) -> None:
        """It may be called again, if an interrupt cut it short."""
        self.is_done = True
        if self.on_done is not None:
            self.on_done(self)
        elif self.latch is not None and self.latch.locked():
            self.latch.release()
