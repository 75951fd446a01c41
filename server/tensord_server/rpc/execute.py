"""One `Execute` stream: it takes commands, sends replies, and holds back a hasty client."""

import asyncio
import collections
import time
from collections.abc import Mapping
from typing import Any

from tensord.ir.errors import Error, InvalidArgumentError, UnavailableError
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import framing
from tensord.wire.framing import Attachments, Packet
from tensord_server.engine.budget import Charge, Tally
from tensord_server.engine.demand import SMALL_MESSAGE_BYTES, Demand
from tensord_server.engine.turns import TURN_SECONDS
from tensord_server.rpc.auth import Caller
from tensord_server.rpc.calls import Definition, Definitions
from tensord_server.rpc.census import parsed_bytes
from tensord_server.rpc.commands import RESEND, Commands
from tensord_server.rpc.context import Context
from tensord_server.rpc.gate import Ending
from tensord_server.rpc.span import Span
from tensord_server.rpc.unary import parse
from tensord_server.rpc.wires import Wire, misplaced_chunk

# No command is taken while the unanswered ones are this many, or they and their replies hold this
# much. So a client that runs ahead or reads slowly holds back only itself.
MAX_UNANSWERED = 4096
MAX_HELD_BYTES = 64 << 20
# The same for uploads, or a quarter of the tenant's memory if that is less. It is more than the
# Python client submits, so that one session's uploads don't hold up its other sessions.
MAX_UPLOADED_BYTES = 512 << 20
# What an attachment takes beyond its size, and what a small command takes while it waits.
_ARRAY_BYTES, _COMMAND_BYTES = 512, 2048


