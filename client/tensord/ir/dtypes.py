"""The dtypes, and how they promote: as in NumPy 2, with bfloat16 behaving like float16.

A dtype is a NumPy dtype. Ask `KINDS` for its kind, never `dtype.kind`, which is wrong for bfloat16.
"""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tensord.ir.errors import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, Any]
Number: TypeAlias = bool | int | float | complex

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)
# Elements are `bytes` objects: NumPy's own string dtypes drop trailing NULs or demand UTF-8.
string: DType = np.dtype(object)

KINDS: dict[DType, str] = {
    bool_: "b",
    **dict.fromkeys([int8, int16, int32, int64], "i"),
    **dict.fromkeys([uint8, uint16, uint32, uint64], "u"),
    **dict.fromkeys([float16, bfloat16, float32, float64], "f"),
    **dict.fromkeys([complex64, complex128], "c"),
    string: "s",
}
NAMES: dict[DType, str] = {dtype: dtype.name for dtype in KINDS} | {string: "string"}
BY_NAME: dict[str, DType] = {name: dtype for dtype, name in NAMES.items()}

# What a Python number becomes when nothing else decides.
DEFAULTS: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}
_LEVELS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def as_dtype(spec: Any) -> DType:
    """The tensord dtype that a name, a NumPy dtype or a Python type stands for."""
    if isinstance(spec, str) and spec in BY_NAME:
        return BY_NAME[spec]
    if isinstance(spec, np.dtype | type):
        dtype = np.dtype(spec)
        if dtype.kind in "SUT":
            return string
        # To NumPy, any class that it doesn't know means `object`.
        if dtype in KINDS and (dtype != string or spec is object or isinstance(spec, np.dtype)):
            return BY_NAME[NAMES[dtype]]
        if not dtype.isnative:
            return as_dtype(dtype.newbyteorder())
    raise InvalidArgumentError(f"unknown dtype {spec!r:.60}; choose from {', '.join(BY_NAME)}")


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """The dtype in which two tensors combine."""
    if a == b:
        return a
    if string in (a, b):
        raise InvalidArgumentError(f"cannot combine {NAMES[a]} with {NAMES[b]}")
    if bfloat16 not in (a, b):
        return np.promote_types(a, b)
    other = b if a == bfloat16 else a
    if other == float16:
        return float32
    promoted = np.promote_types(other, float16)
    return bfloat16 if promoted == float16 else promoted


def holds_kind(dtype: DType, other: DType) -> bool:
    """Whether `dtype` is at least as far as `other` along bool, integer, float, complex."""
    if string in (dtype, other):
        return dtype == other
    return _LEVELS[KINDS[dtype]] >= _LEVELS[KINDS[other]]


def promote_weak(dtype: DType, weak: DType) -> DType:
    """The dtype in which a tensor combines with a Python number, which yields if its kind fits."""
    if holds_kind(dtype, weak):
        return dtype
    return promote(dtype, complex64 if KINDS[dtype] == "f" and weak == complex128 else weak)


def real_part(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def accumulator(dtype: DType) -> DType:
    """The dtype of a sum or product of elements."""
    return {"b": int64, "i": int64, "u": uint64}.get(KINDS[dtype], dtype)


def counter(most: int) -> DType:
    """The narrowest dtype that counts this far, and so the fastest."""
    return int16 if most < 2**15 else int32 if most < 2**31 else int64


@functools.cache
def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest values of an integer dtype."""
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)
