"""Buffers: tensors on the server, counted against the memory budget.

A buffer may be changed in place only while it is the one owner of its array. So whatever keeps a
tensor (a variable, a handle, a reply being sent) keeps a `share()` of its own, and forks cost
nothing until they write.
"""

import ctypes
import math
import sys
from typing import Any

import jax
import numpy as np

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import DataLossError
from tensord.ir.types import TensorType
from tensord_server.engine.budget import Memory

# Up to this size, copying an array between NumPy and XLA is cheaper than moving it for good.
_TINY_BYTES = 16 << 10
# The same for a call's argument, which is seldom used again.
_PASSING_BYTES = 1 << 20
# What the objects around an array take, and those of each further variable or handle that holds it.
_STORAGE_BYTES, _SHARE_BYTES = 448, 192


class OnGpu:
    """A JAX array in the GPU's memory, marked so that nothing takes it for one on the host."""

    __slots__ = ("array",)

    def __init__(self, array: jax.Array) -> None:
        self.array = array

    def __array__(self, dtype: object = None, copy: object = None) -> HostArray:
        # Read-only. JAX keeps it with the array, and the budget has counted room for it.
        return np.asarray(self.array)


class Storage:
    __slots__ = ("__weakref__", "array", "memory", "nbytes", "owners", "stored_as")

    def __init__(self, array: Any, nbytes: int, memory: Memory) -> None:
        # A NumPy array, a JAX one or `OnGpu`: whichever the tier that last needed it can use in
        # place. Or if it is lost, the reason.
        self.array = array
        # For the store: what names these very elements there. A write in place forgets it.
        self.stored_as: Any = None
        self.nbytes, self.memory, self.owners = nbytes, memory, 0
        memory.charge(nbytes + _STORAGE_BYTES)

    def __del__(self) -> None:
        self.memory.charge(-self.nbytes - _STORAGE_BYTES)


class Buffer:
    """One owner's hold on a tensor."""

    __slots__ = ("storage", "type")

    def __init__(self, type_: TensorType, storage: Storage) -> None:
        self.type, self.storage = type_, storage
        if storage.owners:
            storage.memory.charge(_SHARE_BYTES)
        storage.owners += 1

    def __del__(self) -> None:
        storage = self.storage
        storage.owners -= 1
        if storage.owners:
            storage.memory.charge(-_SHARE_BYTES)

    @staticmethod
    def of(type_: TensorType, array: Any, memory: Memory) -> "Buffer":
        """Takes over an array, whose memory has been admitted already."""
        dtype, shape = type_
        nbytes = math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            # The type doesn't tell how long strings are, so they are admitted only now.
            nbytes += sum(map(sys.getsizeof, array.flat))
            memory.check(nbytes, type_)
        return Buffer(type_, Storage(array, nbytes, memory))

    def share(self) -> "Buffer":
        return Buffer(self.type, self.storage)

    def claim(self) -> bool:
        """Whether it is the only owner, and so may be overwritten. Only the event loop may ask."""
        if self.storage.owners > 1:
            return False
        self.storage.stored_as = None
        return True

    @property
    def is_on_host(self) -> bool:
        return type(self.storage.array) is np.ndarray

    @property
    def is_on_gpu(self) -> bool:
        return type(self.storage.array) is OnGpu

    def on_gpu(self) -> jax.Array | None:
        array = self.storage.array
        return array.array if type(array) is OnGpu else None

    def host(self) -> HostArray:
        """The array, to read for as long as this buffer lives. It is copied only from a GPU."""
        array = self.storage.array
        if type(array) is np.ndarray:
            return array
        return np.asarray(self._surviving(array))

    def writable(self) -> HostArray:
        """The array, to change in place. Only after a `claim`."""
        array = self.storage.array
        if type(array) is not np.ndarray:
            if self.storage.nbytes > _TINY_BYTES and type(array) is not OnGpu:
                # JAX offers only read-only views. But nobody else can see this memory, and a copy
                # would make a table cost its whole size each time the other tier patches it.
                address = self._surviving(array).unsafe_buffer_pointer()
                data = (ctypes.c_byte * self.storage.nbytes).from_address(address)
                return np.ndarray(self.type.shape, self.type.dtype, memoryview(data))
        elif array.flags.writeable:
            return array
        copy = self.storage.array = self.host().copy()
        return copy

    def for_xla(self, is_parameter: bool = False) -> Any:
        """The array, as an argument that an executable on the CPU only reads."""
        array = self.storage.array
        worth_moving = _PASSING_BYTES if is_parameter else _TINY_BYTES
        if type(array) is np.ndarray and self.storage.nbytes > worth_moving:
            # This aliases an aligned array, and copies any other once rather than at each call.
            array = self.storage.array = jax.device_put(array)
        return self._surviving(array)

    def for_donation(self) -> Any:
        """The array, for an executable on the CPU to consume. Only after a `claim`."""
        return self._surviving(self.storage.array)

    def check_intact(self) -> None:
        if type(array := self.storage.array) is str:
            raise DataLossError(array)

    def forget_if_consumed(self) -> None:
        """Call after a failed run, which may have taken the array all the same."""
        array = self.on_gpu() if self.is_on_gpu else self.storage.array
        if isinstance(array, jax.Array) and array.is_deleted():
            self.storage.array = (
                f"a variable of type {self.type} was lost when an earlier step ran out of memory "
                "midway; assign it again"
            )

    def _surviving(self, array: Any) -> Any:
        """It as the host can use it."""
        if type(array) is str:
            raise DataLossError(array)
        return np.asarray(array) if type(array) is OnGpu else array
