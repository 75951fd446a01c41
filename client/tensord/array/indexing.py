"""What goes between a tensor's brackets, lowered to `gather` and `scatter`."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from tensord.array import masks
from tensord.array.blame import blame
from tensord.array.expr import Expr, record
from tensord.array.host import from_host, literal
from tensord.array.promotion import Operand, astype, cast_into, elementwise
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError, OutOfBoundsError
from tensord.ir.indexing import ELLIPSIS, OPERAND, Key, bounds_message, first_axes, native_index
from tensord.ir.shapes import as_integer
from tensord.ir.types import Shape

_COMBINE = {"add": "add", "multiply": "multiply", "min": "minimum", "max": "maximum"}
# Up to this size, a fetched value stays with its tensor.
_KEPT_BYTES = 64 << 10


class Selection(NamedTuple):
    key: Key
    indices: tuple[Expr, ...]
    # The shape that the key applies to: the tensor's, with a new axis for each boolean scalar.
    shape: Shape


def gather(x: Expr, parts: tuple[Any, ...]) -> Expr:
    try:
        if len(parts) == 1 and isinstance(mask := parts[0], Expr) and _is_mask(mask):
            # Merging the mask's axes saves an index for each.
            _check_mask(mask, x.type.shape, 0)
            if mask.type.size and mask.data is None:
                x = _reshaped(x, (mask.type.size, *x.type.shape[len(mask.type.shape) :]))
                parts = (_reshaped(mask, (mask.type.size,)),)
        key, indices, shape = _select(x.type.shape, parts)
        return record("gather", (_reshaped(x, shape), *indices), (("key", key),))
    except InvalidArgumentError as error:
        raise blame("gather", error, [x]) from None


def element_at_hand(expr: Expr) -> dtypes.HostArray | None:
    """The value of `x[i, j]`, if `x` is computed and its value is here or cheap to bring and keep.

    A loop over the elements of a small tensor then makes one round trip rather than one for each.
    """
    if expr.op != "gather" or not (operands := expr.operands):
        return None
    (x, *indices), key = operands, dict(expr.attributes).get("key")
    places = [index.data for index in indices if index.data is not None and not index.type.shape]
    if x.is_pending or key is None or len(places) < len(indices):
        return None
    if x.data is None and (x.type.nbytes > _KEPT_BYTES or x.type.dtype == dtypes.string):
        return None
    whole = x.device.fetch([x])[0] if x.data is None else x.data
    with contextlib.suppress(IndexError):  # The server has the words for it.
        return np.array(whole[native_index(key, [place.item() for place in places])])
    return None


def scatter(x: Expr, parts: tuple[Any, ...], updates: Operand, mode: str) -> Expr:
    try:
        return _scatter(x, parts, cast_into(mode, updates, x.type.dtype), mode)
    except InvalidArgumentError as error:
        raise blame(f"at[...].{mode}", error, [x, updates]) from None


def _scatter(x: Expr, parts: tuple[Any, ...], values: Expr, mode: str) -> Expr:
    if len(parts) == 1 and isinstance(mask := parts[0], Expr) and _is_mask(mask):
        rest = len(x.type.shape) - len(mask.type.shape)
        if len(values.type.shape) <= rest and mask.type.size:
            # One value for every selected place: the count isn't needed, so this stays lazy.
            _check_mask(mask, x.type.shape, 0)
            mask = _reshaped(mask, mask.type.shape + (1,) * rest)
            values = values if mode == "set" else elementwise(_COMBINE[mode], x, values)
            values = record("broadcast_to", (values,), (("shape", x.type.shape),))
            return record("where", (mask, values, x))
    key, indices, shape = _select(x.type.shape, parts)
    operands = (_reshaped(x, shape), values, *indices)
    return _reshaped(record("scatter", operands, (("key", key), ("mode", mode))), x.type.shape)


def _reshaped(x: Expr, shape: Shape) -> Expr:
    return x if x.type.shape == shape else record("reshape", (x,), (("shape", shape),))


def _select(shape: Shape, parts: tuple[Any, ...]) -> Selection:
    # The axes of a part depend on those after an ellipsis, so lay out the key first.
    key: list[Any] = []
    operands: list[tuple[int, Expr]] = []
    flags: list[int] = []
    for part in parts:
        if part is None:
            key.append(None)
        elif part is ...:
            key.append(ELLIPSIS)
        elif isinstance(part, slice):
            key.append(tuple(map(_bound, (part.start, part.stop, part.step))))
        else:
            index = _index_operand(part)
            if _is_mask(index) and not index.type.shape:
                flags.append(len(key))
                index = (
                    _reshaped(index, (1,)) if index.data is None else from_host(index.data[None])
                )
            operands.append((len(key), index))
            key += [OPERAND] * (len(index.type.shape) if _is_mask(index) else 1)
    axes = first_axes(tuple(key), len(shape) + len(flags))
    for position in flags:
        shape = (*shape[: axes[position]], 1, *shape[axes[position] :])
    indices: list[Expr] = []
    for position, index in operands:
        axis = axes[position]
        if _is_mask(index):
            _check_mask(index, shape, axis)
            indices += _selected_places(index)
        else:
            _check_known_scalar(index, axis, shape[axis])
            indices.append(astype(index, index.type.dtype))
    return Selection(tuple(key), tuple(indices), shape)


def _bound(bound: Any) -> int | None:
    if bound is None:
        return None
    # Any larger bound means the same, and the wire carries 64 bits.
    return max(-(2**63) + 1, min(as_integer(bound), 2**63 - 1))


def _index_operand(part: Any) -> Expr:
    if isinstance(part, Expr):
        return part
    if type(part) is int:
        if not -(2**63) <= part < 2**63:
            raise OutOfBoundsError(f"index {part} is out of bounds")
        return literal(part, dtypes.int64)
    index = from_host(part)
    is_empty_list = isinstance(part, list | tuple) and index.type.size == 0
    return from_host(part, dtypes.int64) if is_empty_list else index


def _is_mask(index: Expr) -> bool:
    return index.type.dtype == dtypes.bool_


def _selected_places(mask: Expr) -> list[Expr]:
    if mask.data is not None:
        return [from_host(places) for places in np.nonzero(mask.data)]
    flat = _reshaped(mask, (mask.type.size,))
    return masks.unravel(masks.true_places(flat, masks.total(flat)), mask.type.shape)


def _check_mask(mask: Expr, shape: Shape, axis: int) -> None:
    sizes = mask.type.shape
    covered = shape[axis : axis + len(sizes)]
    # An empty axis of a mask fits any, and selects nothing.
    if len(covered) != len(sizes) or any(
        n not in (0, m) for n, m in zip(sizes, covered, strict=True)
    ):
        raise OutOfBoundsError(f"the mask {mask.type} does not fit {list(shape)} at axis {axis}")


def _check_known_scalar(index: Expr, axis: int, size: int) -> None:
    if index.data is not None and not index.type.shape and dtypes.KINDS[index.type.dtype] in "iu":
        position = index.data.item()
        if not -size <= position < size:
            raise OutOfBoundsError(bounds_message(axis, size).format(position))