class Stream:
    def __init__(
        self,
        wire: Wire,
        headers: Mapping[str, str],
        caller: Caller,
        client: str,
        commands: Commands,
        demand: Demand,
    ) -> None:
        self._wire, self._caller, self._client = wire, caller, client
        self._commands, self._demand, self._memory = commands, demand, demand.memory
        # Once false, commands are dropped unanswered, and their client will send them again.
        self._is_accepting = True
        # Once done, so are replies, since none may overtake that of a command to be resent.
        self._cut: Ending = asyncio.get_running_loop().create_future()
        resent = headers.get("tensord-resent", "")
        self._resent = int(resent[:20]) if resent.isascii() and resent.isdigit() else 0
        self._definitions = Definitions(demand.memory)
        self._outbox: collections.deque[Packet] = collections.deque()
        self._unanswered = self._reply_bytes = 0
        # What the commands that are waiting came in.
        self._messages, self._uploads = Tally(demand.memory), Tally(demand.memory)
        self._answered = asyncio.Event()
        # Quick commands are answered as they are taken, and their replies then need no task.
        self._is_taking = False
        self._turns = demand.turns
        self._is_writing = False
        self._writer: asyncio.Task[None] | None = None

    async def serve(self, ending: Ending) -> None:
        """Until the client ends its side or it must end, and all that was taken is answered."""
        reading = asyncio.ensure_future(self._read())
        try:
            ends: list[asyncio.Future[Any]] = [reading, ending, self._cut]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            self._is_accepting = False
            while self._unanswered:
                await self._next_answer()
            if self._cut.done():
                raise self._cut.result()
            if not (reading.done() and reading.result()):
                raise ending.result()
        finally:
            reading.cancel()
            self._demand.withdraw()

    # Commands

    async def _read(self) -> bool:
        """Whether it took every command that the client had."""
        wire = self._wire
        await wire.write(b"")
        try:
            while (data := await wire.read()) is not None:
                if not self._is_accepting:
                    return False
                await self._take_all(data)
                if self._outbox and not wire.has_more:
                    await self._flush()
                self._is_taking = self._is_taking and wire.has_more
            return self._is_accepting
        finally:
            self._stop_taking()

    async def _take_all(self, data: bytes) -> None:
        if (size := len(data)) > SMALL_MESSAGE_BYTES:
            size = parsed_bytes(pb.ExecuteRequest.DESCRIPTOR, data, self._memory)
        message: pb.ExecuteRequest = parse(pb.ExecuteRequest, data)
        if message.chunk:
            raise misplaced_chunk()
        for id_ in message.define:
            used = self._memory.used
            self._definitions.define(id_, message.define[id_])
            # A definition counts for its own part of the message.
            size = max(size - (self._memory.used - used), len(data))
        # Protobuf's own containers are slow to iterate, even when they are empty.
        commands = message.commands[:]
        # A lone command on a quiet stream is the usual case, and too small to matter.
        is_negligible = len(data) <= SMALL_MESSAGE_BYTES and len(commands) + self._unanswered < 16
        size += _COMMAND_BYTES * min(len(commands), MAX_UNANSWERED)
        charge = None if is_negligible else Charge(self._messages, size)
        for number, command in enumerate(commands, 1):
            if self._turns.spent > TURN_SECONDS or (self._unanswered and self._is_ahead):
                await self._pause()
            if not command.attachments:
                self._take(command, self._context(command, charge))
            elif number < len(commands):
                raise InvalidArgumentError("a command with attachments must end its message")
            else:
                await self._take_upload(command)
        for id_ in message.forget[:]:
            self._definitions.forget(id_)

    @property
    def _is_ahead(self) -> bool:
        return (
            self._unanswered >= MAX_UNANSWERED
            or self._messages.used + self._reply_bytes > MAX_HELD_BYTES
            or self._uploads.used > min(MAX_UPLOADED_BYTES, self._memory.limit // 4)
            or self._memory.is_overdrawn
        )

    async def _pause(self) -> None:
        """Sends what is ready, and waits until there is room and the tenant has a turn."""
        await self._flush()
        while self._unanswered and self._is_ahead:
            await self._next_answer()
        await self._turns.wait()

    async def _take_upload(self, command: pb.Command) -> None:
        await self._flush()
        context = self._context(command, None)
        size = sum(command.attachments) + _ARRAY_BYTES * len(command.attachments)
        try:
            self._memory.check(size, "the upload")
        except Error as error:
            self._take(command, context, error.with_traceback(None))
            await self._flush()
            return await self._wire.skip(sum(command.attachments))
        context.charge = Charge(self._uploads, size)
        context.received = [*map(framing.allocate, command.attachments)]
        if await self._wire.fill(context.received):
            self._take(command, context)
        return None

    def _context(self, command: pb.Command, charge: Charge | None) -> Context:
        action, sequence = command.WhichOneof("action") or "none", command.sequence
        span = Span("execute", action, self._caller, sequence)
        return Context(
            span, self._demand, charge, self._client, Attachments(), sequence <= self._resent
        )

    def _take(self, command: pb.Command, context: Context, refusal: Error | None = None) -> None:
        if not self._is_accepting:
            return
        definition: Definition | Error | None = refusal
        if refusal is None and context.span.action == "call":
            definition = self._definitions.get(command.call.program)
        self._is_taking = True
        self._unanswered += 1
        start = time.monotonic()
        self._commands.submit(command, context, definition, self._deliver)
        self._turns.spent += time.monotonic() - start

    # Replies

    def _deliver(self, packet: Packet) -> None:
        if packet is RESEND and not self._cut.done():
            self._cut.set_result(UnavailableError("another replica has used a session; resend"))
            self._demand.withdraw()
        if self._cut.done():
            packet = RESEND
        self._outbox.append(packet)
        self._reply_bytes += len(packet.message)
        if packet.attachments:
            self._reply_bytes += _attached_bytes(packet)
        if not self._is_taking:
            self._stop_taking()

    def _stop_taking(self) -> None:
        self._is_taking = False
        if self._outbox and not self._is_writing:
            self._is_writing = True
            self._writer = asyncio.create_task(self._write())

    async def _flush(self) -> None:
        """Call it before any wait, since until then nobody else will write."""
        self._is_taking = False
        if self._outbox and not self._is_writing:
            await self._write()

    async def _write(self) -> None:
        self._is_writing = True
        try:
            while self._outbox:
                await self._write_some()
        finally:
            self._is_writing = False

    async def _write_some(self) -> None:
        """Messages cost more than bytes, so the replies that are waiting go as one."""
        outbox = self._outbox
        last = outbox.popleft()
        messages, size = [last.message], len(last.message)
        while outbox and not last.attachments and size < framing.CHUNK_BYTES:
            last = outbox.popleft()
            messages.append(last.message)
            size += len(last.message)
        if last.attachments:
            size += _attached_bytes(last)
        try:
            await self._wire.write(b"".join(messages), last.attachments)
        finally:
            self._unanswered -= len(messages)
            self._reply_bytes -= size
            self._answered.set()

    async def _next_answer(self) -> None:
        self._answered.clear()
        await self._answered.wait()


def _attached_bytes(packet: Packet) -> int:
    return sum([array.nbytes for array in packet.attachments])
