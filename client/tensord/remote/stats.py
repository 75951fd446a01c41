"""What the server reports about itself."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class _Counters:
    @classmethod
    def of(cls, counters: Mapping[str, int]) -> Self:
        return cls(**{field.name: counters.get(field.name, 0) for field in dataclasses.fields(cls)})


@dataclass(frozen=True)
class SessionStats(_Counters):
    """The first three count this `Session` object's traffic. The rest count for all clients."""

    round_trips: int
    bytes_sent: int
    bytes_received: int
    # Steps that computed something, on either tier. A plain assignment or read is not one.
    runs: int
    interpreted_runs: int
    compiled_runs: int
    compiles: int
    # Times that a partial write had to copy a whole variable, whose old value was still needed.
    copies: int
    variable_bytes: int
    handles: int


@dataclass(frozen=True)
class ServerStats(_Counters):
    sessions: int
    # Those in memory. Tensors that sessions share count once.
    variable_bytes: int
    # Transactions on disk. Durable steps that wait together share one.
    commits: int
    compiles: int
    failed_compiles: int
    # Executables loaded from the disk cache, which aren't counted as compiles.
    disk_hits: int
    cache_hits: int
    cache_entries: int
    evictions: int
    # Runs of a model for several calls at once, and the calls in them.
    batches: int
    batched_runs: int


@dataclass(frozen=True)
class SessionInfo:
    id: str
    # None for a scratch session.
    name: str | None
    parent: str | None
    ttl: float | None
    variables: int
    variable_bytes: int
    # Its `compiled_runs`, `interpreted_runs`, `compiles` and `copies`, and the commands `queued`.
    counters: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class CacheEntry:
    key: str
    program: str
    signature: str
    hits: int
    tier: str
    compile_seconds: float
    from_disk: bool
    # Why the first call with this signature missed.
    miss: str
