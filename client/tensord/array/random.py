"""Random numbers from explicit keys, with the arguments and the streams of `jax.random`.

A key is a `uint32[2]` tensor. It always gives the same numbers, so `split` it before each use.
"""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tensord.array import elementwise as ew
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype, iota
from tensord.array.expr import record
from tensord.array.manipulation import moveaxis, reshape, stack
from tensord.array.promotion import dtype_of, saturate
from tensord.array.reductions import argmax, argsort, widened
from tensord.array.tensor import Tensor, TensorLike, as_expr, operand
from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS, NAMES, DType, as_dtype
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import as_shape, broadcast, normalize_axis
from tensord.ir.types import Shape, checked_shape

__all__ = ["categorical", "fold_in", "integers", "key", "normal", "permutation", "split", "uniform"]


@takes_blame
def key(seed: TensorLike) -> Tensor:
    """The key for an integer of up to 64 bits."""
    seed = _integer_scalar(seed)
    if (data := seed._expr.data) is not None:
        return asarray(np.array(divmod(int(data) % 2**64, 2**32), dtypes.uint32))
    return _words(astype(seed, dtypes.uint64))


@takes_blame
def split(key: TensorLike, num: int | Sequence[int] = 2) -> Tensor:
    """Independent keys, along the leading axes: `key, subkey = split(key)`."""
    return _words(_stream(key, as_shape(num)))


@takes_blame
def fold_in(key: TensorLike, data: TensorLike) -> Tensor:
    """A key of its own for each 32-bit integer, such as the number of a step."""
    return _words(_encrypt(key, astype(_integer_scalar(data), dtypes.uint32)))


@takes_blame
def uniform(
    key: TensorLike,
    shape: int | Sequence[int] = (),
    dtype: Any = None,
    minval: TensorLike = 0.0,
    maxval: TensorLike = 1.0,
) -> Tensor:
    """Floats from `minval` up to `maxval`; float64 by default."""
    shape, dtype = as_shape(shape), _dtype(dtype, "f", dtypes.float64)
    low, high = asarray(minval, dtype=dtype), asarray(maxval, dtype=dtype)
    _check_fit(shape, low.shape, high.shape)
    mantissa = int(ml_dtypes.finfo(dtype).nmant)
    width = 8 if mantissa < 8 else 8 * dtype.itemsize
    fraction = astype(_bits(key, shape, width) >> (width - mantissa), dtype) * 2.0**-mantissa
    # With `maximum` between them, XLA cannot fuse the product and the sum, which NumPy doesn't.
    return ew.maximum(fraction * (high - low), 0) + low


@takes_blame
def normal(key: TensorLike, shape: int | Sequence[int] = (), dtype: Any = None) -> Tensor:
    """Standard normal floats; float64 by default."""
    dtype = _dtype(dtype, "f", dtypes.float64)
    u = uniform(key, shape, dtype, float(ml_dtypes.finfo(dtype).epsneg) - 1, 1.0)
    # The tiers approximate it differently, but in float64 that is lost in rounding to float32.
    quantiles = Tensor(record("erfinv", (astype(u, dtypes.float64)._expr,)))
    return astype(math.sqrt(2) * quantiles, dtype)


@takes_blame
def integers(
    key: TensorLike,
    shape: int | Sequence[int],
    minval: TensorLike,
    maxval: TensorLike,
    dtype: Any = None,
) -> Tensor:
    """`jax.random.randint`: from `minval` up to but not including `maxval`; int64 by default."""
    shape, dtype = as_shape(shape), _dtype(dtype, "iu", dtypes.int64)
    bounds = operand(minval), operand(maxval)
    if any(KINDS[dtype_of(bound)] not in "iu" for bound in bounds):
        raise InvalidArgumentError("minval and maxval must be integers")
    width = max(32, 8 * dtype.itemsize)
    unsigned = as_dtype(f"uint{width}")
    low, high = (Tensor(saturate(bound, dtype)) for bound in bounds)
    _check_fit(shape, low.shape, high.shape)
    was_cut = astype(ew.greater(maxval, dtypes.integer_range(dtype)[1]), unsigned)
    span = ew.where(high <= low, 1, astype(high, unsigned) - astype(low, unsigned) + was_cut)

    # A number of twice the width, modulo the span, has next to no bias.
    upper, lower = (_bits(subkey, shape, width) for subkey in split(key))
    radix = (2 ** (width // 2) % span) ** 2 % span
    offset = (upper % span * radix + lower % span) % span
    # The span of a whole dtype wraps around to 0.
    return low + astype(ew.where(span == 0, lower, offset), dtype)


@takes_blame
def categorical(
    key: TensorLike, logits: TensorLike, axis: int = -1, shape: int | Sequence[int] | None = None
) -> Tensor:
    """Indices along `axis`, with the probabilities `softmax(logits, axis)`."""
    scores, _ = widened(logits)
    axis = normalize_axis(axis, scores.ndim)
    batch = (*scores.shape[:axis], *scores.shape[axis + 1 :])
    shape = batch if shape is None else as_shape(shape)
    _check_fit(shape, batch)
    place = len(shape) - len(batch) + axis
    sizes = (*shape[:place], scores.shape[axis], *shape[place:])
    u = uniform(key, sizes, scores.dtype, float(np.finfo(scores.dtype).tiny), 1.0)
    return argmax(scores - ew.log(-ew.log(u)), axis=place)


@takes_blame
def permutation(key: TensorLike, x: TensorLike, axis: int = 0) -> Tensor:
    """`x` shuffled along an axis, or for a Python integer, `arange(x)` shuffled."""
    x = moveaxis(iota(x) if type(x) is int else x, axis, 0)
    order = iota(len(x))
    # Sorting by random words leaves ties in order, so sort until a tie in every round is unlikely.
    for _ in range(math.ceil(3 * math.log(max(len(x), 1), 2**32 - 1))):
        key, subkey = split(key)
        order = order[argsort(_bits(subkey, order.shape, 32))]
    return moveaxis(x[order], 0, axis)


def _encrypt(key: TensorLike, counters: Tensor) -> Tensor:
    return Tensor(record("threefry", (as_expr(key), astype(counters, dtypes.uint64)._expr)))


def _stream(key: TensorLike, shape: Shape) -> Tensor:
    return _encrypt(key, reshape(iota(math.prod(checked_shape(shape))), shape))


def _bits(key: TensorLike, shape: Shape, width: int) -> Tensor:
    blocks = _stream(key, shape)
    return blocks if width == 64 else astype((blocks >> 32) ^ blocks, f"uint{width}")


def _words(blocks: Tensor) -> Tensor:
    return astype(stack([blocks >> 32, blocks], axis=-1), dtypes.uint32)


def _integer_scalar(x: TensorLike) -> Tensor:
    scalar = asarray(x)
    if scalar.ndim or KINDS[scalar.dtype] not in "iu":
        raise InvalidArgumentError(f"expected an integer scalar, not {scalar._expr.type}")
    return scalar


def _dtype(spec: Any, kinds: str, default: DType) -> DType:
    dtype = default if spec is None else as_dtype(spec)
    if KINDS[dtype] not in kinds:
        raise InvalidArgumentError(f"not defined for {NAMES[dtype]}")
    return dtype


def _check_fit(shape: Shape, *parameters: Shape) -> None:
    if broadcast(shape, *parameters) != shape:
        listed = " and ".join(str(list(sizes)) for sizes in parameters)
        raise InvalidArgumentError(f"cannot broadcast {listed} to the shape {list(shape)}")
