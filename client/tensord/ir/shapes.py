"""Broadcasting, and axes as users give them."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tensord.ir.errors import InvalidArgumentError, OutOfBoundsError
from tensord.ir.types import Shape, TensorType

Axes: TypeAlias = int | Sequence[int] | None


def broadcast(*shapes: Shape, of: Sequence[TensorType] = ()) -> Shape:
    """The shape that these stretch to. An error names the tensors that they are `of`, if given."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " with ".join(map(str, of) if of else (str(list(s)) for s in shapes))
                raise InvalidArgumentError(f"cannot broadcast {listed}: {result[axis]} != {size}")
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= (axis := as_integer(axis)) < rank:
        raise OutOfBoundsError(f"axis {axis} is out of bounds for rank {rank}")
    return axis % rank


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
    if isinstance(shape, Sequence) or (isinstance(shape, np.ndarray) and shape.ndim):
        return tuple(map(as_integer, shape))
    return (as_integer(shape),)


def as_integer(number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidArgumentError(f"expected an integer, not {number!r:.60}") from None
