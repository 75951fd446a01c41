"""The nodes behind lazy tensors, and the devices that compute them.

An expression's value never changes, but its form does: once computed, it becomes a leaf and lets go
of its operands. Two counts tell a trace what must outlive it. `Device.held` counts the tensors that
point at a pending expression, and `Expr.users` counts the pending expressions that do.
"""

import itertools
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from tensord.array.options import OPTIONS
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError
from tensord.ir.graph import Attributes
from tensord.ir.rules import infer
from tensord.ir.types import Name, TensorType, Type

# The `op` of each kind of leaf.
LITERAL = "<literal>"  # A scalar in `data`: embedded in programs, until it is promoted.
EMBEDDED = "<embedded>"  # `data`, always embedded.
VALUE = "<value>"  # `data` on the host, `handle` on the server, or both: an input to programs.
READ = "<read>"  # A tensor of a variable, not yet read. `source` says which.
PARAMETER = "<parameter>"  # An input of the function being traced.

# A pending chain this long is cut and run by itself.
MAX_DEPTH = 4096

# Tells in which order expressions were made.
next_serial = itertools.count().__next__


class Device:
    """Where expressions are computed. This base class is the host, which borrows a session."""

    # Whether it stands in for a session while a function is traced, and so can compute nothing.
    is_tracing = False
    # While it traces the body of a branch, a loop or a gradient: how many such it is inside.
    nesting = 0

    def __init__(self, session: Any = None) -> None:
        # What users see as a tensor's `device`.
        self.session = session
        self.held: dict[Expr, int] = {}

    def compute(self, exprs: "Sequence[Expr]") -> None:
        """Turns the expressions into leaves."""
        _current().compute(exprs)

    def doubt(self) -> None:
        """An op has refused a type, which may be one that another client has changed since."""

    def compute_early(self, expr: "Expr") -> None:
        """The same, but only a hint: a device that cannot compute now ignores it."""
        if (device := CURRENT.get()) is not HOST:
            device.compute_early(expr)

    def note_items(self, count: float) -> None:
        """This many items of variants were gone through while it was current."""

    def fetch(self, exprs: "Sequence[Expr]") -> list[HostArray]:
        """Their values, as arrays that the caller owns."""
        return _current().fetch(exprs)

    def read_now(self, name: Name) -> Any:
        """A variable's present value, whatever its type has become."""
        return _current().read_now(name)


HOST = Device()
CURRENT: ContextVar[Device] = ContextVar("tensord.device", default=HOST)


def _current() -> Device:
    if (device := CURRENT.get()) is HOST:
        raise FailedPreconditionError(
            "this tensor belongs to no session, and none is current; use `with session:`"
        )
    return device


class Expr:
    __slots__ = (
        "__weakref__",
        "attributes",
        "data",
        "depth",
        "device",
        "handle",
        "op",
        "operands",
        "serial",
        "source",
        "type",
        "users",
    )
    # Whether it promotes as a Python number does.
    weak = False

    # For READ: the variable, its type, and which of its tensors this is.
    source: tuple[Name, Type, int]
    # For VALUE: None, or what keeps the server's copy alive.
    handle: Any

    def __init__(
        self,
        op: str,
        type_: TensorType,
        device: Device,
        data: HostArray | None = None,
        operands: "tuple[Expr, ...]" = (),
        attributes: Attributes = (),
        depth: int = 0,
    ) -> None:
        self.op = op
        self.type = type_
        self.device = device
        self.data = data
        self.operands = operands
        self.attributes = attributes
        # 0 for a leaf.
        self.depth = depth
        self.users = 0
        self.serial = next_serial()

    def __del__(self) -> None:
        for operand in self.operands:
            operand.users -= 1

    @property
    def is_pending(self) -> bool:
        return self.depth > 0 or self.op == READ

    def resolve(self, device: Device, data: HostArray | None, handle: Any) -> None:
        """Becomes a leaf with its computed value."""
        self.device.held.pop(self, None)
        self.__del__()
        self.device, self.data, self.handle = device, data, handle
        self.op, self.operands, self.attributes, self.depth = VALUE, (), (), 0


class WeakExpr(Expr):
    """A Python number whose value is known only when the program runs."""

    __slots__ = ()
    weak = True


class TupleExpr(Expr):
    """An op with several results. Tensors hold only its items, and a step computes them all."""

    __slots__ = ("items",)
    items: "list[weakref.ref[Expr]]"


def value(type_: TensorType, device: Device, data: HostArray | None, handle: Any = None) -> Expr:
    expr = Expr(VALUE, type_, device, data)
    expr.handle = handle
    return expr


def record(
    op: str, operands: tuple[Expr, ...], attributes: Attributes = (), kind: type[Expr] = Expr
) -> Expr:
    """Applies a primitive op. Attributes are in alphabetical order."""
    try:
        type_ = infer(op, tuple([operand.type for operand in operands]), attributes)
    except InvalidArgumentError:
        for operand in operands:
            operand.device.doubt()
        raise
    return record_typed(op, type_, operands, attributes, kind)


def record_typed(
    op: str,
    type_: TensorType,
    operands: tuple[Expr, ...],
    attributes: Attributes = (),
    kind: type[Expr] = Expr,
) -> Expr:
    device, depth = HOST, 0
    for operand in operands:
        if operand.device is not device and operand.device is not HOST:
            device = operand.device if device is HOST else _inner(device, operand.device)
        if operand.depth > depth:
            depth = operand.depth
    for operand in operands:
        operand.users += 1
    expr = kind(op, type_, device, None, operands, attributes, depth + 1)
    if depth >= MAX_DEPTH or not OPTIONS.get().lazy:
        device.compute_early(expr)
    return expr


def common_device(exprs: Sequence[Expr], device: Device = HOST) -> Device:
    for expr in exprs:
        if expr.device is not device and expr.device is not HOST:
            device = expr.device if device is HOST else _inner(device, expr.device)
    return device


def _inner(one: Device, other: Device) -> Device:
    """Two devices mix only where a body closes over a tensor."""
    if one.nesting == other.nesting:
        raise mixing_error(one, other)
    return one if one.nesting > other.nesting else other


def mixing_error(one: Device, other: Device) -> InvalidArgumentError:
    if not (one.is_tracing or other.is_tracing):
        return InvalidArgumentError(
            f"cannot mix tensors of {one.session} and {other.session}; to share a variable, "
            "assign it from one session to the other"
        )
    return InvalidArgumentError(
        "a td.function cannot capture a session's tensor, nor let one of its own escape; "
        "pass it as an argument or a result, or read the variable inside"
    )
