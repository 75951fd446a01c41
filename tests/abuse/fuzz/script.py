"""The commands of one stream, with a look at the session before and after each fuzzed one."""

import contextlib
import socket
from collections.abc import Sequence
from typing import NamedTuple

from abuse.fuzz import named_ops
from tensord.ir.errors import UninitializedVariableError
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.shortcut import LAST, LENGTH

# The variables that fuzzed commands mostly name.
_WATCHED = (*named_ops.VARIABLES, "sum/total")


class Frame(NamedTuple):
    message: bytes
    chunks: Sequence[bytes] = ()

    @staticmethod
    def of(*commands, chunks=(), **fields):
        return Frame(pb.ExecuteRequest(commands=commands, **fields).SerializeToString(), chunks)


class Answer(NamedTuple):
    reply: pb.Reply
    attachments: list[bytes]


class Script:
    def __init__(self, subject, session):
        self._subject, self._session = subject, session
        self._frames, self._pending, self._sent = [], [], set()
        self._inputs, self._last_look = [], None
        self.answers = {}

    def prepare(self, **fields):
        """Adds a plain command, and returns its sequence."""
        self._pending.append(command := self._command(**fields))
        return command.sequence

    def add_input(self, make_frame):
        """The frame is made from a command that has no action yet. Returns its sequence."""
        before = self._last_look or self._look()
        self._frames.append(make_frame(command := self._command()))
        self._last_look = self._look()
        self._inputs.append((command.sequence, before, self._last_look))
        return command.sequence

    def _command(self, **fields):
        command = self._subject.command(self._session, **fields)
        self._sent.add(command.sequence)
        # Else the replies of earlier scripts would fill the server's memory.
        command.acknowledged = min(self._sent)
        return command

    def _look(self):
        sequences = [self.prepare(list_variables={})]
        sequences += [self.prepare(read_variable={"name": name}) for name in _WATCHED]
        self._frames.append(Frame.of(*self._pending))
        self._pending = []
        return sequences

    def play(self):
        """Through gRPC. Returns the outcome of each input, up to one that ends the stream."""
        messages = []
        for message, chunks in self._frames:
            messages += [message, *(Frame.of(chunk=chunk).message for chunk in chunks if chunk)]
        ending, received = self._subject.stream("/tensord.v1.Runtime/Execute", messages)
        responses = map(pb.ExecuteResponse.FromString, received)

        def download(size):
            data = b""
            while len(data) < size:
                data += next(responses).chunk
            return data

        for response in responses:
            self._note(response, download)
        return self._judge(ending)

    def play_by_shortcut(self, dice):
        """The same, cut anywhere. Its last act is to send some again, garbled, and hang up."""
        data = b"".join(LENGTH.pack(len(m)) + m + b"".join(chunks) for m, chunks in self._frames)
        ending = "OK"
        with self._subject.shortcut() as connection, connection.makefile("rb") as replies:
            cuts = sorted(dice.randrange(len(data)) for _ in dice.few(8))
            with contextlib.suppress(ConnectionError):  # An input has ended the stream.
                for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
                    connection.sendall(data[start:stop])
            while ending == "OK" and self.answers.keys() < self._sent:
                (size,) = LENGTH.unpack(replies.read(LENGTH.size))
                if size & LAST:
                    error = pb.Error.FromString(replies.read(size - LAST))
                    ending = self._subject.outcome(error.code, error.message)
                else:
                    self._note(pb.ExecuteResponse.FromString(replies.read(size)), replies.read)
            with contextlib.suppress(OSError):
                length = LENGTH.pack(dice.integer() % 2**32) * dice.chance(0.5)
                connection.sendall(length + dice.garbled(data[: dice.randint(0, 100)]))
                connection.shutdown(socket.SHUT_WR)
                replies.read()
        return self._judge(ending)

    def _note(self, response, download):
        for reply in response.replies:
            self._subject.outcome(reply.error.code, reply.error.message)
            self.answers[reply.sequence] = Answer(reply, [*map(download, reply.attachments)])

    def _judge(self, ending):
        assert ending != "OK" or self.answers.keys() == self._sent, "a command got no reply"
        outcomes = []
        for sequence, before, after in self._inputs:
            if sequence not in self.answers:
                return [*outcomes, ending]
            error = self.answers[sequence].reply.error
            outcomes.append(self._subject.outcome(error.code, error.message))
            if error.code and self._saw_all(before) and self._saw_all(after):
                assert self._seen(before) == self._seen(after), f"it failed, but wrote: {error}"
        return outcomes

    def _saw_all(self, look):
        """A fuzzed command may have ended the session or the stream, or filled the memory."""
        errors = [self.answers[n].reply.error for n in look if n in self.answers]
        is_sight = [not e.code or e.reason == UninitializedVariableError.reason for e in errors]
        return sum(is_sight) == len(look)

    def _seen(self, look):
        answers = [self.answers[sequence] for sequence in look]
        return [(r.error.code, r.list_variables, r.read_variable, data) for r, data in answers]
