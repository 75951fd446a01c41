"""The GPU: finding it, which programs belong on it, and getting their tensors there.

JAX's default device stays the CPU, so nothing reaches the GPU but through here.
"""

import logging
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from tensord.ir.errors import FailedPreconditionError, ResourceExhaustedError
from tensord.ir.graph import Graph
from tensord_server.engine.memory import Buffer, OnGpu
from tensord_server.engine.plan import Plan
from tensord_server.sizes import format_bytes

# A CPU gets through this much in about the time of an empty call to a GPU and back.
_LARGE_BYTES = 4 << 20
_LARGE_PRODUCT = 1 << 24
# A step waits for its compile if the interpreter would have to fetch this much from the GPU.
_FETCHED_BYTES = 64 << 20
# A result up to this size is sent to the host before anybody asks, and so is a counter.
_REPLY_BYTES, _COUNTER_BYTES = 1 << 20, 64
# Depending on the version of cuSOLVER, JAX would move their operands to the host anyway.
_HOST_OPS = frozenset(["eig"])
# The files by which JAX itself tells that there is a driver: on Linux, and under WSL.
_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")

_log = logging.getLogger(__name__)


class NoRoomError(ResourceExhaustedError):
    """The step was not started, so all its inputs are intact."""


class Operand(NamedTuple):
    buffer: Buffer
    is_donated: bool = False
    is_claimed: bool = False

    def in_place(self) -> jax.Array | None:
        """The buffer's own array, if the executable can take that."""
        return self.buffer.on_gpu() if self.is_claimed or not self.is_donated else None


class Gpu:
    name = "cuda"

    def __init__(self, device: Any, *, takes_all: bool) -> None:
        self.device, self._takes_all = device, takes_all
        # What an executable for it depends on, besides the program.
        self.build = f"{device.device_kind} {device.client.platform_version}"
        # The GPU runs one executable at a time anyway, and so what is free is known exactly.
        self.lock = threading.Lock()

    def suits(self, plan: Plan) -> bool:
        graphs = list(plan.graph.walk())
        if any(node.op in _HOST_OPS for graph in graphs for node in graph.nodes):
            return False
        return self._takes_all or has_large_inputs(plan) or any(map(_has_large_node, graphs))

    def run(
        self, executable: jax.stages.Compiled, operands: Sequence[Operand], peak_bytes: int
    ) -> list[OnGpu]:
        """Operands that are only read stay here afterwards."""
        with self.lock:
            arrays = [x.in_place() for x in operands]
            missing = {i: x for i, x in enumerate(operands) if arrays[i] is None}
            self._admit(peak_bytes + sum([x.buffer.storage.nbytes for x in missing.values()]))
            if missing:
                for i, array in zip(missing, self._copies([*missing.values()]), strict=True):
                    arrays[i] = array
            results = executable(*arrays)
            donations = sum([x.is_donated for x in operands])
            for position, result in enumerate(results):
                if result.nbytes <= (_COUNTER_BYTES if position < donations else _REPLY_BYTES):
                    result.copy_to_host_async()
            return [OnGpu(result) for result in jax.block_until_ready(results)]

    def _copies(self, operands: list[Operand]) -> list[Any]:
        sources = [
            x.buffer.host() if (there := x.buffer.on_gpu()) is None else there for x in operands
        ]
        # Until they have arrived, the originals must stay.
        copies: list[Any] = jax.block_until_ready(
            jax.device_put(sources, self.device, may_alias=False)
        )
        for operand, copy in zip(operands, copies, strict=True):
            if not operand.is_donated:
                operand.buffer.storage.array = OnGpu(copy)
        return copies

    def _admit(self, size: int) -> None:
        """XLA would find out only after it has consumed the variables that the step replaces."""
        stats = self._memory_stats()
        if (limit := stats.get("bytes_limit")) and size > (free := limit - stats["bytes_in_use"]):
            raise NoRoomError(
                f"the step needs {format_bytes(size)} of GPU memory, "
                f"but {format_bytes(max(free, 0))} of {format_bytes(limit)} is free"
            )

    def _memory_stats(self) -> dict[str, int]:
        # Not all of JAX's allocators keep them.
        return self.device.memory_stats() or {}


def has_large_inputs(plan: Plan) -> bool:
    """If so, it stays on the GPU without a trial: variables must not travel between tiers."""
    return sum([plan.graph.sizes[i] for i in plan.used]) >= _LARGE_BYTES


def is_costly_to_fetch(plan: Plan, inputs: Sequence[Buffer]) -> bool:
    return sum([plan.graph.sizes[i] for i in plan.used if inputs[i].is_on_gpu]) >= _FETCHED_BYTES


def _has_large_node(graph: Graph) -> bool:
    for value, (op, operands, _) in enumerate(graph.nodes, len(graph.inputs)):
        terms = 0
        if op == "matmul":
            terms = graph.types[operands[0]].shape[-1]
        elif op == "conv":
            terms = math.prod(graph.types[operands[1]].shape[1:])
        if graph.sizes[value] >= _LARGE_BYTES or (
            terms and terms * graph.types[value].size >= _LARGE_PRODUCT
        ):
            return True
    return False


def find_gpu(choice: str) -> Gpu | None:
    """For a value of `--device`. Call it before JAX has computed anything."""
    try:
        if choice != "cpu" and any(Path(file).exists() for file in _DRIVER_FILES):
            gpu = Gpu(_open_cuda(), takes_all=choice == "cuda")
            _log.info("using the GPU %s", gpu.device.device_kind)
            return gpu
    except RuntimeError as error:
        problem = f"JAX cannot use the GPU; is tensord's [cuda] extra installed? ({error})"
        if choice == "cuda":
            raise FailedPreconditionError(f"--device cuda: {problem}") from None
        _log.warning("%s; --device cpu would not try", problem)
    if choice == "cuda":
        raise FailedPreconditionError(
            "--device cuda: no NVIDIA GPU is visible here; use --device auto or cpu"
        )
    # JAX loads its CUDA plugin wherever that is installed, and logs a traceback without a GPU.
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    return None


def _open_cuda() -> Any:
    # Else JAX takes three quarters of the memory at once, and ONNX Runtime gets what is left.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # The first is the default.
    jax.config.update("jax_platforms", "cpu,cuda")
    try:
        return jax.devices("cuda")[0]
    except RuntimeError:
        jax.config.update("jax_platforms", "cpu")
        raise
