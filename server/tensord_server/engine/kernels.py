"""One kernel for each primitive op, written against `xp`: NumPy, or JAX's NumPy.

Operands arrive checked and already cast. Where a kernel is more than the library's function of the
same name, it is because the two libraries disagree, and its comment says how.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np

from tensord.ir import dtypes
from tensord.ir.constant import Constant
from tensord.ir.dtypes import BY_NAME, KINDS
from tensord.ir.errors import OutOfBoundsError
from tensord.ir.graph import Node
from tensord.ir.indexing import Key, native_index, selected_shape
from tensord.ir.types import Shape, TensorType

Array: TypeAlias = Any
Kernel: TypeAlias = Callable[..., Array]

_HALVES = (dtypes.float16, dtypes.bfloat16)
_UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def kernel_for(node: Node, xp: ModuleType) -> Kernel:
    """The function from a node's operands to its result."""
    if node.op in KERNELS:
        return functools.partial(KERNELS[node.op], xp, **dict(node.attributes))
    function: Kernel = getattr(xp, node.op)
    return functools.partial(function, **dict(node.attributes)) if node.attributes else function


def _in_float32(kernel: Kernel) -> Kernel:
    """NumPy sums 16-bit floats in 16 bits, multiplies them slowly, and misorders bfloat16 NaNs."""

    def widened(xp: ModuleType, *operands: Array, **attributes: Any) -> Array:
        dtype = operands[0].dtype
        if dtype not in _HALVES:
            return kernel(xp, *operands, **attributes)
        result = kernel(xp, *[x.astype(dtypes.float32) for x in operands], **attributes)
        return result.astype(dtype) if result.dtype == dtypes.float32 else result

    return widened


# Elementwise


def _astype(xp: ModuleType, x: Array, *, dtype: str) -> Array:
    target = BY_NAME[dtype]
    if KINDS[x.dtype] == "c" and target == dtypes.bool_:
        return x != 0
    if xp is np and KINDS[x.dtype] == "f" and KINDS[target] in "iu":
        # XLA saturates and turns NaN into 0. NumPy does whatever the processor does.
        low, high = dtypes.integer_range(target)
        wide = np.asarray(x, dtypes.float64)
        result = np.asarray(np.clip(wide, low, None)).astype(target)
        result[wide >= high] = high
        result[np.isnan(wide)] = 0
        return result
    return x.astype(target)


def _erf(xp: ModuleType, x: Array) -> Array:
    if xp is not np:
        return jax.lax.erf(x)
    import scipy.special  # Slow to import, and rarely needed.

    return scipy.special.erf(x)


def _sign(xp: ModuleType, x: Array) -> Array:
    # XLA gives -0.0 for -0.0.
    return xp.sign(x) if xp is np or KINDS[x.dtype] != "f" else xp.where(x == 0, 0, xp.sign(x))


def _floor_divide(xp: ModuleType, a: Array, b: Array) -> Array:
    if KINDS[a.dtype] != "f":
        # For a zero divisor XLA gives -2 or the maximum.
        return a // b if xp is np else xp.where(b == 0, 0, a // xp.where(b == 0, 1, b))
    # The libraries differ on infinities and on the sign of zero. These are the Array API's.
    quotient, floored = a / b, a // b
    floored = xp.where(floored == 0, xp.copysign(floored, quotient), floored)
    return xp.where(xp.isinf(a) | xp.isinf(b) | (b == 0), quotient, floored)


def _remainder(xp: ModuleType, a: Array, b: Array) -> Array:
    if xp is np:
        return np.remainder(a, b)
    # XLA gives a zero the sign of the dividend.
    return xp.copysign(a % b, b) if KINDS[a.dtype] == "f" else a % xp.where(b == 0, 1, b)


