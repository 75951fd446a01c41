"""What the store is asked to write."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensord.ir.constant import to_bytes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import Error, UnavailableError

CHUNK_BYTES = 1 << 20


class ConflictError(UnavailableError):
    """Another replica was there first. Nothing was written, and the work can be done again."""

    def __init__(self, message: str = "another replica is using the session; try again") -> None:
        super().__init__(message)


class DoubtError(ConflictError):
    """The same, unless an earlier try whose answer was lost did write. Only a resend can tell."""


class Description(NamedTuple):
    """A row of `sessions`."""

    id: str
    tenant: str
    name: str
    parent: str
    ttl: float | None
    compile: str
    created: float


class Totals(NamedTuple):
    variables: int
    variable_bytes: int


class LogRecord(NamedTuple):
    version: int
    variables: int
    variable_bytes: int
    # A full record replaces all earlier ones.
    is_full: bool
    data: bytes

    @property
    def is_long(self) -> bool:
        return len(self.data) > 8192


@dataclass(slots=True)
class Content:
    id: int
    array: HostArray
    base: int | None = None
    # It was stored once, and is written only if it has been freed since.
    may_exist: bool = False
    is_staged: bool = False
    # Whatever keeps `array` from changing until it is written.
    keeps: Any = None
    # A shared store never reuses the id of a freed content. It calls this, and refuses the commit.
    on_freed: Callable[[], None] | None = None

    def data(self) -> HostArray:
        if self.array.dtype.hasobject:
            self.array = np.frombuffer(to_bytes(self.array), np.uint8)
        return self.array.reshape(-1).view(np.uint8)


@dataclass(slots=True)
class Log:
    """A session's commits since it was loaded. Each builds on the last, so a failure ends all."""

    session: str
    tenant: str
    error: Error | None = None
    # Tells this log's commits from those that another replica made at the same version.
    writer: int = field(default_factory=lambda: secrets.randbits(63))


@dataclass(slots=True)
class Commit:
    """With nothing but `log` and `base`, it only asks whether the session is still as loaded."""

    log: Log
    # The version that it builds on, or 0 for a new session.
    base: int = 0
    record: LogRecord | None = None
    held: list[Content] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    description: Description | None = None
    deletes_session: bool = False
    # It starts the session's ttl anew, as any record does.
    renews: bool = False
    # It asks ahead of any work, so nothing is lost if the session has changed.
    is_precaution: bool = False
    has_landed: bool = False

    @property
    def is_large(self) -> bool:
        """Whether it keeps the session's own arrays, which a step could then only copy."""
        return bool(self.held) and any(content.keeps is not None for content in self.held)

    @property
    def is_plain(self) -> bool:
        """Whether it is no more than a new record."""
        is_record = self.record is not None and not (self.record.is_full or self.record.is_long)
        return is_record and not (self.held or self.released or self.description)

    @property
    def is_check(self) -> bool:
        return self.record is None and self.description is None and not self.deletes_session


class ContentIds:
    """Ids that rise, so that inserts touch few pages, and that no earlier run has in use."""

    def __init__(self, last: int) -> None:
        self._last = last

    def new(self) -> int:
        self._last = max(self._last + 1, time.time_ns())
        return self._last
