"""Results whose size depends on data. The server counts at once, and only the count comes back."""

from tensord.array.expr import CURRENT, Expr, record
from tensord.array.promotion import astype, elementwise
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError


def total(counts: Expr) -> int:
    """The sum of a vector of integers or bools, now."""
    if counts.data is not None:
        return int(counts.data.sum())
    if counts.device.is_tracing or CURRENT.get().is_tracing:
        raise InvalidArgumentError(
            "the result's shape depends on data, which a traced function cannot see; "
            "give size= to nonzero, repeat or unique_*, or select with where"
        )
    is_mask = counts.type.dtype == dtypes.bool_
    wide = astype(counts, dtypes.counter(counts.type.size) if is_mask else dtypes.int64)
    summed = record("sum", (wide,), (("axis", (0,)), ("keepdims", False)))
    return int(counts.device.fetch([summed])[0])


def true_places(mask: Expr, size: int) -> Expr:
    """The first `size` places at which a vector is true, padded with its length."""
    return record("true_places", (mask,), (("size", size),))


def unravel(places: Expr, shape: tuple[int, ...]) -> list[Expr]:
    """From places in the flattened tensor to an index for each axis."""
    indices = []
    for size in reversed(shape[1:]):
        # Dividing by a constant is many times faster than taking a remainder.
        rest = elementwise("floor_divide", places, size)
        indices.append(elementwise("subtract", places, elementwise("multiply", rest, size)))
        places = rest
    return [places, *reversed(indices)]
