"""Reshaping, joining and selecting."""

import math
from collections.abc import Sequence
from typing import Literal

from tensord.array import promotion
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, iota
from tensord.array.expr import record
from tensord.array.tensor import Tensor, TensorLike, as_expr, operand
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError, ResourceExhaustedError
from tensord.ir.shapes import Axes, as_shape, broadcast, normalize_axes, normalize_axis
from tensord.ir.types import MAX_RANK

_ALL = slice(None)
# Each piece is a node of its own.
_MAX_UNSTACKED = 1 << 16


@takes_blame
def reshape(x: TensorLike, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """One size may be -1, which stands for what is left."""
    expr, sizes = as_expr(x), as_shape(shape)
    if sizes.count(-1) == 1:
        known = -math.prod(sizes)
        if known <= 0 or expr.type.size % known:
            raise InvalidArgumentError(f"cannot reshape {expr.type} to {list(sizes)}")
        sizes = tuple(expr.type.size // known if size == -1 else size for size in sizes)
    if sizes == expr.type.shape:
        return Tensor(expr)
    return Tensor(record("reshape", (expr,), (("shape", sizes),)))


@takes_blame
def broadcast_to(x: TensorLike, /, shape: Sequence[int]) -> Tensor:
    return Tensor(record("broadcast_to", (as_expr(x),), (("shape", as_shape(shape)),)))


@takes_blame
def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    tensors = [asarray(x) for x in arrays]
    shape = broadcast(*(x.shape for x in tensors), of=[x._expr.type for x in tensors])
    return tuple(broadcast_to(x, shape) for x in tensors)


@takes_blame
def meshgrid(*arrays: TensorLike, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Each vector along an axis of its own. With "xy" the first two trade axes."""
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"indexing is 'xy' or 'ij', not {indexing!r:.60}")
    if len(arrays) > MAX_RANK:
        raise InvalidArgumentError(f"rank {len(arrays)} is above the limit of {MAX_RANK}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        reshape(x, [x.size] + [1] * (len(axes) - axis - 1))
        for x, axis in zip(map(asarray, arrays), axes, strict=True)
    ]
    return broadcast_arrays(*lines)


@takes_blame
def permute_dims(x: TensorLike, /, axes: Sequence[int]) -> Tensor:
    expr = as_expr(x)
    order = normalize_axes(axes, len(expr.type.shape))
    if order == tuple(range(len(expr.type.shape))):
        return Tensor(expr)
    return Tensor(record("permute_dims", (expr,), (("axes", order),)))


@takes_blame
def moveaxis(
    x: TensorLike, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Tensor:
    x = asarray(x)
    sources, targets = normalize_axes(source, x.ndim), normalize_axes(destination, x.ndim)
    if len(sources) != len(targets):
        raise InvalidArgumentError(f"{source} and {destination} differ in length")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return permute_dims(x, order)


@takes_blame
def expand_dims(x: TensorLike, /, axis: int | Sequence[int] = 0) -> Tensor:
    x = asarray(x)
    sizes = list(x.shape)
    for new in sorted(normalize_axes(axis, x.ndim + len(as_shape(axis)))):
        sizes.insert(new, 1)
    return reshape(x, sizes)


@takes_blame
def squeeze(x: TensorLike, /, axis: int | Sequence[int]) -> Tensor:
    x = asarray(x)
    axes = normalize_axes(axis, x.ndim)
    if any(x.shape[i] != 1 for i in axes):
        raise InvalidArgumentError(f"axis {axis} of {x._expr.type} is not of size 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in axes])


@takes_blame
def concat(arrays: Sequence[TensorLike], /, *, axis: int | None = 0) -> Tensor:
    parts = [as_expr(reshape(x, -1) if axis is None else x) for x in _some(arrays)]
    return Tensor(promotion.concat(parts, normalize_axis(axis or 0, len(parts[0].type.shape))))


@takes_blame
def stack(arrays: Sequence[TensorLike], /, *, axis: int = 0) -> Tensor:
    parts = [operand(x) for x in _some(arrays)]
    rank = len(as_expr(arrays[0], copy=False).type.shape)
    return Tensor(promotion.stack(parts, normalize_axis(axis, rank + 1)))


def _some(arrays: Sequence[TensorLike]) -> Sequence[TensorLike]:
    if len(arrays) == 0:
        raise InvalidArgumentError("needs at least one tensor")
    return arrays


@takes_blame
def unstack(x: TensorLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    x = asarray(x)
    axis = normalize_axis(axis, x.ndim)
    if x.shape[axis] > _MAX_UNSTACKED:
        raise ResourceExhaustedError(
            f"unstack: {x.shape[axis]} is above the limit of {_MAX_UNSTACKED}"
        )
    return tuple(_selected(x, *[_ALL] * axis, i) for i in range(x.shape[axis]))


@takes_blame
def flip(x: TensorLike, /, *, axis: Axes = None) -> Tensor:
    x = asarray(x)
    axes = normalize_axes(axis, x.ndim)
    return _selected(x, *(slice(None, None, -1) if i in axes else _ALL for i in range(x.ndim)))


@takes_blame
def roll(x: TensorLike, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    rolled = +asarray(x)
    if axis is None:
        return reshape(roll(reshape(rolled, -1), shift, axis=0), rolled.shape)
    axes, shifts = as_shape(axis), as_shape(shift)
    if len(shifts) not in (1, len(axes)):
        raise InvalidArgumentError(f"{shift} and {axis} differ in length")
    for along, by in zip(axes, shifts * len(axes), strict=False):
        before = [_ALL] * normalize_axis(along, rolled.ndim)
        cut = -by % max(rolled.shape[along], 1)
        halves = rolled[(*before, slice(cut, None))], rolled[(*before, slice(cut))]
        rolled = concat(halves, axis=along)
    return rolled


@takes_blame
def tile(x: TensorLike, repetitions: Sequence[int], /) -> Tensor:
    x, counts = asarray(x), as_shape(repetitions)
    rank = max(x.ndim, len(counts))
    sizes, counts = ((1,) * (rank - len(shape)) + shape for shape in (x.shape, counts))
    spaced = reshape(x, [n for size in sizes for n in (1, size)])
    pairs = list(zip(counts, sizes, strict=True))
    repeated = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(repeated, [count * size for count, size in pairs])


@takes_blame
def take(x: TensorLike, indices: TensorLike, /, *, axis: int | None = None) -> Tensor:
    x = asarray(x)
    if axis is None and x.ndim != 1:
        raise InvalidArgumentError(f"needs an axis for {x._expr.type}")
    return _selected(x, *[_ALL] * normalize_axis(axis or 0, x.ndim), _integers(indices))


@takes_blame
def take_along_axis(x: TensorLike, indices: TensorLike, /, *, axis: int = -1) -> Tensor:
    x, indices = asarray(x), _integers(indices)
    if x.ndim != indices.ndim:
        raise InvalidArgumentError(f"{x._expr.type} and {indices._expr.type} differ in rank")
    key = [reshape(iota(n), (n,) + (1,) * (x.ndim - i - 1)) for i, n in enumerate(x.shape)]
    key[normalize_axis(axis, x.ndim)] = indices
    return _selected(x, *key)


def _selected(x: Tensor, *key: object) -> Tensor:
    """`x[key]` as a tensor of its own, which takes item assignment even if `x` is a variable."""
    return +x[key]


def _integers(indices: TensorLike) -> Tensor:
    expr = as_expr(indices, dtypes.int64 if isinstance(indices, list) and not indices else None)
    if dtypes.KINDS[expr.type.dtype] not in "iu":
        raise InvalidArgumentError(f"indices must be integers, not {expr.type}")
    return Tensor(expr)
