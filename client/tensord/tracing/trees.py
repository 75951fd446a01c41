"""A function's arguments and results as a hashable structure and a flat list of tensors."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensord.array.expr import EMBEDDED, HOST, Expr
from tensord.array.host import from_host
from tensord.array.tensor import Tensor
from tensord.array.variants import Variant, flatten, unflatten
from tensord.ir import dtypes
from tensord.ir.constant import Constant
from tensord.ir.dtypes import DEFAULTS, KINDS, HostArray
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import TensorType, leaves
from tensord.tracing.variables import Variables

# A tuple that starts with one of the tags below, or with the type of a container.
Structure: TypeAlias = tuple[Any, ...]
Leaf: TypeAlias = Expr | HostArray

TENSOR, NUMBER, CONSTANT, VARIANT, SESSION, STATIC = range(6)


class Static:
    """Marks an argument as a constant. It compares by content, and floats by their bytes."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, _frozen(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _frozen(x: Any) -> Any:
    if isinstance(x, float | complex | np.ndarray | np.generic | Tensor):
        data = from_host(np.asarray(x)).data
        assert data is not None
        return type(x), Constant.of(data)
    if isinstance(x, dict | list | tuple):
        return type(x), tuple(map(_frozen, x.items() if isinstance(x, dict) else x))
    try:
        hash(x)
    except TypeError:
        raise InvalidArgumentError(f"a static {type(x).__name__} must be hashable") from None
    return type(x), x


def split(x: Any, found: list[Leaf], sessions: list[Variables]) -> Structure:
    """Returns the structure of `x`, and appends its tensors and sessions to the lists."""
    kind = type(x)
    if kind is np.ndarray and x.dtype in KINDS and not x.dtype.hasobject:
        found.append(x)
        return TENSOR, x.dtype, x.shape
    if Variables in kind.__mro__:  # Far quicker than isinstance, for an abstract class.
        sessions.append(x)
        return (SESSION,)
    if kind is Tensor:
        if x._expr.op is EMBEDDED:
            return CONSTANT, Constant.of(x._expr.data)
        found.append(x._expr)
        return TENSOR, *x._expr.type
    if kind in DEFAULTS:
        found.append(_number(x))
        return NUMBER, found[-1].dtype  # type: ignore[union-attr]
    if isinstance(x, tuple | list):
        return kind, *[split(item, found, sessions) for item in x]
    if isinstance(x, Variant):
        type_, exprs = flatten(x)
        found += exprs
        return VARIANT, type_
    if isinstance(x, dict):
        return dict, tuple(x), *[split(item, found, sessions) for item in x.values()]
    if x is None or isinstance(x, Static | str | np.dtype):
        return STATIC, x if isinstance(x, Static) else Static(x)
    if isinstance(x, bytes) or hasattr(x, "__array__"):
        return split(Tensor(from_host(x)), found, sessions)
    raise InvalidArgumentError(
        f"a td.function cannot take or return a {kind.__name__}, unless as a static argument"
    )


def _number(x: dtypes.Number) -> HostArray:
    array = np.array(x)
    if array.dtype.hasobject:
        raise InvalidArgumentError(f"{x} is out of range for a 64-bit integer")
    return array


def join(structure: Structure, leaf: Callable[[TensorType, bool], Expr], session: Any) -> Any:
    """The inverse of `split`. `leaf` gives each tensor, from its type and whether it is weak."""
    tag = structure[0]
    if tag == TENSOR:
        return Tensor(leaf(TensorType(structure[1], structure[2]), False))
    if tag == NUMBER:
        return Tensor(leaf(TensorType(structure[1], ()), True))
    if tag == CONSTANT:
        return Tensor(Expr(EMBEDDED, structure[1].type, HOST, structure[1].array()))
    if tag == VARIANT:
        return unflatten(structure[1], (Tensor(leaf(t, False)) for t in leaves(structure[1])))
    if tag == SESSION:
        return session
    if tag == STATIC:
        return structure[1].value
    items = [join(item, leaf, session) for item in structure[1 + (tag is dict) :]]
    if tag is dict:
        return dict(zip(structure[1], items, strict=True))
    return tag._make(items) if hasattr(tag, "_make") else tag(items)
