"""The compile cache: which signatures have an executable, and when one is worth making.

Only the event loop touches it, so it needs no lock. Compiles run in threads of their own, where no
other program's step waits behind them.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

import cachetools
import jax

from tensord.ir.errors import Error
from tensord_server.engine.compiled import Compiled, Layout
from tensord_server.engine.disk import DiskCache
from tensord_server.engine.gpu import Gpu, has_large_inputs
from tensord_server.engine.plan import Plan
from tensord_server.engine.signature import Signature
from tensord_server.engine.stacking import Batch, BatchLayout
from tensord_server.engine.trial import Trial
from tensord_server.engine.workers import Workers
from tensord_server.telemetry.metrics import COMPILE_SECONDS, EVENTS

# XLA's time grows faster than the graph: at this size it can take minutes.
MAX_COMPILED_NODES = 20_000

# A family that has compiled this many times keeps changing shape. A signature of it then compiles
# only after this many hits, until the family has had no miss for this long.
CHURN_COMPILES = 8
SETTLED_CALLS = 32
SETTLED_SECONDS = 60.0

# Batches must be this many times faster, since their calls also wait for each other.
BATCH_LEAD = 1.2

# With this many of a tenant's compiles unfinished, a recurring signature asks again later.
_MAX_PENDING = 64

# JAX keeps what it traced for thousands of shapes. Executables don't need that.
_BUILDS_A_SWEEP = 128

_log = logging.getLogger(__name__)


@dataclass
class Entry:
    signature: Signature
    tenant: str
    miss: str
    hits: int = 0
    compiling: asyncio.Future[Any] | None = None
    compiled: Compiled | None = None
    failure: str | None = None
    compile_seconds: float = 0.0
    from_disk: bool = False
    trial: Trial = field(default_factory=Trial)
    # Set if its executable is for several calls at once.
    batch: Batch | None = None

    @property
    def tier(self) -> str:
        if self.failure is not None:
            return "failed"
        if self.compiled is None:
            return "interpreter" if self.compiling is None else "compiling"
        return "trial" if self.trial.is_running else self.trial.favourite


@dataclass
class _Family:
    latest: Signature
    missed_at: float = 0.0
    # Since it was last settled.
    compiles: int = 0

    @property
    def is_settled(self) -> bool:
        return time.monotonic() - self.missed_at >= SETTLED_SECONDS

    @property
    def is_churning(self) -> bool:
        return self.compiles >= CHURN_COMPILES and not self.is_settled

    def note_miss(self, signature: Signature) -> None:
        if self.is_settled:
            self.compiles = 0
        self.latest, self.missed_at = signature, time.monotonic()


class CompileCache:
    def __init__(
        self,
        max_entries: int,
        max_seconds: float,
        disk: DiskCache | None,
        threads: int,
        gpu: Gpu | None = None,
    ) -> None:
        self._max_entries, self.max_seconds, self._disk = max_entries, max_seconds, disk
        self.gpu = gpu
        # Least recently used first.
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        remembered = max(max_entries, 1024)
        self._families: cachetools.LRUCache[str, _Family] = cachetools.LRUCache(remembered)
        self._evicted: cachetools.LRUCache[str, None] = cachetools.LRUCache(remembered)
        self._awaited = Workers(threads, "compile")
        self._pending: Counter[str] = Counter()
        self._builds = itertools.count(1)
        self._background = Workers(1, "background-compile")

    def lookup(self, signature: Signature, tenant: str) -> Entry:
        if (entry := self.entries.get(signature.key)) is not None:
            self.entries.move_to_end(signature.key)
            entry.hits += 1
            EVENTS[tenant]["cache_hits"] += 1
            return entry
        entry = self.entries[signature.key] = Entry(signature, tenant, self._why_missed(signature))
        self._family(signature).note_miss(signature)
        if len(self.entries) > self._max_entries:
            key, oldest = self.entries.popitem(last=False)
            self._evicted[key] = None
            EVENTS[oldest.tenant]["evictions"] += 1
        return entry

    def add_batch(self, signature: Signature, tenant: str, batch: Batch, plan: Plan) -> Entry:
        """Starts to compile an executable for several calls, in the background."""
        entry = self.lookup(signature, tenant)
        entry.miss, entry.batch = "calls were waiting together", batch
        entry.trial = Trial("unbatched", "batched", BATCH_LEAD)
        entry.trial.is_running = True
        self.compile(entry, plan, Counter(), background=True)
        return entry

    def _why_missed(self, signature: Signature) -> str:
        family = self._families.get(signature.family)
        if signature.key in self._evicted or (family and family.latest.key == signature.key):
            return "it had been evicted"
        return signature.difference_from(family.latest) if family else "a new program"

    def _family(self, signature: Signature) -> _Family:
        return self._families.setdefault(signature.family, _Family(signature))

    def compile_if_recurring(self, entry: Entry, plan: Plan, counters: Counter[str]) -> None:
        if entry.hits and entry.compiling is None and self._pending[entry.tenant] < _MAX_PENDING:
            family = self._family(entry.signature)
            if entry.hits >= SETTLED_CALLS or not family.is_churning:
                family.compiles += 1
                self.compile(entry, plan, counters, background=True)

    def compile(
        self, entry: Entry, plan: Plan, counters: Counter[str], *, background: bool = False
    ) -> asyncio.Future[Any]:
        """Starts the entry's one compile, unless it has started. `counters` are the caller's.

        The future ends with it, or at the limit of time. XLA cannot be interrupted, so the entry
        may then still get its executable.
        """
        if entry.compiling is None:
            task = asyncio.ensure_future(self._compile(entry, plan, counters, background))
            self._pending[entry.tenant] += 1
            task.add_done_callback(lambda _: self._pending.subtract([entry.tenant]))
            entry.compiling = asyncio.ensure_future(asyncio.wait([task], timeout=self.max_seconds))
        return entry.compiling

    async def _compile(
        self, entry: Entry, plan: Plan, counters: Counter[str], background: bool
    ) -> None:
        pool = self._background if background else self._awaited
        try:
            built = await pool.run(entry.tenant, self._build, entry, plan)
        except Exception as error:
            _log.warning("cannot compile %r", entry.signature.name, exc_info=error)
            # JAX says so where an op has no derivative.
            is_plain = isinstance(error, Error | NotImplementedError)
            entry.failure = f"{error!s:.200}" if is_plain else "XLA refused it"
            EVENTS[entry.tenant]["failed_compiles"] += 1
            return
        entry.compiled, entry.from_disk, entry.compile_seconds = built
        if (gpu := entry.compiled.gpu) is not None:
            entry.signature = entry.signature._replace(device=gpu.name)
            if entry.batch is None and has_large_inputs(plan):
                entry.trial.decide("compiled")
        if not entry.from_disk:
            COMPILE_SECONDS.observe(entry.compile_seconds)
        for tally in (EVENTS[entry.tenant], counters):
            tally["disk_hits" if entry.from_disk else "compiles"] += 1

    def _build(self, entry: Entry, plan: Plan) -> tuple[Compiled, bool, float]:
        if self.gpu is not None and self.gpu.suits(plan):
            try:
                return self._build_for(self.gpu, entry, plan)
            except Exception as error:  # Its plugin's errors share no other base.
                name = entry.signature.name
                _log.warning("cannot compile %r for the GPU; trying the CPU", name, exc_info=error)
        return self._build_for(None, entry, plan)

    def _build_for(self, gpu: Gpu | None, entry: Entry, plan: Plan) -> tuple[Compiled, bool, float]:
        start = time.perf_counter()
        layout = BatchLayout(plan, gpu, entry.batch) if entry.batch else Layout(plan, gpu)
        if layout.nodes > MAX_COMPILED_NODES:
            raise Error(f"its {layout.nodes} nodes are above the limit of {MAX_COMPILED_NODES}")
        device, build = (gpu.device, gpu.build) if gpu else (jax.devices()[0], "cpu")
        key = f"{entry.signature.key} {build}"
        stored = self._disk.load(key, device) if self._disk else None
        executable = stored or layout.compile()
        seconds = time.perf_counter() - start
        if next(self._builds) % _BUILDS_A_SWEEP == 0:
            jax.clear_caches()
        if self._disk and stored is None:
            self._disk.save(key, executable)
        return layout.load(executable), stored is not None, seconds

    def close(self) -> None:
        for pool in (self._awaited, self._background):
            pool.close()
