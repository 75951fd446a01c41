"""The device behind a session: it runs lazy tensors and programs there.

A lazy read must see its variable as it was before any later write through this session. So a step
pins the reads that outlive it: the server keeps their tensors, and they become ordinary values.

A read that another thread's step pins may be the first half of `s[name] += x`, which must not lose
that step's write. So such an overtaken read keeps both options until it is used.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensord.array.expr import CURRENT, EMBEDDED, HOST, READ, VALUE, Expr, mixing_error, value
from tensord.array.tensor import Tensor
from tensord.array.variants import UNSET, Value, flatten, unflatten
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    StaleError,
    UnavailableError,
)
from tensord.ir.graph import Node, Program
from tensord.ir.types import Name, Type, leaves
from tensord.tracing.backend import SMALL_BYTES, Backend, Call, Handle, HostValue, Pin, Shared
from tensord.tracing.scope import (
    Scope,
    accumulated,
    takes_variable_dtype,
    uninitialized,
    variable_value,
)
from tensord.tracing.tracer import Effects, Trace, Tracer

# How often a step is traced again while other clients keep changing the variables' types.
MAX_ATTEMPTS = 100

OPEN: "weakref.WeakSet[Workspace]" = weakref.WeakSet()


class Workspace(Scope):
    def __init__(self, session: Any, backend: Backend) -> None:
        super().__init__(session)
        self.backend = backend
        self._tracer = Tracer(self)
        # Held from tracing a step until its expressions are resolved.
        self.lock = threading.RLock()
        # Each variable's lazy reads, with the threads that made them.
        self._reads: dict[Name, weakref.WeakKeyDictionary[Expr, int]] = {}
        self._overtaken: weakref.WeakKeyDictionary[Expr, Handle] = weakref.WeakKeyDictionary()
        # Variables that were read but have no tensor, so that no expression records the read.
        self._read_empty: dict[Name, Type] = {}
        OPEN.add(self)

    @property
    def types(self) -> dict[Name, Type]:
        if (types := self.backend.types) is None:
            types = self.backend.types = self.backend.list_variables()
        return types

    def doubt(self) -> None:
        if self.session.name:  # A scratch session rarely has another client.
            self.backend.types = None

    # Variables

    def read(self, name: Name) -> Value:
        type_ = self.types.get(name)
        if type_ is None or _is_empty(type_):
            if not self.contains(name):
                raise uninitialized(name)
            type_ = self.types[name]
        return self._read_as(name, type_)

    def _read_as(self, name: Name, type_: Type) -> Value:
        exprs = self._new_reads(name, type_)
        with self.lock:
            if name not in self._reads:
                self._reads[name] = weakref.WeakKeyDictionary()
            for expr in exprs:
                self._reads[name][expr] = threading.get_ident()
            if not exprs:
                self._read_empty[name] = type_
            return variable_value(name, type_, exprs)

    def read_now(self, name: Name) -> Value:
        type_, arrays = self.backend.read_variable(name)
        pairs = zip(leaves(type_), arrays, strict=True)
        return unflatten(type_, (Tensor(value(leaf, self, array)) for leaf, array in pairs))

    def contains(self, name: Name) -> bool:
        found = self.backend.list_variables([name])
        if found:
            self.types.update(found)
        else:
            self.types.pop(name, None)
        return bool(found)

    def names(self) -> list[Name]:
        self.backend.types = None
        return list(self.types)

    def write(self, values: Mapping[Name, Value], temporary: Expr | None = None) -> None:
        adapting = [name for name, new in values.items() if takes_variable_dtype(new)]
        self._write(lambda: values, adapting, temporary)

    def setdefault(self, name: Name, default: Value) -> None:
        if not self.contains(name):
            self._write(lambda: {} if name in self.types else {name: default}, [name])

    def accumulate(self, name: Name, addend: Value) -> None:
        def total() -> dict[Name, Value]:
            type_ = self.types.get(name)
            return {name: accumulated(self._read_as(name, type_) if type_ else UNSET, addend)}

        self._write(total, [name], rereads=True)

    def _write(
        self,
        values: Callable[[], Mapping[Name, Value]],
        depends_on: Sequence[Name],
        temporary: Expr | None = None,
        *,
        rereads: bool = False,
    ) -> None:
        """Assigns `values()`, again if one of `depends_on` turns out not to be as it seemed."""
        with self.lock:
            for _ in range(MAX_ATTEMPTS):
                seen = {name: self.types.get(name) for name in depends_on}
                absent = tuple([name for name, type_ in seen.items() if type_ is None])
                try:
                    self._step([], self._assignment(values, absent), temporary)
                    return
                except StaleError:
                    if self._are_still(seen, depends_on if rereads else absent):
                        raise
                except InvalidArgumentError:
                    # The mistake may be ours: another client may have changed a type.
                    if depends_on:
                        self.backend.types = None
                    if self._are_still(seen, depends_on):
                        raise
            raise StaleError(f"other clients changed {depends_on} during {MAX_ATTEMPTS} attempts")

    def _assignment(
        self, values: Callable[[], Mapping[Name, Value]], absent: tuple[Name, ...]
    ) -> Effects:
        # The call blocks, so large arrays are sent from the caller's own memory.
        writes = {
            name: flatten(new, self.types.get(name), copy=False) for name, new in values().items()
        }
        present = [(n, self._read_empty.pop(n)) for n in writes if n in self._read_empty]
        return Effects(writes, (), absent, tuple(present))

    def _are_still(self, seen: Mapping[Name, Type | None], names: Iterable[Name]) -> bool:
        return all(self.types.get(name) == seen[name] for name in names)

    def delete(self, names: Sequence[Name]) -> None:
        with self.lock:
            self._step([], Effects(deletes=tuple(names)))

    # Lazy tensors

    def compute(self, exprs: Sequence[Expr]) -> None:
        with self.lock:
            if wanted := [expr for expr in dict.fromkeys(exprs) if not _is_settled(expr)]:
                self._step(wanted)

    def compute_early(self, expr: Expr) -> None:
        if not CURRENT.get().nesting:  # What a body records may never be meant to run.
            self.compute([expr])

    def fetch(self, exprs: Sequence[Expr]) -> list[HostArray]:
        with self.lock:
            wanted = [expr for expr in dict.fromkeys(exprs) if expr.data is None]
            arrays = (
                dict(zip(wanted, self._step(wanted, fetch=True), strict=True)) if wanted else {}
            )
        return [_owned(expr, arrays.pop(expr, None), self) for expr in exprs]

    def trace(
        self,
        wanted: Sequence[Expr],
        effects: Effects = Effects(),  # noqa: B008 (it is immutable)
        temporary: Expr | None = None,
    ) -> Trace:
        """`Tracer.trace`, after giving overtaken reads their old values. Hold the lock."""
        if not self._overtaken:
            return self._tracer.trace(wanted, effects, temporary)
        self._settle([r for r in self._overtaken if self.types.get(r.source[0]) != r.source[1]])
        trace = self._tracer.trace(wanted, effects, temporary)
        reads = [read for read in trace.reads if read in self._overtaken]
        if temporary and temporary.depth and not any(e.is_pending for e in trace.results):
            # Nothing but this statement saw the variable that it updates, so it can read it now.
            reads = [r for r in reads if trace.reads[r] or r.source[0] not in effects.writes]
        self._settle(reads)
        return self._tracer.trace(wanted, effects, temporary) if reads else trace

    def _settle(self, overtaken: Iterable[Expr]) -> None:
        for read in overtaken:
            self.resolve(read, None, self._overtaken.pop(read))

    def resolve(self, expr: Expr, data: HostArray | None, handle: Handle | None) -> None:
        """Makes the expression a leaf with its computed value. Hold the lock."""
        if expr.op is READ:
            self._reads[expr.source[0]].pop(expr, None)
        expr.resolve(self if handle else expr.device, data, handle)

    def _step(
        self,
        wanted: Sequence[Expr],
        effects: Effects = Effects(),  # noqa: B008 (it is immutable)
        temporary: Expr | None = None,
        *,
        fetch: bool = False,
    ) -> list[HostArray]:
        trace = self.trace(wanted, effects, temporary)
        fetched = len(wanted) if fetch else 0
        keep = [
            None if position < fetched and _needs_no_handle(expr) else self.new_handle(expr)
            for position, expr in enumerate(trace.results)
        ]
        pins = self.pins(trace.program, trace)
        arguments = self.arguments(trace.arguments)
        call = Call(trace.program, arguments, keep, range(fetched, len(keep)), [*pins.values()])
        try:
            arrays = self.call(call, pins)
        except StaleError:
            for argument in arguments:
                if isinstance(argument, Shared):
                    argument.backend.types = None
            raise
        for position, (expr, handle) in enumerate(zip(trace.results, keep, strict=True)):
            data = expr.data
            if position < fetched and arrays[position].nbytes <= SMALL_BYTES:
                data = arrays[position]
            if handle is None and expr.op is VALUE:
                expr.data = data
            else:
                self.resolve(expr, data, handle)
        return arrays

    def new_handle(self, expr: Expr) -> Handle:
        return Handle(self.backend, expr.type.nbytes)

    def arguments(self, exprs: Sequence[Expr]) -> list[HostArray | Handle | Shared]:
        """What to send for these leaves. Those that cannot be shared are fetched in one step."""
        distant: dict[Workspace, list[Expr]] = {}
        for expr in exprs:
            if (source := expr.device) is self or source is HOST:
                continue
            if isinstance(source, Workspace):
                is_variable = expr.op is READ and expr not in source._overtaken
                if not self.backend.can_share(source.backend, is_variable=is_variable):
                    distant.setdefault(source, []).append(expr)
        fetched: dict[Expr, HostArray] = {}
        for lender, lent in distant.items():
            fetched.update(zip(lent, lender.fetch(lent), strict=True))
        return [fetched[expr] if expr in fetched else self.argument(expr) for expr in exprs]

    def argument(self, expr: Expr) -> HostArray | Handle | Shared:
        """What to send for a leaf that is on the host, or that this client has on the server."""
        source = expr.device
        if source is not self and source is not HOST:
            if not isinstance(source, Workspace):
                raise mixing_error(self, source)
            if expr.data is not None:
                return expr.data
            if expr.op is READ:
                name, _, leaf = expr.source
                return source._overtaken.get(expr) or Shared(source.backend, name, leaf)
        if expr.op is VALUE and expr.handle is not None:
            return expr.handle  # type: ignore[no-any-return]
        assert expr.data is not None
        return expr.data

    # Programs

    def has_reads_of(self, program: Program) -> bool:
        """Whether the program changes a variable that has a lazy read pending."""
        reads = self._reads
        return bool(reads) and any(map(reads.get, (*program.writes, *program.deletes)))

    def pins(self, program: Program, trace: Trace | None) -> dict[Expr, Pin]:
        """The pins that the program needs, if it includes `trace`. Hold the lock."""
        reads = self._reads_of((*program.writes, *program.deletes))
        return self._pins_for(reads | (trace.reads if trace else {}))

    def _reads_of(self, names: Iterable[Name]) -> dict[Expr, bool]:
        return {read: True for name in names for read in self._reads.get(name, ())}

    def _pins_for(self, reads: dict[Expr, bool]) -> dict[Expr, Pin]:
        return {
            read: Pin(read.source[0], read.source[2], self.new_handle(read))
            for read, is_needed in reads.items()
            if is_needed and read.op is READ
        }

    def pins_of(self, is_written: Callable[[Name], bool], reads: Iterable[Expr]) -> dict[Expr, Pin]:
        """The pins for a step that uses these reads, and whose writes only the server knows."""
        written = self._reads_of(filter(is_written, list(self._reads)))
        return self._pins_for(written | dict.fromkeys(reads, True))

    @property
    def has_reads(self) -> bool:
        return bool(self._reads)

    def call(self, call: Call, pins: dict[Expr, Pin]) -> list[HostArray]:
        send = self.backend.call
        arrays: list[HostArray] = self.pinning(pins, send, call) if pins else send(call)
        self.assume_applied(call.program)
        return arrays

    def run_graph(
        self, nodes: Sequence[Node], outputs: Sequence[int], inputs: Sequence[HostValue]
    ) -> list[HostValue]:
        """Runs a graph of named ops. Only the server will know which variables it writes."""
        writes = any(node.op in ("assign_variable", "accumulate_variable") for node in nodes)
        with self.lock:
            pins = self.pins_of(lambda _: writes, ())
            try:
                run = self.backend.run_graph
                return self.pinning(pins, run, nodes, outputs, inputs, [*pins.values()])  # type: ignore[no-any-return]
            finally:
                if writes:
                    self.backend.types = None
                    self._read_empty.clear()

    def pinning(self, pins: dict[Expr, Pin], send: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return send(*arguments)
        except Error as error:
            if not isinstance(error, UnavailableError | DeadlineExceededError):
                pins = {}  # Nothing was written, so the reads can stay lazy.
            raise
        finally:
            if pins:
                self.assume_pinned(pins)

    def assume_pinned(self, pins: dict[Expr, Pin]) -> None:
        for read, pin in pins.items():
            if self._reads[pin.variable].pop(read, None) == threading.get_ident():
                read.resolve(self, None, pin.handle)
            else:
                self._overtaken[read] = pin.handle

    def assume_applied(self, program: Program) -> None:
        if self._read_empty:
            for name in (*program.writes, *program.deletes):
                self._read_empty.pop(name, None)
        if (types := self.backend.types) is not None:
            for name in program.deletes:
                types.pop(name, None)
            types.update(program.writes)


def _is_empty(type_: Type) -> bool:
    return next(leaves(type_), None) is None


def _is_settled(expr: Expr) -> bool:
    """Whether it is where it should be: on the server, or in the programs that use it."""
    return expr.op is EMBEDDED or (expr.op is VALUE and expr.handle is not None)


def _needs_no_handle(fetched: Expr) -> bool:
    return fetched.op is VALUE or fetched.type.nbytes <= SMALL_BYTES


def _owned(expr: Expr, downloaded: HostArray | None, device: Workspace) -> HostArray:
    """An array that the caller may change: a large download as it is, or else a copy."""
    if expr.data is not None:
        return expr.data.copy()
    if downloaded is None:  # The expression was asked for twice.
        return device.fetch([expr])[0]
    return downloaded if downloaded.flags.writeable else downloaded.copy()
