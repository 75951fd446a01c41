"""The elementwise functions of the Array API standard, which defines each, and `erf`."""

from tensord.array.blame import takes_blame
from tensord.array.expr import record
from tensord.array.promotion import (
    astype,
    cast,
    cast_into,
    dtype_of,
    elementwise,
    result_dtype,
    saturate,
)
from tensord.array.tensor import Tensor, TensorLike, as_expr, operand
from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS
from tensord.ir.errors import InvalidArgumentError


def _apply(op: str, *operands: TensorLike) -> Tensor:
    return Tensor(elementwise(op, *map(operand, operands)))


def _apply_unless(kinds: str, op: str, x: TensorLike) -> Tensor:
    """For an op that leaves some kinds of number as they are."""
    expr = as_expr(x)
    return Tensor(expr if KINDS[expr.type.dtype] in kinds else elementwise(op, expr))


def abs(x: TensorLike, /) -> Tensor:
    return _apply("abs", x)


def acos(x: TensorLike, /) -> Tensor:
    return _apply("acos", x)


def acosh(x: TensorLike, /) -> Tensor:
    return _apply("acosh", x)


def add(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("add", x1, x2)


def asin(x: TensorLike, /) -> Tensor:
    return _apply("asin", x)


def asinh(x: TensorLike, /) -> Tensor:
    return _apply("asinh", x)


def atan(x: TensorLike, /) -> Tensor:
    return _apply("atan", x)


def atan2(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("atan2", x1, x2)


def atanh(x: TensorLike, /) -> Tensor:
    return _apply("atanh", x)


def bitwise_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("bitwise_and", x1, x2)


def bitwise_invert(x: TensorLike, /) -> Tensor:
    return _apply("bitwise_invert", x)


def bitwise_left_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("bitwise_left_shift", x1, x2)


def bitwise_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("bitwise_or", x1, x2)


def bitwise_right_shift(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("bitwise_right_shift", x1, x2)


def bitwise_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("bitwise_xor", x1, x2)


def ceil(x: TensorLike, /) -> Tensor:
    return _apply_unless("biu", "ceil", x)


@takes_blame
def clip(x: TensorLike, /, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Limits each element to the range. The dtype stays."""
    result = as_expr(x)
    dtype = result.type.dtype
    for op, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            limit = operand(bound)
            if KINDS[dtype] in "iu" and KINDS[dtype_of(limit)] in "iu":
                limit = saturate(limit, dtype)
            result = elementwise(op, result, limit)
    return Tensor(cast_into("clip", result, dtype))


def conj(x: TensorLike, /) -> Tensor:
    return _apply_unless("biuf", "conj", x)


def copysign(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("copysign", x1, x2)


def cos(x: TensorLike, /) -> Tensor:
    return _apply("cos", x)


def cosh(x: TensorLike, /) -> Tensor:
    return _apply("cosh", x)


def divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("divide", x1, x2)


def equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("equal", x1, x2)


def erf(x: TensorLike, /) -> Tensor:
    """The error function."""
    return _apply("erf", x)


def exp(x: TensorLike, /) -> Tensor:
    return _apply("exp", x)


def expm1(x: TensorLike, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return _apply("expm1", x)


def floor(x: TensorLike, /) -> Tensor:
    return _apply_unless("biu", "floor", x)


def floor_divide(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """An integer divided by zero gives 0."""
    return _apply("floor_divide", x1, x2)


def greater(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("greater", x1, x2)


def greater_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("greater_equal", x1, x2)


def hypot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("hypot", x1, x2)


def imag(x: TensorLike, /) -> Tensor:
    return _apply("imag", x)


def isfinite(x: TensorLike, /) -> Tensor:
    return _apply("isfinite", x)


def isinf(x: TensorLike, /) -> Tensor:
    return _apply("isinf", x)


def isnan(x: TensorLike, /) -> Tensor:
    return _apply("isnan", x)


def less(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("less", x1, x2)


def less_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("less_equal", x1, x2)


def log(x: TensorLike, /) -> Tensor:
    return _apply("log", x)


def log10(x: TensorLike, /) -> Tensor:
    return _apply("log10", x)


def log1p(x: TensorLike, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return _apply("log1p", x)


def log2(x: TensorLike, /) -> Tensor:
    return _apply("log2", x)


def logaddexp(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("logaddexp", x1, x2)


def logical_and(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("logical_and", x1, x2)


def logical_not(x: TensorLike, /) -> Tensor:
    return _apply("logical_not", x)


def logical_or(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("logical_or", x1, x2)


def logical_xor(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("logical_xor", x1, x2)


def maximum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NaN if either is NaN."""
    return _apply("maximum", x1, x2)


def minimum(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NaN if either is NaN."""
    return _apply("minimum", x1, x2)


def multiply(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("multiply", x1, x2)


def negative(x: TensorLike, /) -> Tensor:
    return _apply("negative", x)


def nextafter(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("nextafter", x1, x2)


def not_equal(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("not_equal", x1, x2)


def positive(x: TensorLike, /) -> Tensor:
    expr = as_expr(x)
    if expr.type.dtype == dtypes.string:
        raise InvalidArgumentError(f"positive: not defined for {expr.type}")
    return Tensor(expr)


def pow(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """An integer to a negative power fails the step."""
    return _apply("pow", x1, x2)


def real(x: TensorLike, /) -> Tensor:
    return _apply_unless("biuf", "real", x)


def reciprocal(x: TensorLike, /) -> Tensor:
    return divide(1, x)


def remainder(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """Has the sign of `x2`. For integers, a zero `x2` gives 0."""
    return _apply("remainder", x1, x2)


def round(x: TensorLike, /) -> Tensor:
    """Halves go to the even neighbour."""
    return _apply_unless("biu", "round", x)


def sign(x: TensorLike, /) -> Tensor:
    return _apply("sign", x)


def signbit(x: TensorLike, /) -> Tensor:
    return _apply("signbit", x)


def sin(x: TensorLike, /) -> Tensor:
    return _apply("sin", x)


def sinh(x: TensorLike, /) -> Tensor:
    return _apply("sinh", x)


def sqrt(x: TensorLike, /) -> Tensor:
    return _apply("sqrt", x)


def square(x: TensorLike, /) -> Tensor:
    return Tensor(as_expr(x)) ** 2


def subtract(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return _apply("subtract", x1, x2)


def tan(x: TensorLike, /) -> Tensor:
    return _apply("tan", x)


def tanh(x: TensorLike, /) -> Tensor:
    return _apply("tanh", x)


def trunc(x: TensorLike, /) -> Tensor:
    return _apply_unless("biu", "trunc", x)


@takes_blame
def where(condition: TensorLike, x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x1` where the condition holds, and `x2` elsewhere."""
    yes, no = operand(x1), operand(x2)
    dtype = result_dtype((yes, no))
    mask = astype(as_expr(condition), dtypes.bool_)
    return Tensor(record("where", (mask, cast(yes, dtype), cast(no, dtype))))
