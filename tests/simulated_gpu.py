"""The `tensord` command, with a second CPU device of JAX standing in for a GPU.

That tests where tensors and programs go, since JAX refuses an array that is on another device than
its executable. It says nothing about CUDA. Each transfer is printed to the log.
"""

import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import numpy as np

from tensord_server.__main__ import main
from tensord_server.engine import compiled, gpu, memory

MEMORY_BYTES = 256 << 20


class SimulatedGpu(gpu.Gpu):
    def _memory_stats(self):
        used = sum(x.nbytes for x in jax.live_arrays() if x.device == self.device)
        return {"bytes_limit": MEMORY_BYTES, "bytes_in_use": used}

    def _copies(self, operands):
        for operand in operands:
            if not operand.buffer.is_on_gpu:
                print("uploaded", operand.buffer.storage.nbytes, file=sys.stderr)
        return super()._copies(operands)


def download(on_gpu, dtype=None, copy=None):
    print("downloaded", on_gpu.array.nbytes, file=sys.stderr)
    # As from a GPU: a copy, which nobody may change.
    array = np.array(on_gpu.array)
    array.flags.writeable = False
    return array


def compile_unless_lacking(layout, compile_=compiled.Layout.compile):
    if layout.gpu and any(node.op == os.environ.get("LACKING") for node in layout.plan.graph.nodes):
        raise NotImplementedError("no lowering for this platform")
    return compile_(layout)


if __name__ == "__main__":
    gpu._DRIVER_FILES, gpu._open_cuda, gpu.Gpu = [__file__], lambda: jax.devices()[1], SimulatedGpu
    memory.OnGpu.__array__, compiled.Layout.compile = download, compile_unless_lacking
    main()
