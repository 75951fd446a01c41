"""Finding places and members, and the functions whose shape depends on data.

Those count at once. Given `size`, they cut or pad their result to it instead, and stay lazy.
"""

from typing import Literal, NamedTuple

from tensord.array import elementwise as ew
from tensord.array import masks, promotion
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype, full, full_like, iota, zeros
from tensord.array.expr import record
from tensord.array.manipulation import broadcast_to, concat, expand_dims, reshape, take
from tensord.array.reductions import argsort, cumulative_sum, sort
from tensord.array.tensor import Tensor, TensorLike, operand
from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import as_integer, normalize_axis

# No sum of such counts overflows.
_MAX_REPEATS = 2**31 - 1


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _size(counts: Tensor, size: int | None) -> int:
    if size is None:
        return masks.total(counts._expr)
    if as_integer(size) < 0:
        raise InvalidArgumentError(f"size cannot be {size}")
    return as_integer(size)


@takes_blame
def nonzero(
    x: TensorLike, /, *, size: int | None = None, fill_value: int = 0
) -> tuple[Tensor, ...]:
    """For each axis, the indices of the non-zero elements, padded to `size` with `fill_value`."""
    x = asarray(x)
    if not x.ndim:
        raise InvalidArgumentError("a scalar has no places")
    mask = reshape(astype(x, dtypes.bool_), -1)
    places = Tensor(masks.true_places(mask._expr, _size(mask, size)))
    indices = map(Tensor, masks.unravel(places._expr, x.shape))
    if size is None:
        return tuple(indices)
    return tuple(ew.where(places < x.size, index, fill_value) for index in indices)


@takes_blame
def searchsorted(
    x1: TensorLike,
    x2: TensorLike,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: TensorLike = None,
) -> Tensor:
    """Where the elements of `x2` would go in the ascending vector `x1`. NaN is the greatest."""
    ordered = asarray(x1) if sorter is None else take(x1, sorter)
    operands = ordered._expr, operand(x2)
    dtype = promotion.result_dtype(operands)
    cast = tuple(promotion.cast(x, dtype) for x in operands)
    return Tensor(record("searchsorted", cast, (("side", side),)))


@takes_blame
def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals any of `x2`."""
    x, members = asarray(x1), reshape(x2, -1)
    dtype = dtypes.promote(x.dtype, members.dtype)
    is_lossy = KINDS[dtype] == "f" and {KINDS[x.dtype], KINDS[members.dtype]} == {"i", "u"}
    # No dtype holds both uint64 and a signed one, but what they have in common is not negative.
    operands = (astype(t, dtypes.uint64 if is_lossy else dtype)._expr for t in (x, members))
    found = Tensor(record("isin", tuple(operands)))
    if is_lossy:
        found &= astype(x, dtypes.int64) >= 0
    return ~found if invert else found


@takes_blame
def repeat(
    x: TensorLike, repeats: TensorLike, /, *, axis: int | None = None, size: int | None = None
) -> Tensor:
    """Repeats each element along an axis. The last element pads the axis to `size`."""
    x = reshape(x, -1) if axis is None else asarray(x)
    axis, counts = normalize_axis(axis or 0, x.ndim), asarray(repeats)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if counts.size and KINDS[counts.dtype] not in "iu":
        raise InvalidArgumentError(f"repeats must be integers, not {counts._expr.type}")
    if counts.shape not in ((), (1,), (length,)):
        raise InvalidArgumentError(f"{counts._expr.type} does not fit an axis of size {length}")
    if (known := counts._expr.data) is not None and known.size:
        if known.min() < 0:
            raise InvalidArgumentError(f"cannot repeat {known.min()} times")
        if size is None and known.size == 1:
            spread = broadcast_to(expand_dims(x, axis + 1), (*before, length, known.item(), *after))
            return reshape(spread, (*before, length * known.item(), *after))
        size = _size(counts, size)
    if length:
        message = "repeat: cannot repeat {} times"
        counts = Tensor(promotion.check_range(counts._expr, 0, _MAX_REPEATS, message))
    counts = broadcast_to(astype(counts, dtypes.int64), (length,))
    places = iota(_size(counts, size))
    return take(x, searchsorted(cumulative_sum(counts)[:-1], places, side="right"), axis=axis)


# Sets


class _Runs:
    """The runs of equal elements in a sorted vector."""

    def __init__(self, ordered: Tensor, size: int | None, fill_value: TensorLike) -> None:
        first = full(min(ordered.size, 1), True)
        self.is_start = concat([first, ordered[1:] != ordered[:-1]])
        count = _size(self.is_start, size)
        edges = Tensor(masks.true_places(self.is_start._expr, count + 1))
        self.counts = edges[1:] - edges[:-1]
        self._starts = edges[:-1] if size is None else ew.where(self.counts > 0, edges[:-1], 0)
        self.values = self.at_starts(ordered)
        if fill_value is not None:
            self.values = self.values.at[self.counts == 0].set(fill_value)

    def at_starts(self, x: Tensor) -> Tensor:
        return x[self._starts] if x.size else full_like(self._starts, False, dtype=x.dtype)


def _order(x: Tensor) -> Tensor:
    if KINDS[x.dtype] != "c":
        return argsort(x)
    minor = argsort(ew.imag(x))
    return minor[argsort(ew.real(x)[minor])]


def _sorted(x: TensorLike) -> Tensor:
    flat = reshape(x, -1)
    return flat[_order(flat)] if KINDS[flat.dtype] == "c" else sort(flat)


@takes_blame
def unique_all(
    x: TensorLike, /, *, size: int | None = None, fill_value: TensorLike = None
) -> UniqueAllResult:
    """`unique_values`, the first place of each, each element's place among them, and counts."""
    x = asarray(x)
    flat = reshape(x, -1)
    order = _order(flat)
    runs = _Runs(flat[order], size, fill_value)
    inverse = zeros(x.size, dtype=dtypes.int64).at[order].set(cumulative_sum(runs.is_start) - 1)
    indices = runs.at_starts(order)
    return UniqueAllResult(runs.values, indices, reshape(inverse, x.shape), runs.counts)


@takes_blame
def unique_counts(
    x: TensorLike, /, *, size: int | None = None, fill_value: TensorLike = None
) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs. Padding has a count of 0."""
    runs = _Runs(_sorted(x), size, fill_value)
    return UniqueCountsResult(runs.values, runs.counts)


@takes_blame
def unique_inverse(
    x: TensorLike, /, *, size: int | None = None, fill_value: TensorLike = None
) -> UniqueInverseResult:
    """`unique_values`, and each element's place among them."""
    values, _, inverse, _ = unique_all(x, size=size, fill_value=fill_value)
    return UniqueInverseResult(values, inverse)


@takes_blame
def unique_values(
    x: TensorLike, /, *, size: int | None = None, fill_value: TensorLike = None
) -> Tensor:
    """Ascending, with each NaN distinct. `fill_value`, or else the least, pads them to `size`."""
    return _Runs(_sorted(x), size, fill_value).values
