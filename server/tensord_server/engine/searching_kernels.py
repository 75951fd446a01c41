"""The kernels that sort, and that find places."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np

from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS

Array: TypeAlias = Any

# From this many elements up.
_PACKING_PAYS = 1024


def _sort(xp: ModuleType, x: Array, *, axis: int) -> Array:
    if xp is not np or x.dtype.itemsize == 1:
        return xp.sort(x, axis=axis, stable=True)
    # NumPy's unstable sort is many times faster, and only zeros and NaNs can show the difference.
    result = np.sort(x, axis=axis)
    if KINDS[x.dtype] == "f":
        before, after = x.swapaxes(axis, -1), result.swapaxes(axis, -1)
        for is_tied in (np.isnan, lambda y: y == 0):
            if (tied := is_tied(before)).any():
                after[is_tied(after)] = before[tied]
    return result


def _argsort(xp: ModuleType, x: Array, *, axis: int) -> Array:
    if xp is not np or x.dtype.itemsize != 4 or x.size < _PACKING_PAYS or x.shape[axis] > 2**32:
        return xp.argsort(x, axis=axis, stable=True)
    # With its place below it each key is distinct, so the far faster unstable sort will do.
    packed = _ordered_bits(x).astype(dtypes.int64) << 32
    packed |= np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    packed.sort(axis)
    packed &= 2**32 - 1
    return packed


def _ordered_bits(x: Array) -> Array:
    """As int32 in the same order. Zeros are equal, and NaNs are equal and greatest."""
    bits = x.view(dtypes.int32)
    if KINDS[x.dtype] != "f":
        return bits if KINDS[x.dtype] == "i" else bits ^ np.int32(-(2**31))
    keys = (bits & np.int32(2**31 - 1)) * ((bits >> 31) | 1)
    keys[np.isnan(x)] = 2**31 - 1
    return keys


def _isin(xp: ModuleType, x: Array, members: Array) -> Array:
    if xp is np or members.size == 0:
        return xp.asarray(xp.isin(x, members))
    # JAX would compare all pairs.
    members = xp.sort(members)
    return members[xp.searchsorted(members[:-1], x)] == x


def _searchsorted(xp: ModuleType, ordered: Array, x: Array, *, side: str) -> Array:
    return xp.searchsorted(ordered, x, side=side).astype(dtypes.int64, copy=False)


def _true_places(xp: ModuleType, mask: Array, *, size: int) -> Array:
    if xp is np:
        found = np.flatnonzero(mask)
        if found.size >= size:
            return found if found.size == size else found[:size]
        return np.concatenate([found, np.full(size - found.size, mask.size)])
    targets = xp.where(mask, xp.cumsum(mask, dtype=dtypes.int64) - 1, size)
    padding = xp.full(size, mask.size, dtypes.int64)
    return padding.at[targets].set(xp.arange(mask.size), mode="drop") if size else padding


def _top_places(xp: ModuleType, x: Array, *, k: int, largest: bool) -> Array:
    if x.size == 0 or k == 0:
        return xp.zeros((*x.shape[:-1], k), dtypes.int64)
    if xp is np:
        return _top_of_rows(x.reshape(-1, x.shape[-1]), k, largest).reshape(*x.shape[:-1], k)
    x = jax.lax.stop_gradient(x)
    if KINDS[x.dtype] == "f":
        # XLA orders by bits, so -0.0 is below 0.0 and a NaN's sign counts.
        nan = np.copysign(np.array(np.nan, x.dtype), 1 if largest else -1).astype(x.dtype)
        keys = xp.where(xp.isnan(x), nan, xp.where(x == 0, 0, x if largest else -x))
    else:
        keys = x if largest else ~x
    if keys.dtype == dtypes.float32 and max(k, 2) < x.shape[-1]:
        # Without the algebraic simplifier `top_k` sorts each row, and only this spelling reaches
        # XLA's selection, which is exact and stable. For one element it would reduce instead.
        places = jax.lax.platform_dependent(
            keys,
            cpu=lambda keys: jax.lax.approx_max_k(keys, max(k, 2), recall_target=1.0)[1][..., :k],
            default=lambda keys: jax.lax.top_k(keys, k)[1],
        )
    else:
        places = jax.lax.top_k(keys, k)[1]
    return places.astype(dtypes.int64)


def _top_of_rows(x: Array, k: int, largest: bool) -> Array:
    """Sorts only the elements that reach the `k`th, unless ties or NaNs make those no `k`."""
    kth = x.shape[1] - k if largest else k - 1
    bound = np.partition(x, kth, axis=1)[:, kth, None]
    # Written so that a NaN reaches the top, and never the bottom.
    chosen = ~(x < bound) if largest else x <= bound
    is_unclear = np.count_nonzero(chosen, axis=1) != k
    chosen[is_unclear] = np.arange(x.shape[1]) < k
    places = np.flatnonzero(chosen).reshape(-1, k) % x.shape[1]
    places = np.take_along_axis(places, _ranked(np.take_along_axis(x, places, 1), largest), 1)
    places[is_unclear] = _ranked(x[is_unclear], largest)[:, :k]
    return places


def _ranked(x: Array, descending: bool) -> Array:
    if not descending:
        return np.argsort(x, stable=True)
    return x.shape[1] - 1 - np.argsort(x[:, ::-1], stable=True)[:, ::-1]


SEARCHING_KERNELS: dict[str, Callable[..., Array]] = {
    "argsort": _argsort,
    "isin": _isin,
    "searchsorted": _searchsorted,
    "sort": _sort,
    "top_places": _top_places,
    "true_places": _true_places,
}
