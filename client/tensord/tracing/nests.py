"""What goes into and out of a body: tensors and numbers in tuples, lists, dicts and variants.

Unlike a function's signature, two of these match if their shapes as trees do, so a body may return
a list for a tuple, or a dict in another order.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tensord.array.expr import Expr
from tensord.array.promotion import Operand
from tensord.array.tensor import Tensor, operand
from tensord.array.variants import Variant, flatten, unflatten
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import leaves as leaf_types


def leaves(nest: Any) -> list[Operand]:
    return list(leaves_like(nest, nest))


def leaves_like(model: Any, nest: Any) -> Iterator[Operand]:
    """The leaves of `nest`, in the order of those of `model`. Raises unless the two match."""
    if _outline(model) != _outline(nest):
        raise InvalidArgumentError(f"expected {_outline(model):.200}, not {_outline(nest):.200}")
    if isinstance(model, Mapping):
        for key in model:
            yield from leaves_like(model[key], nest[key])
    elif isinstance(model, tuple | list):
        for pair in zip(model, nest, strict=True):
            yield from leaves_like(*pair)
    elif isinstance(model, Variant):
        yield from flatten(nest)[1]
    elif model is not None:
        yield operand(nest)


def rebuild(model: Any, new: Iterator[Operand]) -> Any:
    """`model` with new leaves."""
    if isinstance(model, Mapping):
        return {key: rebuild(item, new) for key, item in model.items()}
    if isinstance(model, tuple | list):
        items = [rebuild(item, new) for item in model]
        return getattr(model, "_make", type(model))(items)
    if isinstance(model, Variant):
        type_, _ = flatten(model)
        return unflatten(type_, (rebuild(0, new) for _ in leaf_types(type_)))
    if model is None:
        return None
    leaf = next(new)
    return Tensor(leaf) if isinstance(leaf, Expr) else leaf


def _outline(nest: Any) -> str:
    if isinstance(nest, Mapping):
        return f"a dict of {', '.join(sorted(map(repr, nest))) or 'nothing'}"
    if isinstance(nest, tuple | list):
        return f"a sequence of {len(nest)}"
    if isinstance(nest, Variant):
        return str(flatten(nest)[0])
    return "None" if nest is None else "a tensor"
