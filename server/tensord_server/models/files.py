"""From what the operator names to a network that is ready to run.

A format's module, and so its library, is imported only when a model needs it.
"""

import importlib.util
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tensord.ir.errors import FailedPreconditionError, InvalidArgumentError
from tensord_server.models.manifest import Manifest
from tensord_server.models.network import Network, State

SUFFIXES = (".onnx", ".tflite", ".stablehlo")
_HUB = "hf://"


class Loaded(NamedTuple):
    network: Network
    # From the file, the manifest and the names of the ports.
    state: list[State]
    # Never negative. Empty unless the manifest allows batching.
    batch_axes: dict[str, int]


def load(path: Path, threads: int, *, has_gpu: bool = False) -> Loaded:
    """Loads a model with its manifest. One call of it may use up to `threads` threads."""
    _check_suffix(path.name)
    try:
        manifest = Manifest.read(manifest_path(path))
        threads = min(manifest.threads or threads, threads)
        network = _open(path, threads, manifest.signature, has_gpu)
    except OSError as error:
        name = Path(error.filename or path).name
        raise InvalidArgumentError(f"cannot read {name}: {error.strerror}") from None
    state = manifest.state_of(network)
    return Loaded(network, state, manifest.batch_axes_of(network, state))


def manifest_path(model: Path) -> Path:
    """Where a model's manifest is, if it has one."""
    return model.with_suffix(".toml")


def resolve(reference: str) -> Path:
    """The model that a file, a folder with a `model.*` or `hf://OWNER/REPO/FILE` stands for."""
    if reference.startswith(_HUB):
        return _download(reference)
    path = Path(reference).expanduser()
    try:
        if not path.is_dir():
            path.stat()
            return path
        found = sorted(p for p in path.glob("model.*") if p.suffix.lower() in SUFFIXES)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {reference}: {error.strerror}") from None
    if len(found) != 1:
        wanted = ", ".join(f"model{suffix}" for suffix in SUFFIXES)
        held = " and ".join(p.name for p in found) or "none"
        raise InvalidArgumentError(f"{reference} must hold one of {wanted}, but holds {held}")
    return found[0]


def _open(path: Path, threads: int, signature: str | None, has_gpu: bool) -> Network:
    suffix = path.suffix.lower()
    if signature is not None and suffix != ".tflite":
        raise InvalidArgumentError(f"{manifest_path(path).name}: only TFLite has a 'signature'")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise InvalidArgumentError(f"{path.name} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InvalidArgumentError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
    if suffix == ".onnx":
        for module in ("onnxruntime", "onnx"):
            _require(module, "onnx", path.name)
        from tensord_server.models.onnx import OnnxNetwork

        return OnnxNetwork(path, threads, has_gpu=has_gpu)
    if suffix == ".tflite":
        _require("ai_edge_litert", "tflite", path.name)
        from tensord_server.models.tflite import TfliteNetwork

        return TfliteNetwork(path, threads, signature)
    from tensord_server.models.stablehlo import StableHloNetwork

    return StableHloNetwork(path)


def _download(reference: str) -> Path:
    parts = reference.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InvalidArgumentError(f"{reference} must have the form {_HUB}OWNER/REPO/FILE")
    repository, name = "/".join(parts[:2]), parts[2]
    _check_suffix(name)
    for module in ("huggingface_hub", "onnx"):
        _require(module, "onnx", reference)
    from huggingface_hub import hf_hub_download

    from tensord_server.models.onnx_file import OnnxFile

    try:
        path = Path(hf_hub_download(repository, name))
        folder = PurePosixPath(name).parent
        for location in OnnxFile(path).external_files() if path.suffix.lower() == ".onnx" else ():
            hf_hub_download(repository, str(folder / location))
    except Exception as error:  # The hub's errors and its HTTP library's share no other base.
        raise InvalidArgumentError(f"cannot download {reference}: {error}") from None
    return path


def _check_suffix(name: str) -> None:
    if not name.lower().endswith(SUFFIXES):
        raise InvalidArgumentError(f"{name} must end in one of {', '.join(SUFFIXES)}")


def _require(module: str, extra: str, user: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise FailedPreconditionError(
            f"{user} needs {module}; install tensord with its [{extra}] extra"
        )
