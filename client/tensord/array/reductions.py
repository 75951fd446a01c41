"""Statistics, searching and sorting along axes."""

import math
from typing import Any

from tensord.array import promotion
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype, full
from tensord.array.elementwise import conj, positive, real, sqrt
from tensord.array.expr import record
from tensord.array.manipulation import broadcast_to, concat, flip, moveaxis, reshape
from tensord.array.tensor import Tensor, TensorLike, as_expr
from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS, DType, accumulator, as_dtype
from tensord.ir.errors import InvalidArgumentError, ResourceExhaustedError
from tensord.ir.shapes import Axes, as_integer, normalize_axes, normalize_axis

# Each order is nodes of its own.
_MAX_DIFFERENCES = 1024


def _reduce(op: str, x: TensorLike, axis: Axes, keepdims: bool) -> Tensor:
    expr = as_expr(x)
    axes = tuple(sorted(normalize_axes(axis, len(expr.type.shape))))
    return Tensor(record(op, (expr,), (("axis", axes), ("keepdims", bool(keepdims)))))


def _along(op: str, x: Tensor, axis: int) -> Tensor:
    return Tensor(record(op, (x._expr,), (("axis", normalize_axis(axis, x.ndim)),)))


def _accumulating(x: TensorLike, dtype: Any) -> Tensor:
    expr = as_expr(x)
    target = accumulator(expr.type.dtype) if dtype is None else as_dtype(dtype)
    return Tensor(promotion.astype(expr, target))


@takes_blame
def sum(
    x: TensorLike, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    """Integers add up as 64 bits unless `dtype` says otherwise."""
    return _reduce("sum", _accumulating(x, dtype), axis, keepdims)


@takes_blame
def prod(
    x: TensorLike, /, *, axis: Axes = None, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    return _reduce("prod", _accumulating(x, dtype), axis, keepdims)


@takes_blame
def max(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """NaN if any element is NaN."""
    return _reduce("max", x, axis, keepdims)


@takes_blame
def min(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """NaN if any element is NaN."""
    return _reduce("min", x, axis, keepdims)


@takes_blame
def all(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("all", astype(x, dtypes.bool_), axis, keepdims)


@takes_blame
def any(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("any", astype(x, dtypes.bool_), axis, keepdims)


@takes_blame
def count_nonzero(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    mask = astype(x, dtypes.bool_)
    narrow = dtypes.counter(_count(mask, axis))
    return astype(sum(mask, axis=axis, dtype=narrow, keepdims=keepdims), dtypes.int64)


def widened(x: TensorLike) -> tuple[Tensor, DType]:
    """`x` in a float dtype that is safe for sums of many elements, and the dtype for the result."""
    x = asarray(x)
    dtype = dtypes.float64 if KINDS[x.dtype] in "biu" else x.dtype
    return astype(x, dtypes.promote(dtype, dtypes.float32)), dtype


def _count(x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[i] for i in normalize_axes(axis, x.ndim))


@takes_blame
def mean(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    wide, dtype = widened(x)
    return astype(sum(wide, axis=axis, keepdims=keepdims) / _count(wide, axis), dtype)


@takes_blame
def var(
    x: TensorLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    wide, dtype = widened(x)
    deviation = wide - mean(wide, axis=axis, keepdims=True)
    total = sum(real(deviation * conj(deviation)), axis=axis, keepdims=keepdims)
    freedom = _count(wide, axis) - correction
    return astype(total / (freedom if freedom > 0 else math.nan), dtypes.real_part(dtype))


@takes_blame
def std(
    x: TensorLike, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    wide, dtype = widened(x)
    variance = var(wide, axis=axis, correction=correction, keepdims=keepdims)
    return astype(sqrt(variance), dtypes.real_part(dtype))


def _arg_reduce(op: str, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    x = asarray(x)
    found = _along(op, reshape(x, -1), 0) if axis is None else _along(op, x, axis)
    if not keepdims:
        return found
    axes = normalize_axes(axis, x.ndim)
    return reshape(found, [1 if i in axes else size for i, size in enumerate(x.shape)])


@takes_blame
def argmax(x: TensorLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first place of the greatest element, or of a NaN."""
    return _arg_reduce("argmax", x, axis, keepdims)


@takes_blame
def argmin(x: TensorLike, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first place of the least element, or of a NaN."""
    return _arg_reduce("argmin", x, axis, keepdims)


def _cumulative(op: str, x: Tensor, axis: int | None, initial: int | None) -> Tensor:
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"needs an axis for {x._expr.type}")
    axis = normalize_axis(axis or 0, x.ndim)
    result = _along(op, x, axis)
    if initial is None:
        return result
    first = full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), initial, dtype=x.dtype)
    return concat([first, result], axis=axis)


@takes_blame
def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    initial = 0 if include_initial else None
    return _cumulative("cumulative_sum", _accumulating(x, dtype), axis, initial)


@takes_blame
def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    initial = 1 if include_initial else None
    return _cumulative("cumulative_prod", _accumulating(x, dtype), axis, initial)


@takes_blame
def diff(
    x: TensorLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: TensorLike = None,
    append: TensorLike = None,
) -> Tensor:
    """The differences of neighbours, taken `n` times. For bools, whether they differ."""
    x = asarray(x)
    axis = normalize_axis(axis, x.ndim)
    if as_integer(n) < 0:
        raise InvalidArgumentError(f"n cannot be {n}")
    if prepend is not None or append is not None:
        x = concat([*_edge(prepend, x, axis), x, *_edge(append, x, axis)], axis=axis)
    before = [slice(None)] * axis
    if n >= x.shape[axis]:
        return positive(x[(*before, slice(0))])
    if n > _MAX_DIFFERENCES:
        raise ResourceExhaustedError(f"diff: n={n} is above the limit of {_MAX_DIFFERENCES}")
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return positive(x)


def _edge(values: TensorLike, x: Tensor, axis: int) -> list[Tensor]:
    if values is None:
        return []
    edge = Tensor(as_expr(values, x.dtype))
    return [edge if edge.ndim else broadcast_to(edge, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))]


@takes_blame
def sort(
    x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Always stable. NaN counts as the greatest."""
    if descending:
        return flip(sort(flip(x, axis=axis), axis=axis), axis=axis)
    return _along("sort", asarray(x), axis)


@takes_blame
def argsort(
    x: TensorLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """Always stable. NaN counts as the greatest."""
    if descending:
        backwards = flip(argsort(flip(x, axis=axis), axis=axis), axis=axis)
        return (backwards.shape[axis] - 1) - backwards
    return _along("argsort", asarray(x), axis)


def top_places(x: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    """The first `k` of `argsort`, without sorting the rest."""
    attributes = ("k", as_integer(k)), ("largest", bool(largest))
    places = record("top_places", (moveaxis(x, axis, -1)._expr,), attributes)
    return moveaxis(Tensor(places), -1, axis)
