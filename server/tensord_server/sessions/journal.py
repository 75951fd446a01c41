"""Turns a durable session's steps into commits.

A step changes the session in memory at once, and its reply waits for the commit. The steps behind
it need not wait, so they can share that commit. If it fails, so do they all, and the session is
loaded again from the store.
"""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, MutableMapping
from typing import NamedTuple

from tensord.ir.constant import to_bytes
from tensord.ir.errors import UnavailableError
from tensord.ir.indexing import selected_shape
from tensord.ir.types import Name, TensorType, Type, spell
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.errors import failure
from tensord.wire.values import encode_value
from tensord_server.engine.memory import Buffer, Storage
from tensord_server.sessions.state import Change, Value, Visitor
from tensord_server.store import patches
from tensord_server.store.changes import Commit, Content, Log, LogRecord
from tensord_server.store.patches import Selection
from tensord_server.store.store import Outcome, Store
from tensord_server.store.v1.record_pb2 import Record

# A tensor up to this size goes inside the record. Forks can't share it, but its step is quick.
_INLINE_BYTES = 2 << 10
# A new content up to this size is copied, so that the next step needn't wait for it to be written.
_COPIED_BYTES = 1 << 20
_MAX_PATCH_BYTES = 64 << 20
# The least that a patch counts for, which bounds how many a load must apply.
_MIN_PATCH_BYTES = 16 << 10
# A log is replaced by one full record when the rest of it outgrows both this and that record.
_MIN_LOG_BYTES = 64 << 10
# The most that a record holds of one client's replies, newest first.
_MAX_REPLY_BYTES = 16 << 20


class Stored(NamedTuple):
    content: int
    patch_bytes: int = 0


