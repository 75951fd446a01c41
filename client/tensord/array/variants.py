"""Variants: lists, optionals, dicts and unset slots.

A variant is an immutable tree of tensors whose structure is known without a call. Ops on variants
expand leaf by leaf here, so no kernel ever sees one.
"""

import asyncio
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias

from tensord.array import creation, manipulation
from tensord.array.expr import CURRENT, READ, Expr, common_device
from tensord.array.promotion import cast, result_dtype
from tensord.array.tensor import Tensor, as_expr
from tensord.ir import dtypes
from tensord.ir.dtypes import BY_NAME, DEFAULTS, KINDS, NAMES, DType, HostArray, as_dtype
from tensord.ir.errors import InvalidArgumentError, OutOfBoundsError, StaleError
from tensord.ir.types import (
    MAX_NESTING,
    UNSET_TYPE,
    Name,
    TensorType,
    Type,
    VariantType,
    leaves,
    list_type,
)

# A tensor, a variant, or host data that makes one.
Value: TypeAlias = Any

# Copying this many references to items costs about as much as visiting one.
_COPIES_A_VISIT = 32


class Variant:
    """What all variants can do."""

    # Above a Tensor's, so that tensors and arrays leave `x + variant` to us.
    __array_priority__ = 2000

    def numpy(self) -> Any:
        """Fetches every tensor in one step: as a list, a tuple or None, a dict, or UNSET."""
        type_, exprs = flatten(self)
        device = common_device(exprs)
        try:
            return to_host(type_, iter(fetch(exprs)))
        except StaleError:
            name = exprs[0].source[0] if exprs[0].op is READ else ""
            if any(e.op is not READ or e.source != (name, type_, i) for i, e in enumerate(exprs)):
                raise
        # A plain read gives the variable as it is now, even if its structure has changed.
        return device.read_now(name).numpy()

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.to_thread(self.numpy).__await__()

    @property
    def is_materialized(self) -> bool:
        return not any(expr.is_pending for expr in flatten(self)[1])

    def concrete(self) -> Self:
        """Computes it. Later traces embed it, and the copy that is returned, as constants."""
        return self._computed(Tensor.concrete)

    def concrete_input(self) -> Self:
        """Computes it. Later traces take it, and the copy that is returned, as inputs."""
        return self._computed(Tensor.concrete_input)

    def _computed(self, convert: Callable[[Tensor], Tensor]) -> Self:
        type_, exprs = flatten(self)
        if pending := [expr for expr in exprs if expr.is_pending]:
            common_device(pending).compute(pending)
        computed: Self = unflatten(type_, (convert(Tensor(expr)) for expr in exprs))
        self._take_items_of(computed)
        return computed

    def _take_items_of(self, equal: Self) -> None:
        """Changes the form in which it holds its tensors, but not their values."""

    def __add__(self, other: Value) -> Value:
        return add_n([self, other])

    def __radd__(self, other: Value) -> Value:
        return add_n([other, self])


class Unset(Variant):
    """An empty slot. It adds as zero."""

    def __repr__(self) -> str:
        return "UNSET"

    def __reduce__(self) -> str:
        return "UNSET"


UNSET = Unset()


