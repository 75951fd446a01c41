"""The keys of `gather` and `scatter`, which mean what they mean to NumPy.

A key is a tuple with an entry for each part of an index:
a slice as `(start, stop, step)`, `None`, `ELLIPSIS`, or `OPERAND` for the next integer tensor.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tensord.ir.dtypes import KINDS
from tensord.ir.errors import InvalidArgumentError, OutOfBoundsError
from tensord.ir.shapes import broadcast
from tensord.ir.types import Shape, TensorType

Key: TypeAlias = tuple[Any, ...]

OPERAND = "?"
ELLIPSIS = "..."


def native_index(key: Key, indices: Sequence[Any]) -> tuple[Any, ...]:
    """What goes between the brackets of an array. With an ellipsis, the result is always one."""
    remaining = iter(indices)
    return tuple(
        [
            next(remaining)
            if entry == OPERAND
            else (... if entry == ELLIPSIS else entry and slice(*entry))
            for entry in (key if ELLIPSIS in key else (*key, ELLIPSIS))
        ]
    )


def first_axes(key: Key, rank: int) -> list[int]:
    """For each entry of the key, the first axis that it applies to."""
    used = sum(entry not in (None, ELLIPSIS) for entry in key)
    if used > rank:
        raise OutOfBoundsError(f"{used} indices are too many for rank {rank}")
    if key.count(ELLIPSIS) > 1:
        raise OutOfBoundsError("an index can have only one ellipsis")
    axes, axis = [], 0
    for entry in key:
        axes.append(axis)
        axis += rank - used if entry == ELLIPSIS else entry is not None
    return axes


def indexed_axes(key: Key, rank: int) -> list[int]:
    """For each index operand, the axis that it applies to."""
    axes = first_axes(key, rank)
    return [axis for entry, axis in zip(key, axes, strict=True) if entry == OPERAND]


def selected_shape(shape: Shape, key: Key, indices: Sequence[TensorType]) -> Shape:
    if not isinstance(key, tuple) or key.count(OPERAND) != len(indices):
        raise InvalidArgumentError(f"the key {key!r:.99} does not take {len(indices)} indices")
    for index in indices:
        if KINDS[index.dtype] not in "iu":
            raise OutOfBoundsError(f"indices must be integers, not {index}")
    if ELLIPSIS not in key:
        key = (*key, ELLIPSIS)
    axes = [*first_axes(key, len(shape)), len(shape)]
    kept: list[int] = []
    place = 0
    for position, entry in enumerate(key):
        if entry == OPERAND:
            place = len(kept)
        elif entry is None:
            kept.append(1)
        elif entry == ELLIPSIS:
            kept += shape[axes[position] : axes[position + 1]]
        else:
            kept.append(_slice_length(entry, shape[axes[position]]))
    # The indices' shape replaces their axes if those are adjacent, and else goes first.
    positions = [position for position, entry in enumerate(key) if entry == OPERAND]
    if positions and positions[-1] - positions[0] >= len(positions):
        place = 0
    return (*kept[:place], *broadcast(*(index.shape for index in indices)), *kept[place:])


def _slice_length(entry: Any, size: int) -> int:
    if not isinstance(entry, tuple) or len(entry) != 3 or entry[2] == 0:
        raise InvalidArgumentError(f"a slice is (start, stop, non-zero step), not {entry!r:.60}")
    return len(range(*slice(*entry).indices(size)))


def bounds_message(axis: int, size: int) -> str:
    """The error for a bad index, with `{}` where the index goes."""
    return f"index {{}} is out of bounds for axis {axis} with size {size}"
