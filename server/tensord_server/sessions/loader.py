"""Brings a durable session from the store into memory. A content that is resident is shared."""

import asyncio
import weakref
from dataclasses import dataclass, field

import numpy as np

from tensord.ir.constant import from_bytes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import DataLossError
from tensord.ir.types import Name, TensorType, Type, leaves, parse_name
from tensord.wire.framing import Packet
from tensord.wire.values import decode_type
from tensord_server.engine.budget import Memory
from tensord_server.engine.engine import Engine
from tensord_server.engine.memory import Buffer, Storage
from tensord_server.sessions.journal import Journal, Stored
from tensord_server.sessions.state import Value, Visitor
from tensord_server.store import patches
from tensord_server.store.changes import Log, LogRecord
from tensord_server.store.reader import Reader
from tensord_server.store.store import Store
from tensord_server.store.v1.record_pb2 import Record


@dataclass
class Loaded:
    journal: Journal
    variables: dict[Name, Value] = field(default_factory=dict)
    visitors: dict[str, Visitor] = field(default_factory=dict)

    @property
    def is_damaged(self) -> bool:
        tensors = (tensor for value in self.variables.values() for tensor in value.tensors)
        return any(type(tensor.storage.array) is str for tensor in tensors)


class Loader:
    def __init__(self, store: Store, engine: Engine) -> None:
        self._store, self._engine = store, engine
        self._resident: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
        self._reading: dict[int, asyncio.Task[Buffer]] = {}

    def new_journal(self, session: str, tenant: str) -> Journal:
        return Journal(Log(session, tenant), self._store, self._resident)

    async def load(self, session: str, tenant: str) -> Loaded:
        loaded = await self._load(self._store.reader, session, tenant)
        if self._store.is_shared and loaded.is_damaged:
            # More likely, another replica replaced a value while it was being read.
            async with self._store.snapshot() as reader:
                return await self._load(reader, session, tenant)
        return loaded

    async def _load(self, reader: Reader, session: str, tenant: str) -> Loaded:
        log, memory = await self._store.read(reader.log, session), self._engine.memory.of(tenant)
        loaded = Loaded(journal := self.new_journal(session, tenant))
        journal.version, journal.full_bytes = log[-1].version, len(log[0].data)
        journal.log_bytes = sum(len(record.data) for record in log[1:])
        writes = await self._engine.in_thread(_replay, log, loaded.visitors)
        for name, (type_, tensors) in writes.items():
            stored = [Stored(t.content, t.patch_bytes) if t.content else None for t in tensors]
            buffers = [
                await self._content(reader, name, leaf, place, memory)
                if place
                else _inline(leaf, tensor.data, memory)
                for leaf, tensor, place in zip(leaves(type_), tensors, stored, strict=True)
            ]
            loaded.variables[name] = Value.take(type_, iter(buffers), memory)
            journal.track(name, loaded.variables[name], stored)
        return loaded

    async def _content(
        self, reader: Reader, name: Name, type_: TensorType, stored: Stored, memory: Memory
    ) -> Buffer:
        storage = self._resident.get(stored.content)
        if storage is not None and storage.stored_as == stored:
            return Buffer(type_, storage)
        if (reading := self._reading.get(stored.content)) is None:
            reading = self._reading[stored.content] = asyncio.create_task(
                self._read(reader, type_, stored, memory)
            )
        try:
            return (await reading).share()
        except DataLossError as error:
            # The other variables stay usable, and this one can be assigned or deleted.
            reason = f"the stored value of variable {name!r} is damaged: {error}"
            damaged = Storage(reason, type_.nbytes, memory)
            damaged.stored_as = stored
            return Buffer(type_, damaged)

    async def _read(
        self, reader: Reader, type_: TensorType, stored: Stored, memory: Memory
    ) -> Buffer:
        try:
            memory.reserve(type_.nbytes, "loading the session")
            try:
                array = await self._store.read(_assemble, reader, type_, stored.content)
            finally:
                memory.release(type_.nbytes)
            buffer = Buffer.of(type_, array, memory)
        finally:
            del self._reading[stored.content]
        buffer.storage.stored_as, self._resident[stored.content] = stored, buffer.storage
        return buffer


def _assemble(reader: Reader, type_: TensorType, content: int) -> HostArray:
    parts = reader.content(content)
    array = from_bytes(type_, next(parts))
    for patch in parts:
        patches.apply(array, patch)
    return array


def _inline(type_: TensorType, data: bytes, memory: Memory) -> Buffer:
    memory.check(len(data), "loading the session")
    return Buffer.of(type_, from_bytes(type_, data), memory)


def _replay(
    log: list[LogRecord], visitors: dict[str, Visitor]
) -> dict[Name, tuple[Type, list[Record.Tensor]]]:
    writes: dict[str, Record.Write] = {}
    for entry in log:
        record = Record.FromString(entry.data)
        for name in record.deletes:
            del writes[name]
        writes |= {write.name: write for write in record.writes}
        for progress in record.progress:
            visitor = visitors.setdefault(progress.client, Visitor())
            visitor.sequence = progress.sequence
            for reply in reversed(progress.replies):
                attachments = [np.frombuffer(data, np.uint8) for data in reply.attachments]
                visitor.replies[reply.sequence] = Packet(reply.message, attachments)
            visitor.acknowledge(progress.acknowledged)
    return {parse_name(n): (decode_type(w.type), list(w.tensors)) for n, w in writes.items()}
