"""The elementwise ops as data: which dtypes each takes, computes in and returns."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS, NAMES, DType
from tensord.ir.errors import InvalidArgumentError


def _same(dtype: DType) -> DType:
    return dtype


def _bool(_: DType) -> DType:
    return dtypes.bool_


def _smallest_float(dtype: DType) -> DType:
    return dtypes.promote(dtype, dtypes.float16) if KINDS[dtype] in "biu" else dtype


def _default_float(dtype: DType) -> DType:
    return dtypes.float64 if KINDS[dtype] in "biu" else dtype


def _bool_as_int(dtype: DType) -> DType:
    return dtypes.int8 if dtype == dtypes.bool_ else dtype


def _truth(dtype: DType) -> DType:
    return dtype if dtype == dtypes.string else dtypes.bool_


class Elementwise(NamedTuple):
    arity: int
    # The kinds of dtype that the kernel takes: see `dtypes.KINDS`.
    kinds: str
    # What operands are cast to, given the dtype that they promote to.
    computes_in: Callable[[DType], DType] = _same
    returns: Callable[[DType], DType] = _same


COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

ELEMENTWISE: dict[str, Elementwise] = {
    op: spec
    for ops, spec in {
        "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh": (
            Elementwise(1, "fc", _smallest_float)
        ),
        "exp expm1 log log10 log1p log2 sqrt": Elementwise(1, "fc", _smallest_float),
        "erf": Elementwise(1, "f", _smallest_float),
        "abs": Elementwise(1, "biufc", returns=dtypes.real_part),
        "real imag": Elementwise(1, "c", returns=dtypes.real_part),
        "conj": Elementwise(1, "c"),
        "negative sign": Elementwise(1, "iufc"),
        "ceil floor trunc": Elementwise(1, "f"),
        "round": Elementwise(1, "fc"),
        "isfinite isinf isnan": Elementwise(1, "biufc", returns=_bool),
        "signbit": Elementwise(1, "f", _smallest_float, _bool),
        "bitwise_invert": Elementwise(1, "biu"),
        "logical_not": Elementwise(1, "b", _truth),
        "add multiply": Elementwise(2, "biufc"),
        "subtract": Elementwise(2, "iufc"),
        "divide": Elementwise(2, "fc", _default_float),
        "floor_divide remainder": Elementwise(2, "iuf", _bool_as_int),
        "pow": Elementwise(2, "iufc", _bool_as_int),
        "maximum minimum": Elementwise(2, "biuf"),
        "atan2 copysign hypot logaddexp nextafter": Elementwise(2, "f", _smallest_float),
        "bitwise_and bitwise_or bitwise_xor": Elementwise(2, "biu"),
        "bitwise_left_shift bitwise_right_shift": Elementwise(2, "iu", _bool_as_int),
        "logical_and logical_or logical_xor": Elementwise(2, "b", _truth),
        "equal not_equal": Elementwise(2, "biufcs", returns=_bool),
        "less less_equal greater greater_equal": Elementwise(2, "biuf", returns=_bool),
    }.items()
    for op in ops.split()
}


@functools.cache
def operand_dtype(op: str, promoted: DType) -> DType:
    """The dtype to cast the operands of `op` to, given the one that they promote to."""
    spec = ELEMENTWISE[op]
    dtype = spec.computes_in(promoted)
    if KINDS[dtype] not in spec.kinds:
        raise InvalidArgumentError(f"{op}: not defined for {NAMES[promoted]}")
    return dtype
