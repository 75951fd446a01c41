"""The types of values: a tensor, or a variant, which is a tree of tensors.

A variant's structure is part of its type, so a value is always a type and a flat list of tensors.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from tensord.ir.dtypes import NAMES, DType, uint8
from tensord.ir.errors import InvalidArgumentError

Shape: TypeAlias = tuple[int, ...]
Name: TypeAlias = str | int

MAX_RANK = 32
MAX_NESTING = 16


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def footprint(self) -> int:
        """Its bytes, with an empty axis counted as 1, since huge empty arrays fail too."""
        return math.prod(filter(None, self.shape)) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{NAMES[self.dtype]}{list(self.shape)}"


class TupleType(TensorType):
    """The several results of one node, which only the op `item` takes.

    To whatever only weighs values, it is a tensor of as many bytes as its items have.
    """

    items: tuple[TensorType, ...]

    def __new__(cls, items: Iterable[TensorType]) -> "TupleType":
        items = tuple(items)
        self = super().__new__(cls, uint8, (sum(item.footprint for item in items),))
        self.items = items
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TupleType) and self.items == other.items

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.items)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))})"


class VariantType(NamedTuple):
    kind: Literal["list", "optional", "dict", "unset"]
    items: "tuple[Type, ...]" = ()
    keys: tuple[Name, ...] = ()
    # The name of a list's dtype, or "" while it is unknown.
    dtype: str = ""

    def __str__(self) -> str:
        if self.kind == "unset":
            return "unset"
        labels = [f"{key!r}: " for key in self.keys[:8]] or [""] * 8
        shown = [f"{label}{item}" for label, item in zip(labels, self.items, strict=False)]
        if len(self.items) > len(shown):
            shown.append(f"... {len(self.items)} in all")
        return f"{self.kind}({', '.join(shown)})"


Type: TypeAlias = TensorType | VariantType

UNSET_TYPE = VariantType("unset")


def checked_shape(shape: object) -> Shape:
    """Returns `shape` if it is one, and raises if not."""
    if not (isinstance(shape, tuple) and all(type(n) is int and 0 <= n < 2**63 for n in shape)):
        raise InvalidArgumentError(
            f"a shape is a tuple of non-negative integers, not {shape!r:.99}"
        )
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"rank {len(shape)} is above the limit of {MAX_RANK}")
    return shape


def list_type(items: tuple[Type, ...], dtype: str = "") -> VariantType:
    """The type of a list, whose tensors must share a dtype, those of nested lists included."""
    for item in items:
        found = NAMES[item.dtype] if isinstance(item, TensorType) else item.dtype
        if found and dtype and found != dtype:
            raise InvalidArgumentError(f"a list of {dtype} cannot hold {item}")
        dtype = dtype or found
    return VariantType("list", items, dtype=dtype)


def leaves(type_: Type) -> Iterator[TensorType]:
    if isinstance(type_, TensorType):
        yield type_
    else:
        for item in type_.items:
            yield from leaves(item)


def named_leaves(type_: Type, name: str, separator: str) -> Iterator[tuple[str, TensorType]]:
    """Each tensor with its path of keys and positions."""
    if isinstance(type_, TensorType):
        yield name, type_
        return
    for key, item in zip(type_.keys or range(len(type_.items)), type_.items, strict=True):
        yield from named_leaves(item, f"{name}{separator}{key}" if name else str(key), separator)


def check_assignable(name: Name, old: Type, new: Type) -> None:
    """Raises unless a variable of type `old` may take a value of type `new`."""
    if old == new or UNSET_TYPE in (old, new):
        return
    was, now = _family(old), _family(new)
    # A list whose dtype is still unknown goes with any list.
    if not (was.startswith(now) or now.startswith(was)):
        raise InvalidArgumentError(
            f"variable {name!r} is {was}, but the value is {now}; use astype, or del it first"
        )
    if isinstance(old, VariantType) and isinstance(new, VariantType) and old.kind != "list":
        before = dict(zip(old.keys or range(len(old.items)), old.items, strict=True))
        for key, item in zip(new.keys or range(len(new.items)), new.items, strict=True):
            check_assignable(f"{name}.{key}", before.get(key, item), item)


def _family(type_: Type) -> str:
    if isinstance(type_, TensorType):
        return NAMES[type_.dtype]
    return f"list of {type_.dtype}" if type_.dtype else type_.kind


def spell(name: Name) -> str:
    """A variable's name as text, such that the id 7 and the texts "7" and "#7" stay distinct."""
    if isinstance(name, int):
        return f"#{name}"
    return f"#{name}" if name.startswith("#") else name


def parse_name(text: str) -> Name:
    """The inverse of `spell`."""
    if not text.startswith("#"):
        return text
    if text.startswith("##"):
        return text[1:]
    try:
        return int(text[1:])
    except ValueError:
        raise InvalidArgumentError(
            f"{text!r:.60} is no integer id; a name that starts with '#' must double it"
        ) from None
