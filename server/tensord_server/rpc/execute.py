"""One `Execute` stream: it frames commands and replies, and holds back a client that runs ahead."""

import asyncio
import collections
import time

import grpc

from tensord.ir.errors import Error, InvalidArgumentError
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import framing
from tensord.wire.framing import Assembler, Attachments, Packet
from tensord_server.engine.memory import Memory
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.calls import Definition, Definitions
from tensord_server.rpc.commands import Commands
from tensord_server.rpc.context import Context
from tensord_server.rpc.span import Span
from tensord_server.rpc.unary import parse
from tensord_server.sessions.serial import TURN_SECONDS

# The stream is not read while this many of its commands are unanswered.
MAX_UNANSWERED = 4096
# What an attachment takes beyond its size.
_ARRAY_BYTES = 512


class _Upload:
    """A command that waits for its attachments, whose memory is reserved meanwhile."""

    def __init__(self, command: pb.Command, definition: Definition | Error | None, memory: Memory):
        self.command, self.definition, self._memory = command, definition, memory
        self._size = sum(command.attachments) + _ARRAY_BYTES * len(command.attachments)
        memory.reserve(self._size, "the upload")
        self.assembler = Assembler(command.attachments)

    def release(self) -> None:
        self._memory.release(self._size)
        self._size = 0


class Stream:
    def __init__(
        self,
        rpc: grpc.aio.ServicerContext[bytes, bytes],
        caller: Caller,
        client: str,
        commands: Commands,
        memory: Memory,
    ) -> None:
        self._rpc, self._caller, self._client = rpc, caller, client
        self._commands, self._memory = commands, memory
        # Once false, commands are dropped unanswered, and their client will send them again.
        self.is_accepting = True
        resent = dict(rpc.invocation_metadata() or ()).get("tensord-resent", "")
        self._resent = int(resent[:20]) if resent.isascii() and resent.isdigit() else 0
        self._definitions = Definitions()
        self._upload: _Upload | None = None
        self._outbox: collections.deque[Packet] = collections.deque()
        self._unanswered = 0
        self._answered = asyncio.Event()
        # Whether something is going to write the outbox, so that a new reply needs no task.
        self._will_write = False
        self._writer: asyncio.Task[None] | None = None

    async def read_commands(self) -> None:
        """Until the client ends its side."""
        await self._rpc.write(b"")
        try:
            while isinstance(data := await self._rpc.read(), bytes):
                # Quick commands are answered at once, and this task then writes their replies.
                writes, self._will_write = not self._will_write, True
                try:
                    await self._receive(data)
                finally:
                    if writes:
                        self._will_write = False
                if writes and self._outbox:
                    await self._write()
                if self._unanswered > MAX_UNANSWERED:
                    await self.wait_until_unanswered(MAX_UNANSWERED)
        finally:
            # A dead client looks like a clean end, so only a complete upload may count.
            if self._upload is not None:
                self._upload.release()

    async def wait_until_unanswered(self, most: int) -> None:
        while self._unanswered > most:
            if self._outbox and not self._will_write:
                await self._write()
                continue
            self._answered.clear()
            await self._answered.wait()

    async def _receive(self, data: bytes) -> None:
        if (chunk := framing.chunk_in(data)) is not None:
            return self._add_chunk(chunk)
        message: pb.ExecuteRequest = parse(pb.ExecuteRequest, data)
        if not self.is_accepting:
            return None
        if self._upload is not None or message.chunk:
            raise InvalidArgumentError("a chunk must travel alone, and before any later command")
        for id_ in message.define:
            self._definitions.define(id_, message.define[id_])
        deadline = time.monotonic() + TURN_SECONDS
        for command in message.commands:
            if self._upload is not None:
                raise InvalidArgumentError("a command with attachments must end its message")
            self._accept(command)
            if time.monotonic() > deadline:
                await asyncio.sleep(0)
                deadline = time.monotonic() + TURN_SECONDS
        for id_ in message.forget:
            self._definitions.forget(id_)
        return None

    def _accept(self, command: pb.Command) -> None:
        if not self.is_accepting:
            return None
        definition: Definition | Error | None = None
        try:
            if command.HasField("call"):
                definition = self._definitions.get(command.call.program)
            if command.attachments:
                self._upload = _Upload(command, definition, self._memory)
                return self._add_chunk(None)
        except Error as error:
            definition = error  # Its chunks will be dropped, as no upload is waiting.
        self._unanswered += 1
        context = Context(self._span(command), self._client, Attachments())
        context.is_resent = command.sequence <= self._resent
        return self._commands.submit(command, context, definition, self._deliver)

    def _span(self, command: pb.Command) -> Span:
        return Span(
            "execute", command.WhichOneof("action") or "none", self._caller, command.sequence
        )

    def _add_chunk(self, chunk: memoryview | None) -> None:
        if (upload := self._upload) is None or not self.is_accepting:
            return
        if chunk is not None:
            upload.assembler.add(chunk)
        if not upload.assembler.is_complete:
            return
        self._upload = None
        self._unanswered += 1
        received = upload.assembler.arrays
        span = self._span(upload.command)
        context = Context(span, self._client, Attachments(), received, upload.release)
        context.is_resent = upload.command.sequence <= self._resent

        def deliver(packet: Packet) -> None:
            upload.release()
            self._deliver(packet)

        self._commands.submit(upload.command, context, upload.definition, deliver)

    def _deliver(self, packet: Packet) -> None:
        self._outbox.append(packet)
        if not self._will_write:
            self._will_write = True
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        """Empties the outbox. Messages cost more than bytes, so what waits goes as one."""
        self._will_write = True
        try:
            while self._outbox:
                count, message, last = self._next_message()
                try:
                    await self._rpc.write(message)
                    for array in last.attachments:
                        for chunk in framing.chunks(array):
                            await self._rpc.write(chunk)
                except (grpc.aio.BaseError, asyncio.InvalidStateError):
                    pass  # The client is gone. Its sessions keep the replies for when it resends.
                finally:
                    self._unanswered -= count
                    self._answered.set()
        finally:
            self._will_write = False

    def _next_message(self) -> tuple[int, bytes, Packet]:
        outbox = self._outbox
        last = outbox.popleft()
        messages, size = [last.message], len(last.message)
        while outbox and not last.attachments and size < framing.CHUNK_BYTES:
            last = outbox.popleft()
            messages.append(last.message)
            size += len(last.message)
        return len(messages), b"".join(messages), last
