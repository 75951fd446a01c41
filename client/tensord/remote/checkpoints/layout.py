"""How variables lie in a safetensors file.

A plain tensor lies under its own name, where any other program expects it. The tensors of all else
lie under made-up keys. A manifest in the metadata lists the variables in order, with their keys,
and nothing is ever inferred from the look of a key.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf import json_format

from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import Name, TensorType, Type, leaves, parse_name, spell
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.values import decode_types, encode_value

CODES = {
    dtypes.bool_: "BOOL",
    dtypes.int8: "I8",
    dtypes.int16: "I16",
    dtypes.int32: "I32",
    dtypes.int64: "I64",
    dtypes.uint8: "U8",
    dtypes.uint16: "U16",
    dtypes.uint32: "U32",
    dtypes.uint64: "U64",
    dtypes.float16: "F16",
    dtypes.bfloat16: "BF16",
    dtypes.float32: "F32",
    dtypes.float64: "F64",
    dtypes.complex64: "C64",
}
BY_CODE = {code: dtype for dtype, code in CODES.items()}

METADATA = "__metadata__"
MANIFEST = "tensord"
_VERSION = 1


class Entry(NamedTuple):
    """A variable in the manifest."""

    name: Name
    # Where each of its tensors lies.
    keys: Sequence[str]
    # None for a plain tensor, which the file describes well enough.
    type: Type | None = None


def stored_type(type_: TensorType, string_bytes: int) -> TensorType:
    """The same bytes as a type that safetensors has. Only for strings does their number matter."""
    if type_.dtype == dtypes.string:
        return TensorType(dtypes.uint8, (string_bytes,))
    if type_.dtype == dtypes.complex128:
        return TensorType(dtypes.float64, (*type_.shape, 2))
    return type_


def lay_out(types: Mapping[Name, Type]) -> list[Entry]:
    plain = {name for name, type_ in types.items() if _is_plain(name, type_)}
    taken = {METADATA, *plain}

    def claim(key: str) -> str:
        while key in taken:
            key += "~"
        taken.add(key)
        return key

    return [
        Entry(name, [str(name)])
        if name in plain
        else Entry(name, [*map(claim, _paths(spell(name), type_))], type_)
        for name, type_ in types.items()
    ]


def _is_plain(name: Name, type_: Type) -> bool:
    is_key = isinstance(name, str) and name != METADATA
    return is_key and isinstance(type_, TensorType) and type_.dtype in CODES


def _paths(root: str, type_: Type) -> Iterator[str]:
    """Names for a value's tensors, in the style of PyTorch's state dicts."""
    if isinstance(type_, TensorType):
        yield root
    else:
        for label, item in zip(type_.keys or range(len(type_.items)), type_.items, strict=True):
            yield from _paths(f"{root}.{label}", item)


def encode_manifest(entries: Sequence[Entry]) -> str:
    variables = [
        {"name": spell(name), "keys": keys}
        | ({"type": json_format.MessageToDict(encode_value(type_))} if type_ else {})
        for name, keys, type_ in entries
    ]
    return json.dumps({"version": _VERSION, "variables": variables}, separators=(",", ":"))


def decode_manifest(text: str) -> list[Entry]:
    try:
        manifest = json.loads(text)
        if (version := manifest["version"]) == _VERSION:
            return [*map(_decode_entry, manifest["variables"])]
    except (ValueError, LookupError, TypeError, RecursionError, json_format.ParseError) as error:
        raise damaged(f"{error!r:.200}") from None
    raise InvalidArgumentError(
        f"its layout has version {version!r:.20}, but this tensord reads only {_VERSION}"
    )


def _decode_entry(entry: Any) -> Entry:
    variable, keys, type_ = pb.Variable(name=entry["name"]), entry["keys"], None
    if "type" in entry:
        json_format.ParseDict(entry["type"], variable.value)
        (type_,) = decode_types([variable]).values()
    count = len([*leaves(type_)]) if type_ else 1
    if not isinstance(keys, list) or [*map(type, keys)] != [str] * count:
        raise ValueError(f"{variable.name!r} needs {count} keys")
    return Entry(parse_name(variable.name), keys, type_)


def damaged(why: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"its {MANIFEST!r} metadata is damaged: {why}")
