"""Tensors, variants and their types. Decoding trusts nothing."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensord.ir import dtypes
from tensord.ir.constant import from_bytes
from tensord.ir.dtypes import KINDS, NAMES, HostArray, as_dtype
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import (
    MAX_NESTING,
    UNSET_TYPE,
    Name,
    Shape,
    TensorType,
    Type,
    VariantType,
    checked_shape,
    list_type,
    parse_name,
    spell,
)
from tensord.v1 import runtime_pb2 as pb

_SHAPE_FIELD = pb.Tensor.SHAPE_FIELD_NUMBER
# The kinds of dtype that each list of a Tensor can fill.
_LISTS = {"floats": "fc", "ints": "iuf", "uints": "iuf", "bools": "b", "strings": "s"}


def as_numbers(array: HostArray) -> dict[str, Any]:
    kind, flat = KINDS[array.dtype], array.ravel()
    if kind in "fc":
        wide = flat.astype(dtypes.complex128 if kind == "c" else dtypes.float64)
        return {"floats": wide.view(dtypes.float64).tolist()}
    field = {"b": "bools", "s": "strings"}.get(kind, "ints")
    return {"uints" if array.dtype == dtypes.uint64 else field: flat.tolist()}


def encode_tensor(type_: TensorType, **elements: Any) -> pb.Tensor:
    return pb.Tensor(dtype=NAMES[type_.dtype], shape=type_.shape, **elements)


def fill_tensor(tensor: pb.Tensor, type_: TensorType, elements: dict[str, Any]) -> None:
    """`encode_tensor` in place, for `data` or `attachment`, which spares a copy."""
    tensor.dtype = NAMES[type_.dtype]
    tensor.shape.extend(type_.shape)
    for field, content in elements.items():
        setattr(tensor, field, content)


def encode_value(type_: Type, elements: Iterator[dict[str, Any]] | None = None) -> pb.Value:
    """A value with `elements` for each of its tensors in turn, or without them, a type."""
    if isinstance(type_, TensorType):
        return pb.Value(tensor=encode_tensor(type_, **(next(elements) if elements else {})))
    items = [encode_value(item, elements) for item in type_.items]
    match type_.kind:
        case "list":
            return pb.Value(list=pb.Value.List(items=items, dtype=type_.dtype))
        case "optional":
            return pb.Value(optional=pb.Value.Optional(items=items))
        case "dict":
            pairs = zip(map(spell, type_.keys), items, strict=True)
            entries = [pb.Variable(name=key, value=item) for key, item in pairs]
            return pb.Value(dict=pb.Value.Dict(entries=entries))
        case "unset":
            return pb.Value(unset=pb.Value.Unset())


def encode_types(types: dict[Name, Type]) -> list[pb.Variable]:
    return [pb.Variable(name=spell(name), value=encode_value(t)) for name, t in types.items()]


def decode_type(value: pb.Value) -> Type:
    return _decode_type(value, [], 0)


def decode_types(variables: Sequence[pb.Variable]) -> dict[Name, Type]:
    return _by_name(variables, (decode_type(variable.value) for variable in variables))


def decode_value(
    value: pb.Value, attachments: Sequence[HostArray] = ()
) -> tuple[Type, list[HostArray]]:
    tensors: list[pb.Tensor] = []
    type_ = _decode_type(value, tensors, 0)
    return type_, [decode_tensor(tensor, attachments) for tensor in tensors]


def _decode_type(value: pb.Value, tensors: list[pb.Tensor], depth: int) -> Type:
    if depth > MAX_NESTING:
        raise InvalidArgumentError(f"a value may nest at most {MAX_NESTING} deep")
    match value.WhichOneof("kind"):
        case "tensor":
            tensors.append(value.tensor)
            return decode_tensor_type(value.tensor)
        case "list":
            items = tuple([_decode_type(item, tensors, depth + 1) for item in value.list.items])
            return list_type(items, value.list.dtype and NAMES[as_dtype(value.list.dtype)])
        case "optional":
            items = tuple([_decode_type(v, tensors, depth + 1) for v in value.optional.items])
            return VariantType("optional", items)
        case "dict":
            entries = value.dict.entries
            found = _by_name(entries, [_decode_type(e.value, tensors, depth + 1) for e in entries])
            return VariantType("dict", tuple(found.values()), tuple(found))
        case "unset":
            return UNSET_TYPE
    raise InvalidArgumentError("a value must be a tensor, list, optional, dict or unset")


def _by_name(variables: Sequence[pb.Variable], types: Iterable[Type]) -> dict[Name, Type]:
    found: dict[Name, Type] = {}
    for variable, type_ in zip(variables, types, strict=True):
        if (name := parse_name(variable.name)) in found:
            raise InvalidArgumentError(f"the name {name!r:.60} is given twice")
        found[name] = type_
    return found


def decode_tensor_type(tensor: pb.Tensor) -> TensorType:
    return _tensor_type(tensor.dtype, tuple(tensor.shape))


@functools.lru_cache(maxsize=1024)
def _tensor_type(dtype: str, shape: Shape) -> TensorType:
    return TensorType(as_dtype(dtype), checked_shape(shape))


def decode_tensor(tensor: pb.Tensor, attachments: Sequence[HostArray] = ()) -> HostArray:
    type_ = decode_tensor_type(tensor)
    # Fields come in the order of their numbers, so the elements are last.
    *others, (field, content) = tensor.ListFields()
    if others and others[-1][0].number > _SHAPE_FIELD:
        both = f"{others[-1][0].name} and {field.name}"
        raise InvalidArgumentError(f"{type_} has its elements in both {both}")
    if field.name in _LISTS:
        return _from_list(type_, field.name, list(content))
    if field.name == "attachment":
        return from_bytes(type_, attachment(attachments, content))
    return from_bytes(type_, content if field.name == "data" else b"")


def decode_elements(
    types: Sequence[TensorType], inline: Sequence[bytes], attachments: Sequence[HostArray]
) -> list[HostArray]:
    """The tensors of a call's arguments or results."""
    if len(inline) != len(types):
        raise InvalidArgumentError(f"expected {len(types)} tensors, but {len(inline)} were given")
    if not attachments:
        return [*map(from_bytes, types, inline)]
    rest = iter(attachments)
    return [
        from_bytes(type_, data if data or not type_.size else next(rest, b""))
        for type_, data in zip(types, inline, strict=True)
    ]