class _Items(Variant):
    """A variant with numbered items."""

    _items: tuple[Value, ...]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Value:
        item = self._items[self._position(index)]
        # A new Tensor each time, since `+=` rebinds the one that it is given.
        return Tensor(item._expr, item._variable) if isinstance(item, Tensor) else item

    def __setitem__(self, index: int, item: Value) -> NoReturn:
        raise InvalidArgumentError(
            "a variant is a value, so its items cannot change; a list's .set(index, item) "
            "returns a new list"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        # Without this, NumPy would take it for a sequence and fetch its items one by one.
        raise InvalidArgumentError(f"{flatten(self)[0]} is no tensor; use an item, or .stack()")

    def _take_items_of(self, equal: Self) -> None:
        self._items = equal._items

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise OutOfBoundsError(f"index {index} is out of bounds for length {len(self)}")
        return operator.index(index) % len(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({flatten(self)[0]})"


class TensorList(_Items):
    """A list of values whose tensors share a dtype. Their shapes may differ."""

    def __init__(self, items: Iterable[Value] = (), dtype: Any = None) -> None:
        items = list(items)
        if dtype is None:
            dtype = next((x.dtype for x in items if getattr(x, "dtype", None) is not None), None)
        if dtype is None and (numbers := [x for x in items if type(x) in DEFAULTS]):
            dtype = result_dtype(numbers)
        self._items, self._dtype = (), "" if dtype is None else NAMES[as_dtype(dtype)]
        self._items = tuple(self._admit(item) for item in items)

    def _admit(self, item: Value) -> Value:
        type_, exprs = flatten(item, self._dtype and TensorType(BY_NAME[self._dtype], ()))
        self._dtype = list_type((type_,), self._dtype).dtype
        return unflatten(type_, map(Tensor, exprs))

    def _spliced(self, start: int, stop: int, item: Value) -> "TensorList":
        CURRENT.get().note_items(len(self) / _COPIES_A_VISIT)
        result = TensorList((), self.dtype)
        result._items = (*self._items[:start], result._admit(item), *self._items[stop:])
        return result

    @property
    def dtype(self) -> DType | None:
        """None until it is given or the list holds a tensor."""
        return BY_NAME.get(self._dtype)

    def set(self, index: int, item: Value) -> "TensorList":
        """A new list with one item replaced."""
        position = self._position(index)
        return self._spliced(position, position + 1, item)

    def append(self, item: Value) -> "TensorList":
        """A new list with one more item."""
        return self._spliced(len(self), len(self), item)

    def stack(self) -> Tensor:
        """The items along a new first axis, with zeros for unset slots."""
        CURRENT.get().note_items(len(self))
        rows = [
            TensorList(item, self.dtype).stack() if isinstance(item, TensorList) else item
            for item in self._items
        ]
        present = [row for row in rows if row is not UNSET]
        if not all(isinstance(row, Tensor) for row in present):
            raise InvalidArgumentError(f"stack: cannot stack {flatten(self)[0]}")
        if not present:
            if self.dtype is None:
                raise InvalidArgumentError("stack: a list with no tensor needs a dtype")
            return creation.zeros(len(rows), dtype=self.dtype)
        blank = zeros_like(present[0]) if len(present) < len(rows) else None
        return manipulation.stack([blank if row is UNSET else row for row in rows])


class Optional(_Items):
    """Some values, or with no arguments, none."""

    def __init__(self, *values: Value) -> None:
        self._items = tuple(unflatten(t, map(Tensor, exprs)) for t, exprs in map(flatten, values))

    @property
    def has_value(self) -> bool:
        return bool(self._items)


class TensorDict(Variant, dict[Name, Value]):
    """A dict of values. It is read-only, so that a write meant for a variable is never lost."""

    def __getitem__(self, key: Name) -> Value:
        item = super().__getitem__(key)
        return Tensor(item._expr, item._variable) if isinstance(item, Tensor) else item

    # A dict's own methods, and `{**d}` unless `__iter__` is overridden, bypass `__getitem__`.
    def __iter__(self) -> Iterator[Name]:
        return super().__iter__()

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorDict, (dict(self),)

    def _take_items_of(self, equal: Self) -> None:
        dict.update(self, equal)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(
            "this dict is a value, so changing it would not change a variable; "
            "write s[name] = {**s[name], key: value}"
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    update = setdefault = pop = popitem = clear = _refuse


def flatten(value: Value, like: Any = None, *, copy: bool = True) -> tuple[Type, list[Expr]]:
    """A value's type and tensors. Python numbers take their dtype from the type `like`."""
    exprs: list[Expr] = []
    return _flatten_into(exprs, value, like, copy, 0), exprs


def _flatten_into(exprs: list[Expr], item: Value, like: Any, copy: bool, depth: int) -> Type:
    if depth > MAX_NESTING:
        raise InvalidArgumentError(f"a value may nest at most {MAX_NESTING} deep")
    if item is UNSET:
        return UNSET_TYPE
    if isinstance(item, _Items):
        CURRENT.get().note_items(len(item))
        items = tuple([_flatten_into(exprs, inner, None, copy, depth + 1) for inner in item._items])
        if isinstance(item, TensorList):
            return VariantType("list", items, dtype=item._dtype)
        return VariantType("optional", items)
    if isinstance(item, dict):
        CURRENT.get().note_items(len(item))
        is_variant = isinstance(like, VariantType)
        known = dict(zip(like.keys, like.items, strict=False)) if is_variant else {}
        types = [_flatten_into(exprs, v, known.get(k), copy, depth + 1) for k, v in item.items()]
        return VariantType("dict", tuple(types), tuple(map(as_name, item)))
    dtype = like.dtype if isinstance(like, TensorType) else None
    expr = as_expr(item, dtype, copy=copy)
    if expr.weak and dtype is not None and dtypes.holds_kind(dtype, expr.type.dtype):
        expr = cast(expr, dtype)
    exprs.append(expr)
    return expr.type


def as_name(name: Any) -> Name:
    """A variable's name or a dict's key: a string, or an integer id."""
    if isinstance(name, str):
        return str(name)
    if hasattr(name, "__index__") and not isinstance(name, bool | Tensor):
        return operator.index(name)
    raise InvalidArgumentError(f"a name is a string or an integer, not {name!r:.60}")


def unflatten(type_: Type, tensors: Iterator[Tensor]) -> Value:
    if isinstance(type_, TensorType):
        return next(tensors)
    if type_.kind == "unset":
        return UNSET
    items = tuple([unflatten(item, tensors) for item in type_.items])
    if type_.kind == "dict":
        return TensorDict(zip(type_.keys, items, strict=True))
    result = TensorList((), type_.dtype or None) if type_.kind == "list" else Optional()
    result._items = items
    return result


def to_host(type_: Type, arrays: Iterator[HostArray]) -> Any:
    if isinstance(type_, TensorType):
        return next(arrays)
    items = [to_host(item, arrays) for item in type_.items]
    if type_.kind == "dict":
        return dict(zip(type_.keys, items, strict=True))
    return {"list": items, "optional": tuple(items) or None, "unset": UNSET}[type_.kind]


def fetch(exprs: Sequence[Expr]) -> list[HostArray]:
    """The values of expressions, with no call if the host has them all."""
    if all(expr.data is not None for expr in exprs):
        return [Tensor(expr).numpy() for expr in exprs]
    return common_device(exprs).fetch(exprs)


def zeros_like(x: Value, /, *, dtype: Any = None, device: Any = None) -> Value:
    """Zeros of the same type. In a variant, unset slots stay unset."""
    type_, exprs = flatten(x, copy=False)
    zeros = (creation.fill_like("zeros_like", Tensor(e), False, dtype, device) for e in exprs)
    if dtype is not None and isinstance(type_, VariantType):
        raise InvalidArgumentError(f"zeros_like: cannot change the dtype of {type_}")
    return unflatten(type_, zeros)


def add_n(values: Iterable[Value], /) -> Value:
    """Adds values of one type, with no broadcasting or promotion. Unset adds as zero."""
    flattened = [flatten(value) for value in values]
    if not flattened:
        raise InvalidArgumentError("add_n: needs at least one value")
    total: Value = UNSET
    for type_, exprs in flattened:
        for leaf in leaves(type_):
            if KINDS[leaf.dtype] in "bs":
                raise InvalidArgumentError(f"add_n: cannot add {NAMES[leaf.dtype]} tensors")
        total = _add(total, unflatten(type_, map(Tensor, exprs)))
    return total


def _add(a: Value, b: Value) -> Value:
    if a is UNSET or b is UNSET:
        return b if a is UNSET else a
    if type(a) is type(b):
        if isinstance(a, Tensor) and a._expr.type == b._expr.type:
            return a + b
        if isinstance(a, TensorDict) and a.keys() == b.keys():
            return TensorDict({key: _add(a[key], b[key]) for key in a})
        if isinstance(a, Optional) and len(a) == len(b):
            return Optional(*map(_add, a, b))
        if isinstance(a, TensorList):
            if len(a) != len(b):
                raise _mismatch(a, b, f": lengths {len(a)} and {len(b)}")
            if a._dtype and b._dtype and a._dtype != b._dtype:
                raise _mismatch(a, b, f": dtypes {a._dtype} and {b._dtype}")
            return TensorList(map(_add, a, b), a._dtype or b._dtype or None)
    raise _mismatch(a, b)


def _mismatch(a: Value, b: Value, why: str = "") -> InvalidArgumentError:
    return InvalidArgumentError(f"add_n: cannot add {flatten(a)[0]} and {flatten(b)[0]}{why}")
