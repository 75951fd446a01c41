"""Executables kept across restarts.

An entry is native code, and loading it runs a pickle, so the folder must be the server's alone.
"""

import contextlib
import hashlib
import logging
import os
import pickle
import tempfile
import threading
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import serialize_executable

import tensord.ir

_log = logging.getLogger(__name__)
_DIGEST_BYTES = 32


class DiskCache:
    def __init__(self, folder: Path, max_bytes: int = 1 << 30) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        self._folder, self._max_bytes = folder, max_bytes
        self._salt = _build_digest()
        self._lock = threading.Lock()
        self._bytes = sum(path.stat().st_size for path in folder.iterdir())

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(self._salt + key.encode()).hexdigest()

    def load(self, key: str, device: Any) -> jax.stages.Compiled | None:
        """None if the entry is missing or damaged."""
        path = self._path(key)
        try:
            content = path.read_bytes()
            digest, body = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
            if digest != _checksum(path, body):
                raise ValueError("its checksum is wrong")
            path.touch()
            serialized, in_tree, out_tree = pickle.loads(body)
            loaded: jax.stages.Compiled = serialize_executable.deserialize_and_load(
                serialized, in_tree, out_tree, device.client, [device]
            )
            return loaded
        except FileNotFoundError:
            return None
        except Exception as error:
            _log.warning("ignoring the damaged cache entry %s: %s", path.name, error)
            return None

    def save(self, key: str, executable: jax.stages.Compiled) -> None:
        """A failure costs only a compile later, so it is logged and not raised."""
        path = self._path(key)
        try:
            body = pickle.dumps(serialize_executable.serialize(executable))
            with self._lock:
                self._make_room(len(body))
                with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                    file.write(_checksum(path, body) + body)
                os.replace(file.name, path)
        except Exception as error:
            _log.warning("cannot write the cache entry %s: %s", path.name, error)

    def _make_room(self, size: int) -> None:
        self._bytes += size
        if self._bytes <= self._max_bytes:
            return
        entries = sorted((p.stat().st_mtime, p.stat().st_size, p) for p in self._folder.iterdir())
        self._bytes = size + sum(entry_size for _, entry_size, _ in entries)
        # Go well below the limit, so that the folder isn't listed at every save.
        for _, entry_size, path in entries:
            if self._bytes <= self._max_bytes * 3 // 4:
                break
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
            self._bytes -= entry_size


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _build_digest() -> bytes:
    """All that shapes an executable besides its signature: our code, JAX's, and the processor."""
    features = np.show_config(mode="dicts")["SIMD Extensions"]
    versions = jax.__version__, jaxlib.version.__version__, features, os.environ.get("XLA_FLAGS")
    digest = hashlib.sha256(repr(versions).encode())
    for package in (Path(__file__).parent, Path(tensord.ir.__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()
