"""Questions about dtypes, shapes and the namespace. None of them makes a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from tensord.array.blame import takes_blame
from tensord.array.expr import CURRENT
from tensord.array.host import literal
from tensord.array.promotion import Operand, result_dtype
from tensord.array.tensor import Tensor
from tensord.ir import dtypes
from tensord.ir.dtypes import DEFAULTS, KINDS, NAMES, DType, as_dtype
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import as_shape, broadcast
from tensord.ir.types import MAX_RANK, Shape, checked_shape

Kind: TypeAlias = DType | str | tuple[DType | str, ...]

_KIND_NAMES = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
_BEYOND_THE_STANDARD = (dtypes.float16, dtypes.bfloat16, dtypes.string)


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


@takes_blame
def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype or tensor. For a complex one, those of its parts."""
    dtype = dtypes.real_part(_dtype_of(type))
    if KINDS[dtype] != "f":
        raise InvalidArgumentError(f"not defined for {NAMES[dtype]}")
    info = ml_dtypes.finfo(dtype)
    largest, smallest = float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, float(info.eps), largest, -largest, smallest, dtype)


@takes_blame
def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype or tensor."""
    dtype = _dtype_of(type)
    if KINDS[dtype] not in "iu":
        raise InvalidArgumentError(f"not defined for {NAMES[dtype]}")
    low, high = dtypes.integer_range(dtype)
    return IntegerInfo(8 * dtype.itemsize, high, low, dtype)


@takes_blame
def isdtype(dtype: DType, kind: Kind) -> bool:
    """`kind` is a dtype, a name such as "real floating", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KIND_NAMES:
        raise InvalidArgumentError(f"a kind is one of {', '.join(_KIND_NAMES)}, not {kind!r:.60}")
    return KINDS[as_dtype(dtype)] in _KIND_NAMES[kind]


@takes_blame
def can_cast(from_: Any, to: DType, /) -> bool:
    """Whether promotion leads from the one to the other."""
    source, target = _dtype_of(from_), as_dtype(to)
    return dtypes.holds_kind(target, source) and dtypes.promote(source, target) == target


@takes_blame
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype in which tensors, dtypes and Python numbers combine."""
    if not arrays_and_dtypes:
        raise InvalidArgumentError("needs at least one tensor or dtype")
    return result_dtype(map(_stand_in, arrays_and_dtypes))


def _stand_in(x: Any) -> Operand:
    if isinstance(x, Tensor):
        return x._expr
    return x if type(x) in DEFAULTS else literal(False, _dtype_of(x))


@takes_blame
def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    return broadcast(*(checked_shape(as_shape(shape)) for shape in shapes))


class Info:
    """What the namespace supports. A device is a session, and all have the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Any:
        """The current session, or None."""
        return CURRENT.get().session

    def devices(self) -> tuple[Any, ...]:
        return (self.default_device(),)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        return {
            "real floating": DEFAULTS[float],
            "complex floating": DEFAULTS[complex],
            "integral": DEFAULTS[int],
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: Any = None, kind: Kind | None = None) -> dict[str, DType]:
        """Only those that the standard names, as it demands."""
        return {
            name: dtype
            for dtype, name in NAMES.items()
            if dtype not in _BEYOND_THE_STANDARD and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    """What the namespace supports: capabilities, devices and dtypes."""
    return Info()
