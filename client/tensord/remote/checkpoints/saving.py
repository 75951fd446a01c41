"""Writes a snapshot. The safetensors library wants every tensor in memory, so it is not used."""

import contextlib
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensord.array.manipulation import reshape
from tensord.array.tensor import Tensor
from tensord.array.variants import Optional, Value, flatten
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import Name, TensorType
from tensord.remote.channel import StrPath
from tensord.remote.checkpoints import layout

# The most that is fetched at once.
_BATCH_BYTES = 4 << 20
_BATCH_TENSORS = 512
# What a string costs in memory beside its contents.
_STRING_OVERHEAD = 64
_LENGTH_BYTES = 8


def write(path: StrPath, variables: Mapping[Name, Value]) -> None:
    """Writes lazy values, which must not change meanwhile."""
    flattened = {name: flatten(value) for name, value in variables.items()}
    entries = layout.lay_out({name: type_ for name, (type_, _) in flattened.items()})
    # Hugging Face's loaders refuse a file whose metadata names no format that they know.
    metadata = {"format": "pt", layout.MANIFEST: layout.encode_manifest(entries)}
    tensors = {
        key: Tensor(expr)
        for name, keys, _ in entries
        for key, expr in zip(keys, flattened[name][1], strict=True)
    }
    strings = [key for key, tensor in tensors.items() if tensor.dtype == dtypes.string]
    # With the widest first, each tensor is aligned for its dtype.
    numbers = [key for key, tensor in tensors.items() if tensor.dtype != dtypes.string]
    numbers.sort(key=lambda key: -tensors[key].dtype.itemsize)

    def header(string_bytes: Mapping[str, int]) -> bytes:
        types = {
            key: TensorType(tensors[key].dtype, tensors[key].shape) for key in numbers + strings
        }
        stored = {key: layout.stored_type(t, string_bytes.get(key, 0)) for key, t in types.items()}
        return _header(metadata, stored)

    # The size of strings is known only once they are written, so the header comes last.
    room = math.ceil(len(header(dict.fromkeys(strings, 2**64))) / 8) * 8
    with replacing(path) as file:
        file.seek(_LENGTH_BYTES + room)
        _write_numbers(file, [tensors[key] for key in numbers])
        string_bytes = {key: _write_strings(file, tensors[key]) for key in strings}
        file.seek(0)
        file.write(room.to_bytes(_LENGTH_BYTES, "little") + header(string_bytes).ljust(room))


def _header(metadata: Mapping[str, str], types: Mapping[str, TensorType]) -> bytes:
    header: dict[str, object] = {layout.METADATA: metadata}
    end = 0
    for key, type_ in types.items():
        start, end = end, end + type_.nbytes
        code = layout.CODES[type_.dtype]
        header[key] = {"dtype": code, "shape": type_.shape, "data_offsets": (start, end)}
    return json.dumps(header, separators=(",", ":")).encode()


def _write_numbers(file: BinaryIO, tensors: Iterable[Tensor]) -> None:
    for batch in _batches(piece for tensor in tensors for piece in _pieces(tensor)):
        file.writelines(array.ravel().view(np.uint8).data for array in Optional(*batch).numpy())


def _pieces(tensor: Tensor, outer: tuple[int, ...] = ()) -> Iterator[Tensor]:
    """`tensor[outer]` in row-major order, in parts that fit a batch."""
    shape = tensor.shape[len(outer) :]
    row_bytes = math.prod(shape[1:]) * tensor.dtype.itemsize
    if not outer and _nbytes(tensor) <= _BATCH_BYTES:
        yield tensor
    elif rows := _BATCH_BYTES // row_bytes:
        for start in range(0, shape[0], rows):
            yield tensor[*outer, start : start + rows]
    else:
        for row in range(shape[0]):
            yield from _pieces(tensor, (*outer, row))


def _batches(pieces: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    size = 0
    for piece in pieces:
        if size + _nbytes(piece) > _BATCH_BYTES or len(batch) == _BATCH_TENSORS:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += _nbytes(piece)
    if batch:
        yield batch


def _nbytes(tensor: Tensor) -> int:
    return tensor.size * tensor.dtype.itemsize


def _write_strings(file: BinaryIO, tensor: Tensor) -> int:
    """Writes all their lengths, then all their bytes, and returns the size of both."""
    start = file.tell()
    end = start + _LENGTH_BYTES * tensor.size
    done, count = 0, 1
    while done < tensor.size:
        strings = reshape(tensor, (-1,))[done : done + count].numpy().tolist()
        lengths = np.array([*map(len, strings)], dtypes.uint64)
        file.seek(start + _LENGTH_BYTES * done)
        file.write(lengths.data)
        file.seek(end)
        file.writelines(strings)
        done, end = done + len(strings), file.tell()
        # The type doesn't tell how long strings are, so go by the last ones, and grow warily.
        fitting = _BATCH_BYTES // (int(lengths.mean()) + _STRING_OVERHEAD)
        count = max(1, min(4 * count, fitting))
    return end - start


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, durably, if the block ends without an error."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InvalidArgumentError(f"cannot write {path}: it is not a regular file")
    partial = target.with_name(f".tensord-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