def _pow(xp: ModuleType, base: Array, exponent: Array) -> Array:
    if xp is np or KINDS[base.dtype] in "fc":
        return xp.power(base, exponent)
    # JAX looks at only six bits of an integer exponent.
    base, exponent = xp.broadcast_arrays(base, exponent)

    def square_and_multiply(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        result, power, rest = state
        return xp.where(rest & 1, result * power, result), power * power, rest >> 1

    start = xp.ones_like(base), base, exponent
    return jax.lax.fori_loop(0, 8 * base.dtype.itemsize, square_and_multiply, start)[0]


def _extremum(name: str, tie: Kernel) -> Kernel:
    def kernel(xp: ModuleType, a: Array, b: Array) -> Array:
        result = getattr(xp, name)(a, b)
        if xp is not np or KINDS[a.dtype] != "f":
            return result
        # XLA orders -0.0 below 0.0. NumPy returns whichever its loop happens to.
        bits = np.dtype(f"u{a.dtype.itemsize}")
        return np.where(a == b, tie(a.view(bits), b.view(bits)).view(a.dtype), result)

    return kernel


def _check_range(xp: ModuleType, x: Array, *, low: int, high: int, message: str) -> Array:
    """The compiled tier cannot raise, so it checks elsewhere: see `compiled.py`."""
    if xp is np and x.size:
        least, greatest = (int(x.min()), int(x.max())) if x.ndim else (int(x), int(x))
        if least < low or greatest > high:
            raise range_error(message, np.ravel(x)[np.argmax((x < low) | (x > high))])
    return x


def range_error(message: str, culprit: Any) -> OutOfBoundsError:
    return OutOfBoundsError(message.replace("{}", str(int(culprit)), 1))


# Shapes and indexing


def _constant(xp: ModuleType, *, value: Constant) -> Array:
    return xp.asarray(value.array())


def _gather(xp: ModuleType, x: Array, *indices: Array, key: Key) -> Array:
    if xp is np:
        return x[native_index(key, indices)]
    if x.size == 0:  # JAX refuses to index an empty axis.
        return xp.zeros(_selected_shape(x, key, indices), x.dtype)
    return x.at[_xla_index(key, indices)].get(mode="clip")


def _scatter(
    xp: ModuleType, x: Array, updates: Array, *indices: Array, key: Key, mode: str
) -> Array:
    if xp is np:
        return scatter_in_place(np.array(x, order="C"), updates, native_index(key, indices), mode)
    if x.size == 0:
        return x
    if x.dtype == dtypes.bool_:
        mode = {"add": "max", "multiply": "min"}.get(mode, mode)
    return getattr(x.at[_xla_index(key, indices)], mode)(updates, mode="drop")


def scatter_in_place(x: Array, updates: Array, index: tuple[Any, ...], mode: str) -> Array:
    if mode == "set":
        x[index] = updates
    elif any(getattr(part, "ndim", 0) for part in index):
        _UFUNCS[mode].at(x, index, np.broadcast_to(updates, x[index].shape))
    else:  # No place can come twice, so the far faster plain ufunc will do.
        x[index] = _UFUNCS[mode](x[index], updates)
    return x


def _xla_index(key: Key, indices: tuple[Array, ...]) -> tuple[Any, ...]:
    # Adding the axis's size to a negative index would overflow a narrow dtype.
    return native_index(key, [index.astype(dtypes.int64) for index in indices])


def _selected_shape(x: Array, key: Key, indices: tuple[Array, ...]) -> Shape:
    return selected_shape(x.shape, key, [TensorType(i.dtype, i.shape) for i in indices])


# Along axes


def _wider(xp: ModuleType, x: Array, count: int) -> Any:
    """The dtype in which NumPy must add `count` elements one by one to match XLA's tree of sums."""
    if xp is np and count > 256 and x.dtype in (dtypes.float32, dtypes.complex64):
        return dtypes.promote(x.dtype, dtypes.float64)
    return x.dtype


def _sum(xp: ModuleType, x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    # NumPy adds in a tree only along contiguous memory.
    if xp is np and x.flags.c_contiguous and axis == tuple(range(x.ndim - len(axis), x.ndim)):
        return x.sum(axis, x.dtype, keepdims=keepdims)
    wide = _wider(xp, x, math.prod(x.shape[i] for i in axis))
    return xp.sum(x, axis=axis, dtype=wide, keepdims=keepdims).astype(x.dtype)


def _cumulative_sum(xp: ModuleType, x: Array, *, axis: int) -> Array:
    return xp.cumsum(x, axis=axis, dtype=_wider(xp, x, x.shape[axis])).astype(x.dtype)


def _extreme(name: str) -> Kernel:
    def kernel(xp: ModuleType, x: Array, **where: Any) -> Array:
        result = getattr(x, name)(**where)
        if xp is np or KINDS[x.dtype] != "f":
            return result
        # XLA drops NaN from 4,096 elements up.
        return xp.where(xp.isnan(x).any(**where), xp.nan, result)

    return kernel


KERNELS: dict[str, Kernel] = {
    "astype": _astype,
    "check_range": _check_range,
    "erf": _in_float32(_erf),
    "floor_divide": _in_float32(_floor_divide),
    "maximum": _extremum("maximum", np.bitwise_and),
    "minimum": _extremum("minimum", np.bitwise_or),
    "pow": _pow,
    "remainder": _in_float32(_remainder),
    "sign": _sign,
    "constant": _constant,
    "iota": lambda xp, *, size: xp.arange(size, dtype=dtypes.int64),
    "reshape": lambda xp, x, *, shape: x.reshape(shape),
    "permute_dims": lambda xp, x, *, axes: x.transpose(axes),
    "concat": lambda xp, *parts, axis: xp.concatenate(parts, axis=axis),
    "gather": _gather,
    "scatter": _scatter,
    "sum": _in_float32(_sum),
    "prod": _in_float32(lambda xp, x, **where: xp.prod(x, dtype=x.dtype, **where)),
    "max": _in_float32(_extreme("max")),
    "min": _in_float32(_extreme("min")),
    "argmax": _in_float32(lambda xp, x, *, axis: x.argmax(axis)),
    "argmin": _in_float32(lambda xp, x, *, axis: x.argmin(axis)),
    "cumulative_sum": _in_float32(_cumulative_sum),
    "cumulative_prod": _in_float32(lambda xp, x, *, axis: xp.cumprod(x, axis, x.dtype)),
    "sort": _in_float32(lambda xp, x, *, axis: xp.sort(x, axis=axis, stable=True)),
    "argsort": _in_float32(lambda xp, x, *, axis: xp.argsort(x, axis=axis, stable=True)),
    "matmul": _in_float32(lambda xp, a, b: a @ b),
}
