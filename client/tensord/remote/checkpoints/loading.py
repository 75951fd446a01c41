"""Reads a checkpoint as values that view its files, so that only sending them touches the data."""

import json
import os
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors

from tensord.array.expr import HOST, value
from tensord.array.host import from_host
from tensord.array.tensor import Tensor
from tensord.array.variants import Value, unflatten
from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import Name, TensorType, leaves
from tensord.remote.channel import StrPath
from tensord.remote.checkpoints import layout
from tensord.wire.framing import MappedFile


def read(path: StrPath) -> dict[Name, Value]:
    """The variables of a file, an index of shards, or a folder. They serve only to be assigned."""
    found = _checkpoint_in(Path(path)) if Path(path).is_dir() else Path(path)
    return _read_shards(found) if found.suffix == ".json" else _read_file(found)


def _refusal(path: Path, why: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"cannot load {path}: {why}")


def _checkpoint_in(folder: Path) -> Path:
    found = sorted(folder.glob("*.safetensors.index.json")) or sorted(folder.glob("*.safetensors"))
    if not found:
        raise _refusal(folder, "it has no .safetensors file or index of them")
    if len(found) > 1:
        raise _refusal(folder, f"it has both {found[0].name} and {found[1].name}; name one file")
    if found[0].match("*-[0-9]*-of-[0-9]*.safetensors"):
        raise _refusal(folder, f"it has the shard {found[0].name}, but no index")
    return found[0]


def _read_shards(index: Path) -> dict[Name, Value]:
    weight_map = _weight_map(index)
    variables: dict[Name, Value] = {}
    homes: dict[Name, str] = {}
    for shard in dict.fromkeys(weight_map.values()):
        # Links are followed all the same: Hugging Face's cache is made of them.
        if PurePath(shard).anchor or ".." in PurePath(shard).parts:
            raise _refusal(index, f"the shard {shard!r} lies outside its folder")
        if not (index.parent / shard).is_file():
            raise _refusal(index, f"the shard {shard!r} is missing")
        for name, variable in _read_file(index.parent / shard).items():
            if name in homes:
                raise _refusal(index, f"{name!r} is in both {homes[name]!r} and {shard!r}")
            variables[name], homes[name] = variable, shard
    for name, shard in weight_map.items():
        if homes.get(name) != shard:
            raise _refusal(index, f"{name!r} is not in its shard {shard!r}")
    return variables


def _weight_map(index: Path) -> dict[str, str]:
    try:
        content = json.loads(index.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _refusal(index, f"it is not JSON ({error})") from None
    match content:
        case {"weight_map": dict(shards)} if all(isinstance(s, str) for s in shards.values()):
            return shards
    raise _refusal(index, "it has no 'weight_map' from tensors to file names")


def _read_file(path: Path) -> dict[Name, Value]:
    try:
        return _variables(*_map(path))
    except safetensors.SafetensorError as error:
        raise _refusal(path, f"it is truncated, or no safetensors file ({error})") from None
    except ValueError as error:
        raise _refusal(path, error) from None


def _map(path: Path) -> tuple[dict[str, HostArray], dict[str, str]]:
    """A file's tensors and metadata."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError("it is not a regular file")
    while True:
        with path.open("rb") as file, safetensors.safe_open(path, "numpy") as parsed:
            # A save may have replaced the file between the two.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                types = {key: _type_of(key, parsed.get_slice(key)) for key in parsed.offset_keys()}
                return _views(MappedFile.of(file), types), parsed.metadata() or {}


def _type_of(key: str, described: Any) -> TensorType:
    if (code := described.get_dtype()) not in layout.BY_CODE:
        raise InvalidArgumentError(
            f"{key!r} has the dtype {code}, which tensord lacks; convert it to bfloat16 or wider"
        )
    return TensorType(layout.BY_CODE[code], tuple(described.get_shape()))


def _views(mapped: MappedFile, types: Mapping[str, TensorType]) -> dict[str, HostArray]:
    # The library has checked that the tensors fill the end of the file, with no gaps.
    offset = len(mapped) - sum(type_.nbytes for type_ in types.values())
    views = {}
    for key, type_ in types.items():
        views[key] = np.ndarray(type_.shape, type_.dtype, mapped, offset)
        offset += type_.nbytes
    return views


def _variables(arrays: dict[str, HostArray], metadata: Mapping[str, str]) -> dict[Name, Value]:
    def take(key: str) -> HostArray:
        if key not in arrays:
            raise layout.damaged(f"the tensor {key!r} is missing, or is used twice")
        return arrays.pop(key)

    variables: dict[Name, Value] = {}

    def add(name: Name, variable: Value) -> None:
        if name in variables:
            raise layout.damaged(f"there are two variables named {name!r}")
        variables[name] = variable

    manifest = metadata.get(layout.MANIFEST)
    for name, keys, type_ in [] if manifest is None else layout.decode_manifest(manifest):
        stored = [*map(take, keys)]
        add(name, unflatten(type_, map(_tensor, leaves(type_), stored)) if type_ else stored[0])
    for key, array in arrays.items():
        add(key, array)
    return variables


def _tensor(type_: TensorType, stored: HostArray) -> Tensor:
    found = TensorType(stored.dtype, stored.shape)
    if found != layout.stored_type(type_, found.nbytes if type_.size else 0) or (
        found.nbytes < type_.nbytes
    ):
        raise layout.damaged(f"{type_} cannot be stored as {found}")
    if type_.dtype == dtypes.string:
        # These bytes are the strings as the wire carries them. The server checks and parses them.
        return Tensor(value(type_, HOST, stored))
    return Tensor(from_host(stored.view(type_.dtype).reshape(type_.shape), copy=False))
