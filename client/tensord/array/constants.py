"""Scalars of an exact dtype, with checked casts."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from tensord.array.creation import asarray
from tensord.array.tensor import Tensor, TensorLike, as_expr
from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS, NAMES, DType, as_dtype
from tensord.ir.errors import InvalidArgumentError

__all__ = [
    "epsilon",
    "max_finite_value",
    "max_value",
    "min_finite_value",
    "min_positive_normal_value",
    "min_value",
    "nan_value",
    "one",
    "scalar",
    "scalar_like",
    "zero",
]


def scalar(value: Any, dtype: Any) -> Tensor:
    """`value` as a scalar of `dtype`. A float may round, but nothing else may be lost."""
    target = as_dtype(dtype)
    value = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
    if problem := _cast_problem(value, target):
        raise InvalidArgumentError(f"Invalid cast of {value!r:.60} to {NAMES[target]}: {problem}")
    if KINDS[target] in "bfc":
        value = {"b": bool, "f": float, "c": complex}[KINDS[target]](value)
    return asarray(value, dtype=target)


def _cast_problem(value: Any, dtype: DType) -> str | None:
    kind = KINDS[dtype]
    if kind == "s" or type(value) not in dtypes.DEFAULTS:
        fits = kind == "s" and isinstance(value, bytes | str)
        return None if fits else f"it is a {type(value).__name__}"
    if not dtypes.holds_kind(dtypes.int64 if kind == "b" else dtype, dtypes.DEFAULTS[type(value)]):
        return f"it is a {type(value).__name__}"
    if kind in "biu":
        low, high = (0, 1) if kind == "b" else dtypes.integer_range(dtype)
        return None if low <= value <= high else f"it is outside {low} to {high}"
    try:
        with np.errstate(over="ignore"):
            stored = np.array(complex(value) if kind == "c" else float(value)).astype(dtype)
    except OverflowError:
        return "it is too large"
    return "it is too large" if np.isfinite(complex(value)) and not np.isfinite(stored) else None


def scalar_like(tensor: TensorLike, value: Any) -> Tensor:
    """`value` as a scalar of the tensor's dtype."""
    like = as_expr(tensor, copy=False)
    return asarray(scalar(value, like.type.dtype), device=like.device.session)


def zero(dtype: Any) -> Tensor:
    return scalar(0, dtype)


def one(dtype: Any) -> Tensor:
    return scalar(1, dtype)


def min_value(dtype: Any) -> Tensor:
    """The least value, which for floats is minus infinity."""
    return scalar(_limits("min_value", dtype, finite=False)[0], dtype)


def max_value(dtype: Any) -> Tensor:
    """The greatest value, which for floats is infinity."""
    return scalar(_limits("max_value", dtype, finite=False)[1], dtype)


def min_finite_value(dtype: Any) -> Tensor:
    return scalar(_limits("min_finite_value", dtype, finite=True)[0], dtype)


def max_finite_value(dtype: Any) -> Tensor:
    return scalar(_limits("max_finite_value", dtype, finite=True)[1], dtype)


def epsilon(dtype: Any) -> Tensor:
    """The gap between 1 and the next float."""
    return scalar(float(_float_info("epsilon", dtype).eps), dtype)


def min_positive_normal_value(dtype: Any) -> Tensor:
    return scalar(float(_float_info("min_positive_normal_value", dtype).smallest_normal), dtype)


def nan_value(dtype: Any) -> Tensor:
    _float_info("nan_value", dtype)
    return scalar(math.nan, dtype)


def _limits(name: str, spec: Any, *, finite: bool) -> tuple[float, float]:
    dtype = as_dtype(spec)
    if KINDS[dtype] == "b":
        return False, True
    if KINDS[dtype] in "iu":
        return dtypes.integer_range(dtype)
    largest = float(_float_info(name, dtype).max)
    return (-largest, largest) if finite else (-math.inf, math.inf)


def _float_info(name: str, spec: Any) -> Any:
    dtype = as_dtype(spec)
    if KINDS[dtype] != "f":
        raise InvalidArgumentError(f"{name}: not defined for {NAMES[dtype]}")
    return ml_dtypes.finfo(dtype)
