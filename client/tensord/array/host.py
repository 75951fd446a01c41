"""Python and NumPy data as arrays that tensord can send."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensord.array.expr import HOST, LITERAL, Expr, value
from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS, NAMES, DType, HostArray, Number, as_dtype
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import TensorType, checked_shape

_SCALAR_TYPES = {dtype: TensorType(dtype, ()) for dtype in KINDS}


def literal(number: Number, dtype: DType) -> Expr:
    """A Python number as a scalar of a dtype that holds its kind."""
    try:
        # bfloat16 takes no integer beyond 64 bits.
        is_huge = type(number) is int and KINDS[dtype] == "f" and number.bit_length() > 63
        data = np.array(float(number.real) if is_huge else number, dtype)
    except (OverflowError, TypeError):
        raise InvalidArgumentError(f"{number} is out of range for {NAMES[dtype]}") from None
    return Expr(LITERAL, _SCALAR_TYPES[dtype], HOST, data)


def from_host(data: Any, preferred: DType | None = None, *, copy: bool = True) -> Expr:
    """A leaf that holds `data`. Python numbers take the `preferred` dtype if their kind fits.

    Without `copy` the leaf may view the caller's array, in any layout and byte order, so it must
    be used up before the caller gets control again.
    """
    array = _to_array(data, preferred)
    type_ = TensorType(as_dtype(array.dtype), checked_shape(array.shape))
    if copy or not array.shape:
        array = np.array(array, type_.dtype, order="C")
    return value(type_, HOST, array) if array.shape else Expr(LITERAL, type_, HOST, array)


def _to_array(data: Any, preferred: DType | None) -> HostArray:
    if type(data) is not np.ndarray and isinstance(
        data, Mapping
    ):  # NumPy would make an array of a session's names.
        raise InvalidArgumentError(f"cannot make a tensor of {data!r:.60}")
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    try:
        # NumPy's own strings would each be as long as the longest.
        array = np.array(data, object) if isinstance(first, str | bytes) else np.asarray(data)
    except ValueError as error:
        raise InvalidArgumentError(f"cannot make a tensor of this: {error}") from None
    is_python = isinstance(data, list | tuple | range) or type(data) in dtypes.DEFAULTS
    if is_python and preferred is not None and _are_python_numbers_for(data, preferred):
        try:
            return np.array(data, preferred)
        except (OverflowError, TypeError):
            raise InvalidArgumentError(
                f"{data!r:.60} is out of range for {NAMES[preferred]}"
            ) from None
    if as_dtype(array.dtype) == dtypes.string:
        # Convert the original, since NumPy's fixed-width strings have dropped trailing NULs.
        items = np.array(data, object)
        return np.array([_to_bytes(item) for item in items.flat], object).reshape(items.shape)
    return array


def _are_python_numbers_for(data: Any, dtype: DType) -> bool:
    found = set(map(type, np.array(data, object).flat))
    return all(t in dtypes.DEFAULTS and dtypes.holds_kind(dtype, dtypes.DEFAULTS[t]) for t in found)


def _to_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    if isinstance(item, int):
        raise InvalidArgumentError(f"{item} is neither a string nor within a 64-bit dtype")
    raise InvalidArgumentError(f"cannot make a tensor of {type(item).__name__}: {item!r:.60}")
