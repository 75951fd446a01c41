"""Values to and from what a shell has: text, JSON and files."""

import json
import math
import sys
import tokenize
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import tensord as td
from tensord.array.host import from_host
from tensord.array.variants import Value, flatten
from tensord.ir.dtypes import HostArray, as_dtype
from tensord.ir.types import Name, Type, leaves, spell
from tensord.remote.checkpoints import loading, saving


def type_of(value: Value) -> Type:
    return flatten(value, copy=False)[0]


def size_of(values: Iterable[Value]) -> int | None:
    """Their bytes, or None if there are strings among them, whose type doesn't tell."""
    tensors = [tensor for value in values for tensor in leaves(type_of(value))]
    return None if any(t.dtype == td.string for t in tensors) else sum(t.nbytes for t in tensors)


def describe(variables: Mapping[Name, Value]) -> list[dict[str, Any]]:
    return [
        {"name": spell(name), "type": str(type_of(value)), "bytes": size_of([value])}
        for name, value in variables.items()
    ]


# From the shell


def parse(text: str, name: Name, dtype: str | None) -> Value:
    """What `text` stands for: the contents of a file, or itself as JSON."""
    if text.endswith((".npy", ".safetensors")):
        stored = _read_npy(text) if text.endswith(".npy") else _read_one(text, name)
        return stored if dtype is None else td.astype(stored, as_dtype(dtype))
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        raise td.InvalidArgumentError(
            f"{text!r:.60} is neither JSON nor a .npy or .safetensors file"
        ) from None
    if dtype is None:
        return data
    tensor = td.Tensor(from_host(data, as_dtype(dtype)))
    if tensor.dtype != as_dtype(dtype):
        raise td.InvalidArgumentError(f"{dtype} cannot hold {text:.60}")
    return tensor


def _read_npy(path: str) -> HostArray:
    try:
        # Unlike `np.load`, this knows no other format, and so never unpickles.
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, OverflowError, tokenize.TokenError) as error:
        raise td.InvalidArgumentError(
            f"cannot load {path}: it is truncated, holds pickled objects, or is no .npy file "
            f"({error})"
        ) from None
    if array.dtype.kind == "V":
        raise td.InvalidArgumentError(
            f"cannot load {path}: its dtype is {array.dtype}; for bfloat16, which .npy lacks, "
            "save float32 and pass --dtype bfloat16"
        )
    return array


def _read_one(path: str, name: Name) -> Value:
    variables = loading.read(path)
    if len(variables) != 1 and name not in variables:
        raise td.InvalidArgumentError(
            f"{path} holds {len(variables)} variables, and none is named {name!r}; "
            "`tensord import` takes them all"
        )
    return variables.get(name, next(iter(variables.values())))


# To the shell


def write(path: Path, name: Name, value: Value) -> None:
    if path.suffix == ".safetensors":
        return saving.write(path, {name: value})
    if path.suffix != ".npy":
        raise td.InvalidArgumentError(f"cannot write {path}: name a .npy or .safetensors file")
    array = _for_npy(name, value)
    with saving.replacing(path) as file:
        return np.save(file, array, allow_pickle=False)


def _for_npy(name: Name, value: Value) -> HostArray:
    remedy = "which a .npy file cannot hold; name a .safetensors file"
    if not isinstance(value, td.Tensor):
        raise td.InvalidArgumentError(f"variable {name!r} is {type_of(value)}, {remedy}")
    array = value.numpy()
    if array.dtype == td.bfloat16:
        print("tensord: .npy lacks bfloat16, so the file has the same in float32", file=sys.stderr)
        return array.astype(td.float32)
    if array.dtype == td.string:
        if any(string.endswith(b"\0") for string in array.flat):
            raise td.InvalidArgumentError(f"{name!r} has a string that ends in NUL, {remedy}")
        return array.astype(bytes)
    return array


def as_text(fetched: Any) -> str:
    """Strings and keys appear as Python literals, so no control code gets through."""
    match fetched:
        case np.ndarray():
            array = fetched.astype(td.float32) if fetched.dtype == td.bfloat16 else fetched
            return np.array2string(array, separator=", ", floatmode="unique")
        case dict():
            return "{" + ", ".join(f"{k!r}: {as_text(v)}" for k, v in fetched.items()) + "}"
        case list():
            return "[" + ", ".join(map(as_text, fetched)) + "]"
        case tuple() | None:
            return "Optional(" + ", ".join(map(as_text, fetched or ())) + ")"
    return repr(fetched)


def as_json(fetched: Any) -> Any:
    match fetched:
        case np.ndarray():
            return as_json(fetched.tolist())
        case dict():
            return {spell(key): as_json(item) for key, item in fetched.items()}
        case list() | tuple() | None:
            return [*map(as_json, fetched or ())]
        case bytes():
            return fetched.decode(errors="surrogateescape")
        case complex():
            return as_json([fetched.real, fetched.imag])
        case float() if not math.isfinite(fetched):
            return json.dumps(fetched)  # JSON has no such numbers, so they go as text.
    return None if fetched is td.UNSET else fetched
