"""Writes the casts that promotion calls for, so that kernels never promote."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tensord.array.blame import blame
from tensord.array.expr import Expr, WeakExpr, record, record_typed
from tensord.array.host import literal
from tensord.ir import dtypes
from tensord.ir.dtypes import DEFAULTS, KINDS, NAMES, DType, Number
from tensord.ir.elementwise import COMPARISONS, operand_dtype
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.rules import infer
from tensord.ir.types import TensorType

Operand: TypeAlias = Expr | Number

_COMPARE = dict(
    zip(
        COMPARISONS,
        (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
        strict=True,
    )
)


def dtype_of(x: Operand) -> DType:
    return x.type.dtype if isinstance(x, Expr) else DEFAULTS[type(x)]


def is_weak(x: Operand) -> bool:
    return not isinstance(x, Expr) or x.weak


def result_dtype(operands: Iterable[Operand]) -> DType:
    strong: list[DType] = []
    weak: list[DType] = []
    for x in operands:
        (weak if is_weak(x) else strong).append(dtype_of(x))
    if not strong:
        return functools.reduce(dtypes.promote, weak)
    return functools.reduce(dtypes.promote_weak, weak, functools.reduce(dtypes.promote, strong))


def astype(x: Expr, dtype: DType) -> Expr:
    """An explicit cast, which wraps or saturates."""
    if x.type.dtype == dtype and not x.weak:
        return x
    return record("astype", (x,), (("dtype", NAMES[dtype]),))


def cast(x: Operand, dtype: DType) -> Expr:
    """An implicit cast: a Python integer that `dtype` cannot hold is an error."""
    if not isinstance(x, Expr):
        return literal(x, dtype)
    if x.type.dtype == dtype:
        return x
    if x.weak and KINDS[dtype] in "iu" and KINDS[x.type.dtype] in "iu":
        low, high = dtypes.integer_range(dtype)
        message = f"{{}} is out of range for {NAMES[dtype]}"
        x = check_range(x, low, min(high, 2**63 - 1), message)
    return astype(x, dtype)


def check_range(x: Expr, low: int, high: int, message: str) -> Expr:
    """`x`, unless an element is out of range: that fails the step, and fills the message's `{}`."""
    return record("check_range", (x,), (("high", high), ("low", low), ("message", message)))


def saturate(x: Operand, dtype: DType) -> Expr:
    """An integer as the nearest one that `dtype` holds."""
    low, high = dtypes.integer_range(dtype)
    if not isinstance(x, Expr):
        return literal(min(max(int(x.real), low), high), dtype)
    least, greatest = dtypes.integer_range(x.type.dtype)
    x = elementwise("maximum", x, low) if least < low else x
    return astype(elementwise("minimum", x, high) if greatest > high else x, dtype)


def cast_into(op: str, x: Operand, dtype: DType) -> Expr:
    """The cast for a value that goes into an existing tensor, whose dtype stays."""
    if not dtypes.holds_kind(dtype, dtype_of(x)):
        raise InvalidArgumentError(
            f"{op}: cannot put {NAMES[dtype_of(x)]} into a tensor of {NAMES[dtype]}; use astype"
        )
    return cast(x, dtype)


def elementwise(op: str, *operands: Operand) -> Expr:
    try:
        if op in COMPARISONS and all(KINDS[dtype_of(x)] in "iu" for x in operands):
            return _compare_integers(op, *operands)
        dtype = operand_dtype(op, result_dtype(operands))
        weak = all(map(is_weak, operands)) and any(isinstance(x, Expr) for x in operands)
        return record(op, tuple([cast(x, dtype) for x in operands]), (), WeakExpr if weak else Expr)
    except InvalidArgumentError as error:
        raise blame(op, error, operands) from None


def binary(op: str, a: Expr, b: Operand, *, reflected: bool = False) -> Expr:
    """`elementwise` for operators, with a shortcut for the usual case that needs no cast."""
    if type(a) is Expr and type(b) is not WeakExpr:
        kind: Any = b.type if isinstance(b, Expr) else type(b)
        if type_ := _without_casts(op, a.type, kind):
            other = b if isinstance(b, Expr) else literal(b, a.type.dtype)
            return record_typed(op, type_, (other, a) if reflected else (a, other))
    return elementwise(op, b, a) if reflected else elementwise(op, a, b)


@functools.lru_cache(maxsize=4096)
def _without_casts(op: str, a: TensorType, b: Any) -> TensorType | None:
    """The type of the result, if no cast is needed. `b` may be the type of a Python number."""
    if isinstance(b, type):
        if op in COMPARISONS or not dtypes.holds_kind(a.dtype, DEFAULTS[b]):
            return None
        b = TensorType(a.dtype, ())
    if a.dtype != b.dtype or operand_dtype(op, a.dtype) != a.dtype:
        return None
    try:
        return infer(op, (a, b), ())
    except InvalidArgumentError:
        return None  # The long way reports it, with the operands in the right order.


def matmul(a: Expr, b: Expr) -> Expr:
    try:
        dtype = dtypes.promote(a.type.dtype, b.type.dtype)
        return record("matmul", (astype(a, dtype), astype(b, dtype)))
    except InvalidArgumentError as error:
        raise blame("matmul", error, (a, b)) from None


def concat(parts: Sequence[Operand], axis: int) -> Expr:
    dtype = result_dtype(parts)
    return record("concat", tuple([cast(part, dtype) for part in parts]), (("axis", axis),))


def stack(parts: Sequence[Operand], axis: int) -> Expr:
    dtype = result_dtype(parts)
    exprs = [cast(part, dtype) for part in parts]
    first = exprs[0].type
    for expr in exprs:
        if expr.type != first:
            raise InvalidArgumentError(f"stack: {first} and {expr.type} differ in shape")
    shape = (("shape", (*first.shape[:axis], 1, *first.shape[axis:])),)
    return concat([record("reshape", (expr,), shape) for expr in exprs], axis)


def _compare_integers(op: str, a: Operand, b: Operand) -> Expr:
    """Exact for any two integers, though no dtype holds both int64 and uint64."""
    a, b = _comparable(a, b), _comparable(b, a)
    dtype = dtypes.promote(a.type.dtype, b.type.dtype)
    if KINDS[dtype] in "iu" or dtypes.float64 in (a.type.dtype, b.type.dtype):
        return record(op, (astype(a, dtype), astype(b, dtype)))
    signed, if_negative = (a, (-1, 0)) if KINDS[a.type.dtype] == "i" else (b, (0, -1))
    negative = record("less", (signed, literal(0, signed.type.dtype)))
    unsigned = record(op, (astype(a, dtypes.uint64), astype(b, dtypes.uint64)))
    return record("where", (negative, literal(_COMPARE[op](*if_negative), dtypes.bool_), unsigned))


def _comparable(x: Operand, other: Operand) -> Expr:
    """An integer as a tensor. One beyond 64 bits compares with any tensor as an infinity does."""
    if isinstance(x, Expr):
        return x
    assert isinstance(x, int)
    for dtype in (dtype_of(other), dtypes.int64, dtypes.uint64):
        low, high = dtypes.integer_range(dtype)
        if low <= x <= high:
            return literal(x, dtype)
    return literal(math.inf if x > 0 else -math.inf, dtypes.float64)
