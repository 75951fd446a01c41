"""Traces the functions that control flow and gradients take, and records the ops that hold them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from tensord.array.expr import (
    CURRENT,
    LITERAL,
    MAX_DEPTH,
    PARAMETER,
    Device,
    Expr,
    TupleExpr,
    WeakExpr,
    common_device,
    next_serial,
)
from tensord.array.options import OPTIONS
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.graph import Graph
from tensord.ir.rules import infer
from tensord.ir.types import TensorType, TupleType
from tensord.tracing.linearize import build_graph


class Body(Device):
    """One call of such a function. Its tensors mix with those from outside only during the call."""

    is_tracing = True

    def __init__(self, *, always_runs: bool = False) -> None:
        """If it `always_runs`, exactly once, what needs no parameter is computed outside it."""
        super().__init__()
        current = CURRENT.get()
        # The session or the function that all this happens in.
        self.outside: Device = current.outside if isinstance(current, Body) else current
        self.parameters: list[Expr] = []
        self._always_runs = always_runs
        self._start = next_serial()

    def parameter(self, type_: TensorType, *, weak: bool = False) -> Expr:
        self.parameters.append((WeakExpr if weak else Expr)(PARAMETER, type_, self))
        return self.parameters[-1]

    def call(self, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.nesting = CURRENT.get().nesting + 1
        token = CURRENT.set(self)
        try:
            return f(*args, **kwargs)
        finally:
            CURRENT.reset(token)
            self.nesting = 0

    def contents(self, results: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """The ops behind the results that belong to it, and what those close over."""
        ops, captured = [], []
        seen, stack = set(self.parameters), list(results)
        while stack:
            if (expr := stack.pop()) in seen:
                continue
            seen.add(expr)
            if expr.depth and self._holds(expr):
                ops.append(expr)
                stack += expr.operands
            # A lazy trace must see the scalars, to make inputs of those that change.
            elif not (expr.op is LITERAL and self.outside.is_tracing):
                captured.append(expr)
        return sorted(ops, key=lambda op: op.serial), captured

    def _holds(self, op: Expr) -> bool:
        return op.device is self if self._always_runs else op.serial > self._start

    def compute_early(self, expr: Expr) -> None:
        pass

    def compute(self, exprs: object) -> NoReturn:
        raise InvalidArgumentError(
            "a value cannot be fetched inside cond, scan, while_loop or grad, nor escape from "
            "one; return it, or use td.where or td.cond for a condition"
        )

    fetch = read_now = compute  # type: ignore[assignment]


def record_nested(
    op: str,
    operands: Sequence[Expr],
    bodies: Mapping[str, tuple[Body, Sequence[Expr]]],
    **attributes: int | Graph,
) -> list[Expr]:
    """The results of an op that holds bodies, each of which is given with what it returned."""
    contents = {name: body.contents(results) for name, (body, results) in bodies.items()}
    captured = list(dict.fromkeys(expr for _, exprs in contents.values() for expr in exprs))
    for name, (body, results) in bodies.items():
        inputs = body.parameters + captured
        numbers = {expr: number for number, expr in enumerate(inputs)}
        types = [expr.type for expr in inputs]
        attributes[name] = build_graph(types, numbers, contents[name][0], results)
    return _record_items(op, (*operands, *captured), tuple(sorted(attributes.items())))


def _record_items(op: str, operands: tuple[Expr, ...], attributes: Any) -> list[Expr]:
    # Not `record`, which may compute at once: only the items can be, once they all exist.
    type_ = infer(op, tuple([operand.type for operand in operands]), attributes)
    assert isinstance(type_, TupleType)
    device = common_device(operands)
    depth = 1 + max([operand.depth for operand in operands], default=0)
    whole = TupleExpr(op, type_, device, None, operands, attributes, depth)
    items = [
        Expr("item", item, device, None, (whole,), (("index", index),), depth + 1)
        for index, item in enumerate(type_.items)
    ]
    for operand in operands:
        operand.users += 1
    whole.users, whole.items = len(items), [*map(weakref.ref, items)]
    if items and (depth >= MAX_DEPTH or not OPTIONS.get().lazy):
        device.compute_early(items[0])
    return items