def attachment(attachments: Sequence[HostArray], index: int) -> HostArray:
    if index >= len(attachments):
        raise InvalidArgumentError(f"attachment {index} is used, but {len(attachments)} were sent")
    return attachments[index]


def _from_list(type_: TensorType, field: str, items: list[Any]) -> HostArray:
    kind = KINDS[type_.dtype]
    if kind not in _LISTS[field]:
        fitting = next(name for name, kinds in _LISTS.items() if kind in kinds)
        raise InvalidArgumentError(f"{type_} takes `{fitting}` or `data`, not `{field}`")
    if len(items) != (expected := type_.size * (2 if kind == "c" else 1)):
        raise InvalidArgumentError(f"{type_} takes {expected} {field}, but {len(items)} were given")
    if kind in "fc":
        wide = np.array(items, dtypes.float64).view(dtypes.complex128 if kind == "c" else float)
        with np.errstate(over="ignore"):
            return wide.astype(type_.dtype).reshape(type_.shape)
    try:
        return np.array(items, type_.dtype).reshape(type_.shape)
    except OverflowError:
        low, high = dtypes.integer_range(type_.dtype)
        bad = next(item for item in items if not low <= item <= high)
        raise InvalidArgumentError(f"{bad} is out of range for {NAMES[type_.dtype]}") from None
