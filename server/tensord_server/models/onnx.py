"""ONNX models, on ONNX Runtime."""

import contextlib
import ctypes
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import InvalidArgumentError, ResourceExhaustedError
from tensord.ir.ports import Port
from tensord_server.models.network import Arrays, Network
from tensord_server.models.onnx_file import OnnxFile

_DTYPES = dtypes.BY_NAME | {"float": dtypes.float32, "double": dtypes.float64}
_TENSOR = re.compile(r"(?P<optional>optional\()?tensor\((?P<element>\w+)\)\)?")
_ONNX_BFLOAT16 = 16
_FATAL = 4
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Full float32, and no more memory than is asked for, since XLA shares the GPU.
_CUDA_OPTIONS = {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"}
# A smaller model is likely to be done on the CPU before its inputs could reach a GPU.
_GPU_MODEL_BYTES = 4 << 20
_OUT_OF_MEMORY = re.compile("bad_alloc|to allocate|out of memory|ALLOC_FAILED")
# What ONNX Runtime puts around a cause: its status, and the C++ file and function that found it.
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:")
_SOURCE = re.compile(
    r"\S+\.(?:cc|h):\d+ "
    r"(?:[^()\n]*::[^()\n]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])?|\w+) "
)
_NODE = re.compile(r"Non-zero status code returned while running (\w+) node.*?Status Message:")

_log = logging.getLogger(__name__)

ort.disable_telemetry_events()
# Errors are raised, so logging them too would let callers fill the log.
ort.set_default_logger_severity(_FATAL)


class OnnxNetwork(Network):
    platform = "onnxruntime_onnx"

    def __init__(self, path: Path, threads: int, *, has_gpu: bool = False) -> None:
        try:
            file = OnnxFile(path)
            ranked, model = file.ranked_ports(), file.guarded() or path
            is_large = path.stat().st_size >= _GPU_MODEL_BYTES or bool(file.external_files())
            del file
            options = _options(threads, path.parent)
            on_gpu = _open_on_gpu(path, model, options) if has_gpu and is_large else None
            self._session = on_gpu or ort.InferenceSession(model, options, [_CPU])
        except Exception as error:  # ONNX Runtime's errors share no other base.
            cause = _cause(error).replace(f"{path.parent}{os.sep}", "")
            raise InvalidArgumentError(f"cannot load {path.name}: {cause}") from None
        session = self._session
        session.disable_fallback()
        self.inputs = [_port(argument, ranked) for argument in session.get_inputs()] + [
            _port(argument, ranked)._replace(is_optional=True)
            for argument in session.get_overridable_initializers()
        ]
        self.outputs = [_port(argument, ranked) for argument in session.get_outputs()]
        self.state = []
        self._names = [port.name for port in self.outputs]
        self._takes = {port.dtype for port in self.inputs}
        self._gives = {port.dtype for port in self.outputs}
        self._converts = bool((self._takes | self._gives) & {dtypes.string, dtypes.bfloat16})
        for port in self.outputs:
            if port.is_optional:
                raise InvalidArgumentError(f"the output {port.name!r} is optional; none may be")
        if dtypes.string in self._takes and dtypes.bfloat16 in self._gives:
            raise InvalidArgumentError("ONNX Runtime cannot both take strings and give bfloat16")

    def run(self, inputs: Arrays) -> dict[str, HostArray]:
        try:
            if self._converts:
                results = self._run_converting(inputs)
            else:
                results = self._session.run(self._names, inputs)
        except Exception as error:
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                raise ResourceExhaustedError("the model ran out of memory") from None
            raise InvalidArgumentError(_cause(error)) from None
        return dict(zip(self._names, results, strict=True))

    def _run_converting(self, inputs: Arrays) -> list[HostArray]:
        feed = {name: _to_runtime(name, array) for name, array in inputs.items()}
        if dtypes.bfloat16 in self._gives:
            values = self._session.run_with_ort_values(self._names, feed)
            results = [_to_numpy(value) for value in values]
        else:
            results = self._session.run(self._names, feed)
        return [_each(str.encode, x) if x.dtype == dtypes.string else x for x in results]


def _open_on_gpu(path: Path, model: Path | bytes, options: Any) -> Any:
    """None unless ONNX Runtime's CUDA build is installed, and works."""
    if _CUDA not in ort.get_available_providers():
        return None
    providers = [(_CUDA, _CUDA_OPTIONS), _CPU]
    try:
        # It finds NVIDIA's libraries in Python packages only this way, and prints what it misses.
        with contextlib.redirect_stdout(sys.stderr):
            ort.preload_dlls()
        session = ort.InferenceSession(model, options, providers, enable_fallback=0)
    except Exception as error:
        _log.warning("%s runs on the CPU: %s", path.name, _cause(error))
        return None
    if _CUDA not in session.get_providers():
        _log.warning("%s runs on the CPU: ONNX Runtime cannot load its CUDA provider", path.name)
    return session


def _options(threads: int, folder: Path) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL
    # Between calls, a spinning thread would take a core from the server and the other models.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # For a model that is given as bytes.
    external = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(external, str(folder))
    return options


def _port(argument: Any, ranked: set[str]) -> Port:
    tensor = _TENSOR.fullmatch(argument.type)
    if tensor is None or tensor["element"] not in _DTYPES:
        raise InvalidArgumentError(
            f"{argument.name!r} is {argument.type}, but inputs and outputs must be tensors of"
            f" {', '.join(dtypes.BY_NAME)}"
        )
    # ONNX Runtime gives the shape [] for a scalar and for an open rank alike.
    sizes = [None if isinstance(n, int) and n < 0 else n for n in argument.shape]
    shape = tuple(sizes) if sizes or argument.name in ranked else None
    return Port(argument.name, _DTYPES[tensor["element"]], shape, bool(tensor["optional"]))


def _to_runtime(name: str, array: HostArray) -> Any:
    if array.dtype == dtypes.string:
        try:
            return _each(bytes.decode, array)
        except UnicodeDecodeError:
            raise InvalidArgumentError(f"the strings in {name!r} must be UTF-8") from None
    array = np.asarray(array, order="C")
    if array.dtype == dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("u2"), _ONNX_BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_numpy(value: Any) -> HostArray:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    array = np.empty(value.shape(), dtypes.bfloat16)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def _each(function: Callable[[Any], object], strings: HostArray) -> HostArray:
    return np.array([function(item) for item in strings.flat], object).reshape(strings.shape)


def _cause(error: Exception) -> str:
    text = _SOURCE.sub("", _STATUS.sub("", str(error)))
    return " ".join(_NODE.sub(r"\1:", text).split())
