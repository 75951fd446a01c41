"""`td.function`: trace once for each signature, then run as one transaction in one round trip."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar, overload

from tensord.array.expr import CURRENT, HOST, Expr, common_device, value
from tensord.array.host import from_host
from tensord.array.tensor import Tensor
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError, StaleError
from tensord.ir.graph import Program
from tensord.ir.types import TensorType
from tensord.tracing import trees
from tensord.tracing.backend import SMALL_BYTES, Call, Handle
from tensord.tracing.future import Future
from tensord.tracing.splice import splice
from tensord.tracing.transaction import Transaction
from tensord.tracing.trees import Leaf, Structure
from tensord.tracing.variables import Variables
from tensord.tracing.workspace import MAX_ATTEMPTS, Workspace

R = TypeVar("R")

_MAX_SIGNATURES = 512
_MAX_TRACES_A_SIGNATURE = 64


class _Traced:
    """One trace of a function, and how to call it."""

    def __init__(self, program: Program, structure: Structure, only: Workspace | None) -> None:
        self.program, self.structure = program, structure
        self.only = None if only is None else weakref.ref(only)
        self.types = program.result_types
        self.large = [i for i, type_ in enumerate(self.types) if type_.nbytes > SMALL_BYTES]

    def fits(self, workspace: Workspace) -> bool:
        is_allowed = self.only is None or self.only() is workspace
        return is_allowed and self.program.holds_for(workspace.types)

    def run(self, workspace: Workspace, leaves: list[Leaf], wait: bool) -> Any:
        has_tensors = Expr in map(type, leaves)
        is_lazy = has_tensors and any(type(x) is Expr and x.is_pending for x in leaves)
        if not is_lazy and not workspace.has_reads_of(self.program):
            arguments: list[Any] = leaves
            if has_tensors:
                arguments = [workspace.argument(x) if type(x) is Expr else x for x in leaves]
            return self._send(workspace, self.program, arguments, [], {}, wait)
        with workspace.lock:
            exprs = [
                x if isinstance(x, Expr) else value(TensorType(x.dtype, x.shape), HOST, x)
                for x in leaves
            ]
            trace = workspace.trace(exprs)
            if not trace.program.holds_for(workspace.types):
                raise StaleError("an argument reads a variable whose type has changed since")
            first = {expr: position for position, expr in enumerate(trace.results)}
            kept = {e: i for e, i in first.items() if e.is_pending or i >= len(exprs)}
            program = splice(trace.program, self.program, tuple(kept.values()))
            arguments = workspace.arguments(trace.arguments)
            pins = workspace.pins(program, trace)
            return self._send(workspace, program, arguments, list(kept), pins, wait)

    def _send(
        self,
        workspace: Workspace,
        program: Program,
        arguments: list[Any],
        kept: list[Expr],
        pins: dict[Expr, Any],
        wait: bool,
    ) -> Any:
        keep: list[Handle | None] = []
        withhold = self.large
        if withhold or kept:
            keep = [None] * len(self.types) + [workspace.new_handle(expr) for expr in kept]
            for position in self.large:
                keep[position] = Handle(workspace.backend, self.types[position].nbytes)
            withhold = [position for position, handle in enumerate(keep) if handle]
        call = Call(program, arguments, keep, withhold, [*pins.values()])
        if wait:
            result = self._result(workspace, keep, workspace.call(call, pins))
        else:
            result = workspace.backend.submit(
                call, functools.partial(self._result, workspace, keep)
            )
            # Later calls queue behind this one, so they are traced for what it will leave.
            workspace.assume_pinned(pins)
            workspace.assume_applied(program)
        for position, expr in enumerate(kept, len(self.types)):
            workspace.resolve(expr, expr.data, keep[position])
        return result

    def _result(
        self, workspace: Workspace, keep: Sequence[Handle | None], arrays: list[HostArray]
    ) -> Any:
        if self.structure[0] == trees.TENSOR and arrays:
            return Tensor(value(self.types[0], workspace, arrays[0]))
        data, handles = iter(arrays), iter(keep)

        def leaf(type_: Any, _: bool) -> Expr:
            handle = next(handles, None)
            return value(type_, workspace, None if handle else next(data), handle)

        return trees.join(self.structure, leaf, workspace.session)


class Function(Generic[R]):
    """A Python function that runs on the server. See `function`."""

    def __init__(self, body: Callable[..., R], static: Iterable[str] = ()) -> None:
        functools.update_wrapper(self, body)
        self._body = body
        self._name: str = getattr(body, "__name__", type(body).__name__)
        self._signature = inspect.signature(body)
        self.static = (static,) if isinstance(static, str) else tuple(static)
        if unknown := [name for name in self.static if name not in self._signature.parameters]:
            raise InvalidArgumentError(f"{self._name} has no parameter {unknown[0]!r}")
        self._traces: dict[Structure, list[_Traced]] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> "Function[R]":
        """As a method, it has separate traces for each instance."""
        if instance is None:
            return self
        method = Function(self._body.__get__(instance, owner), self.static)
        return vars(instance).setdefault(self._name, method)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if CURRENT.get().is_tracing:
            return self._body(*args, **kwargs)
        workspace, signature, leaves = self._bind(args, kwargs)
        for _ in range(MAX_ATTEMPTS):
            traced = self._traced(workspace, signature)
            try:
                return traced.run(workspace, leaves, True)  # type: ignore[no-any-return]
            except StaleError:
                if traced.fits(workspace):
                    raise
        raise StaleError(f"other clients changed the variables during {MAX_ATTEMPTS} attempts")

    def submit(self, *args: Any, **kwargs: Any) -> Future[R]:
        """Calls it without waiting. Calls on a session keep their order."""
        if CURRENT.get().is_tracing:
            raise InvalidArgumentError("cannot submit while a td.function is traced; call it")
        workspace, signature, leaves = self._bind(args, kwargs)
        return self._traced(workspace, signature).run(workspace, leaves, False)  # type: ignore[no-any-return]

    def trace(
        self, session: Variables, args: Sequence[Any]
    ) -> tuple[Program, Sequence[Structure], Structure]:
        """Its program in this session, and the structures of its arguments and its result."""
        token = CURRENT.set(session._scope)
        try:
            workspace, signature, _ = self._bind(tuple(args), {})
        finally:
            CURRENT.reset(token)
        traced = self._traced(workspace, signature)
        return traced.program, signature[1:], traced.structure

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Workspace, Structure, list[Leaf]]:
        if kwargs or self.static:
            bound = self._signature.bind(*args, **kwargs)
            for name in bound.arguments.keys() & self.static:
                bound.arguments[name] = trees.Static(bound.arguments[name])
            args, kwargs = bound.args, bound.kwargs
        leaves: list[Leaf] = []
        sessions: list[Variables] = []
        signature = (
            tuple(kwargs),
            *[trees.split(x, leaves, sessions) for x in (*args, *kwargs.values())],
        )

        device = sessions.pop()._scope if sessions else CURRENT.get()
        if Expr in map(type, leaves):
            device = common_device([leaf for leaf in leaves if type(leaf) is Expr], device)
        if device is HOST:
            raise FailedPreconditionError(
                f"{self._name} needs a session: pass one, or call it inside `with session:`"
            )
        if type(device) is not Workspace or (
            sessions and any(s._scope is not device for s in sessions)
        ):
            raise InvalidArgumentError(f"{self._name} can run in only one session at a time")
        return device, signature, leaves

    def _traced(self, workspace: Workspace, signature: Structure) -> _Traced:
        for traced in self._traces.get(signature, ()):
            if traced.fits(workspace):
                return traced
        seen = dict(workspace.types)
        try:
            traced = self._trace(workspace, signature)
        except Exception:
            # The mistake may be ours: another client may have set or reshaped a variable.
            workspace.backend.types = None
            if workspace.types == seen:
                raise
            traced = self._trace(workspace, signature)
        older = self._traces.pop(signature, [])
        self._traces[signature] = [traced, *older[: _MAX_TRACES_A_SIGNATURE - 1]]
        if len(self._traces) > _MAX_SIGNATURES:
            self._traces.pop(next(iter(self._traces)), None)
        return traced

    def _trace(self, workspace: Workspace, signature: Structure) -> _Traced:
        transaction = Transaction(dict(workspace.types), workspace)
        session = workspace.session._standing_in(transaction)
        keywords, *structures = signature

        def parameter(type_: Any, weak: bool) -> Expr:
            return transaction.parameter(type_, weak=weak)

        given = [trees.join(structure, parameter, session) for structure in structures]
        args = given[: len(given) - len(keywords)]
        kwargs = dict(zip(keywords, given[len(args) :], strict=True))
        results: list[Leaf] = []
        with transaction.recording():
            structure = trees.split(self._body(*args, **kwargs), results, [])
        exprs = [x if isinstance(x, Expr) else from_host(x) for x in results]
        program = transaction.program(exprs, self._name)
        return _Traced(program, structure, workspace if transaction.is_captured else None)


@overload
def function(body: Callable[..., R], /, *, static: Iterable[str] = ()) -> Function[R]: ...
@overload
def function(*, static: Iterable[str] = ()) -> Callable[[Callable[..., R]], Function[R]]: ...
def function(body: Callable[..., R] | None = None, /, *, static: Iterable[str] = ()) -> Any:
    """Makes a function run on the server, as one transaction in one round trip.

    It runs in the session passed to it, else the current one. It is traced once for each
    signature: the types of its arguments and of the variables that it uses, and the values of its
    strings and `static` arguments. Other Python numbers are inputs.
    """
    return functools.partial(Function, static=static) if body is None else Function(body, static)
