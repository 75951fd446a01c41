"""Broadcasting, and axes as users give them."""

import operator
from collections.abc import Sequence
from typing import TypeAlias

from tensord.ir.errors import InvalidArgumentError, OutOfBoundsError
from tensord.ir.types import Shape

Axes: TypeAlias = int | Sequence[int] | None


def broadcast(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " with ".join(str(list(shape)) for shape in shapes)
                raise InvalidArgumentError(f"cannot broadcast {listed}: {result[axis]} != {size}")
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise OutOfBoundsError(f"axis {axis} is out of bounds for rank {rank}")
    return operator.index(axis) % rank


def normalize_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Non-negative axes in the order given. None means all."""
    if axes is None:
        return tuple(range(rank))
    normalized = tuple(normalize_axis(axis, rank) for axis in as_shape(axes))
    if len(set(normalized)) != len(normalized):
        raise InvalidArgumentError(f"an axis is repeated in {axes}")
    return normalized


def as_shape(shape: int | Sequence[int]) -> Shape:
    """One integer or several, as a tuple of Python integers."""
    try:
        if isinstance(shape, Sequence):
            return tuple(map(operator.index, shape))
        return (operator.index(shape),)
    except TypeError:
        raise InvalidArgumentError(f"expected integers, not {shape!r:.60}") from None