class Journal:
    def __init__(self, log: Log, store: Store, resident: MutableMapping[int, Storage]) -> None:
        self.log = log
        self._store, self._resident = store, resident
        self.version = 0
        self.full_bytes = self.log_bytes = 0
        # The last commit. Until it lands, nobody may learn what the session holds.
        self.outcome: Outcome | None = None
        # With a shared store: how to take back each command whose commit failed, oldest first.
        self.undo: list[Callable[[], None]] = []
        self.renewed_at = 0.0
        # For each variable: its bytes, and for each tensor, its content unless it is inline.
        self._variables: dict[Name, tuple[int, list[Stored | None]]] = {}
        self._variable_bytes = 0
        self._holds: Counter[int] = Counter()

    def track(self, name: Name, value: Value | None, stored: list[Stored | None]) -> list[int]:
        """Notes where a variable is stored now, and returns the contents that it used before."""
        size, old = self._variables.pop(name, (0, []))
        self._variable_bytes -= size
        if value is not None:
            self._variables[name] = value.nbytes, stored
            self._variable_bytes += value.nbytes
        for new in filter(None, stored):
            self._holds[new.content] += 1
        for gone in filter(None, old):
            self._holds[gone.content] -= 1
        return [gone.content for gone in filter(None, old)]

    def unchanged(self, name: Name, value: Value) -> None:
        """Notes that a step which claimed the variable's buffers failed, so they are as stored."""
        _, places = self._variables.get(name, (0, []))
        for tensor, stored in zip(value.tensors, places, strict=False):
            tensor.storage.stored_as = stored

    def commit_for(
        self,
        change: Change,
        variables: dict[Name, Value],
        visitors: dict[str, Visitor],
        client: str,
    ) -> Commit:
        """The commit for a change that `client` has just made. `variables` include it."""
        commit = Commit(self.log, self.version)
        dropped: list[int] = []
        for name in change.deletes:
            dropped += self.track(name, None, [])
        position = 0
        for name, value in change.writes.items():
            stored = []
            for leaf, tensor in enumerate(value.tensors):
                selections = change.selections.get(position + leaf, [])
                base = (
                    self._variables[name][1][leaf]
                    if selections and name in self._variables
                    else None
                )
                stored.append(self._store_tensor(tensor, base, selections, commit))
            position += len(stored)
            dropped += self.track(name, value, stored)
        for content in set(dropped):
            if not self._holds[content]:
                del self._holds[content]
                commit.released.append(content)

        is_full = not self.version or self.log_bytes > max(self.full_bytes, _MIN_LOG_BYTES)
        record = Record() if is_full else Record(deletes=map(spell, change.deletes))
        for name, value in (variables if is_full else change.writes).items():
            write = record.writes.add(name=spell(name), type=_encoded(value.type))
            for tensor, place in zip(value.tensors, self._variables[name][1], strict=True):
                if place is None:
                    write.tensors.add(data=to_bytes(tensor.host()))
                else:
                    write.tensors.add(content=place.content, patch_bytes=place.patch_bytes)
        for name in visitors if is_full else (client,) if client else ():
            _add_progress(record, name, visitors[name], everything=is_full)

        data = record.SerializeToString()
        self.version += 1
        self.full_bytes = len(data) if is_full else self.full_bytes
        self.log_bytes = 0 if is_full else self.log_bytes + len(data)
        commit.record = LogRecord(self.version, len(variables), self._variable_bytes, is_full, data)
        return commit

    def _store_tensor(
        self, tensor: Buffer, base: Stored | None, selections: list[Selection], commit: Commit
    ) -> Stored | None:
        storage = tensor.storage
        if storage.nbytes <= _INLINE_BYTES:
            return None
        stored: Stored | None = storage.stored_as
        if stored and (stored.content in self._holds or self._store.may_share(self.log.session)):
            if stored.content not in self._holds:
                whole = Content(stored.content, tensor.host(), may_exist=True, keeps=tensor.share())
                whole.on_freed = functools.partial(_forget_place, weakref.ref(storage), stored)
                self._hold(whole, commit)
            return stored
        id_ = self._store.new_id()
        size = sum(_bytes_selected(tensor.type, selection) for selection in selections)
        total = (base.patch_bytes if base else 0) + max(size, _MIN_PATCH_BYTES)
        # Once the patches outgrow the tensor it is written whole, which at most doubles their cost.
        if base and total <= storage.nbytes and size <= min(_MAX_PATCH_BYTES, storage.nbytes // 2):
            stored = Stored(id_, total)
            content = Content(id_, patches.encode(tensor.host(), selections), base.content)
        else:
            stored, size = Stored(id_), storage.nbytes
            content = Content(id_, tensor.host() if size > _COPIED_BYTES else tensor.host().copy())
        if size > _COPIED_BYTES:
            content.keeps = tensor.share()
        self._hold(content, commit)
        storage.stored_as, self._resident[id_] = stored, storage
        return stored

    def _hold(self, content: Content, commit: Commit) -> None:
        self._holds[content.id] = 0
        commit.held.append(content)


def _forget_place(reference: weakref.ref[Storage], freed: Stored) -> None:
    if (storage := reference()) is not None and storage.stored_as == freed:
        storage.stored_as = None


def _bytes_selected(type_: TensorType, selection: Selection) -> int:
    """With the indices. Strings have no fixed size, so they are never worth a patch."""
    key, indices = selection
    shape = selected_shape(type_.shape, key, [TensorType(x.dtype, x.shape) for x in indices])
    itemsize = _MAX_PATCH_BYTES if type_.dtype.hasobject else type_.dtype.itemsize
    return math.prod(shape) * itemsize + sum(index.nbytes for index in indices)


@functools.lru_cache(maxsize=1024)
def _encoded(type_: Type) -> pb.Value:
    return encode_value(type_)


def _add_progress(record: Record, client: str, visitor: Visitor, *, everything: bool) -> None:
    """Replies of commands that wrote nothing go along too, since a resend cannot run them again."""
    oldest = next(iter(visitor.replies), visitor.sequence + 1)
    progress = record.progress.add(client=client, sequence=visitor.sequence, acknowledged=oldest)
    room = _MAX_REPLY_BYTES
    for sequence in reversed(visitor.replies):
        if sequence <= visitor.stored_sequence and not everything:
            break
        message, attachments, _ = visitor.replies[sequence]
        size = len(message) + sum([array.nbytes for array in attachments])
        if size <= room:
            room -= size
        else:
            lost = UnavailableError("the command ran, but a restart lost its large reply")
            message, attachments, _ = failure(sequence, lost)
        progress.replies.add(
            sequence=sequence, message=message, attachments=map(to_bytes, attachments)
        )
    visitor.stored_sequence = visitor.sequence
