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
from tensord.ir.errors import Error, OutOfBoundsError, ResourceExhaustedError
from tensord.ir.graph import Node
from tensord.ir.indexing import Key, native_index, selected_shape
from tensord.ir.types import Shape, TensorType
from tensord_server.engine.complex_cases import with_complex_cases
from tensord_server.engine.learning_kernels import LEARNING_KERNELS, conv
from tensord_server.engine.linalg_kernels import LINALG_KERNELS
from tensord_server.engine.searching_kernels import SEARCHING_KERNELS

Array: TypeAlias = Any
Kernel: TypeAlias = Callable[..., Array]

_HALVES = (dtypes.float16, dtypes.bfloat16)
_BITS = {2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}
# Casts to round by hand. XLA rounds float64 twice, by way of float32, and doesn't round to bfloat16
# at all on the way into a large sum.
_MANTISSA_BITS = {
    (dtypes.float32, dtypes.bfloat16): 7,
    (dtypes.float64, dtypes.bfloat16): 7,
    (dtypes.float64, dtypes.float16): 10,
}
_MOVES = ("concat", "permute_dims", "where")
_UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def kernel_for(node: Node, xp: ModuleType) -> Kernel:
    """The function from a node's operands to its result."""
    kernel: Kernel
    if node.op in KERNELS:
        kernel = functools.partial(KERNELS[node.op], xp, **dict(node.attributes))
    else:
        kernel = getattr(xp, node.op)
        kernel = functools.partial(kernel, **dict(node.attributes)) if node.attributes else kernel
    kernel = with_complex_cases(node.op, xp, kernel)
    return _on_bits(kernel) if xp is not np and node.op in _MOVES else kernel


def _on_bits(move: Kernel) -> Kernel:
    """XLA moves bfloat16 by way of float32, which flushes subnormals and rewrites NaNs."""

    def kernel(*operands: Array) -> Array:
        if operands[-1].dtype != dtypes.bfloat16:
            return move(*operands)
        bits = [x.view(dtypes.uint16) if x.dtype == dtypes.bfloat16 else x for x in operands]
        return move(*bits).view(dtypes.bfloat16)

    return kernel


def _in_float32(kernel: Kernel) -> Kernel:
    """Rounds a 16-bit float once, at the end.

    Both libraries would round each partial result. NumPy also multiplies such matrices slowly, and
    mishandles bfloat16's NaN and -0.0.
    """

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
    if xp is not np and (x.dtype, target) in _MANTISSA_BITS:
        x = jax.lax.reduce_precision(x, np.finfo(x.dtype).nexp, _MANTISSA_BITS[x.dtype, target])
    return x.astype(target)


def _erf(xp: ModuleType, x: Array) -> Array:
    if xp is not np:
        return jax.lax.erf(x)
    import scipy.special  # Slow to import, and rarely needed.

    return scipy.special.erf(x)


def _sign(xp: ModuleType, x: Array) -> Array:
    # XLA gives -0.0 for -0.0.
    return xp.sign(x) if xp is np or KINDS[x.dtype] != "f" else xp.where(x == 0, 0, xp.sign(x))


def _log2(xp: ModuleType, x: Array) -> Array:
    if xp is np or KINDS[x.dtype] != "f":
        return xp.log2(x)
    # JAX divides by log(2), so a power of two can come out just short of its exponent.
    mantissa, exponent = xp.frexp(x)
    return xp.where(mantissa == 0.5, (exponent - 1).astype(x.dtype), xp.log2(x))


def _log10(xp: ModuleType, x: Array) -> Array:
    # In float32, each library misses the exponent of some powers of ten.
    if xp is not np and x.dtype == dtypes.float32:
        near = xp.log10(x)
        miss = jax.lax.stop_gradient(near - xp.round(near))
        return xp.where(xp.abs(miss) < 2**-23 * xp.abs(near), near - miss, near)
    return xp.log10(x.astype(dtypes.promote(x.dtype, dtypes.float64))).astype(x.dtype)


def _nextafter(xp: ModuleType, a: Array, b: Array) -> Array:
    # From one float16 zero towards the other, NumPy stays put.
    return np.where(a == b, b, np.nextafter(a, b)) if xp is np else xp.nextafter(a, b)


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
    kind = KINDS[base.dtype]
    if xp is np and kind == "f" and np.count_nonzero(is_root := exponent == 0.5):
        # NumPy may take a square root instead, which differs for -0.0 and -inf.
        base = np.where(is_root & ((base == 0) | np.isinf(base)), np.abs(base), base)
    if xp is np or kind == "f":
        return xp.power(base, exponent)
    if kind == "c":  # XLA gives NaN for zero to a power that isn't real.
        return xp.where((base == 0) & (exponent.real > 0), 0, xp.power(base, exponent))
    # JAX looks at only six bits of an integer exponent.
    base, exponent = xp.broadcast_arrays(base, exponent)

    def square_and_multiply(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        result, power, rest = state
        return xp.where(rest & 1, result * power, result), power * power, rest >> 1

    start = xp.ones_like(base), base, exponent
    return jax.lax.fori_loop(0, 8 * base.dtype.itemsize, square_and_multiply, start)[0]


def _extremum(name: str, combine_signs: Kernel) -> Kernel:
    def kernel(xp: ModuleType, a: Array, b: Array) -> Array:
        result = getattr(xp, name)(a, b)
        if KINDS[a.dtype] != "f":
            return result
        if xp is not np:  # XLA drops NaN when it fuses this into a large reduction.
            return xp.where(xp.isnan(a) | xp.isnan(b), xp.nan, result)
        if not (_has_zero(b) and _has_zero(a)):
            return result
        # XLA orders -0.0 below 0.0. NumPy returns whichever its loop happens to.
        bits = _BITS[a.dtype.itemsize]
        return np.copysign(result, combine_signs(a.view(bits), b.view(bits)).view(a.dtype))

    return kernel


def _has_zero(x: Array) -> bool:
    # Counting starts sooner, and comparing is vectorized.
    return bool(np.count_nonzero(x) < x.size if x.size < 2048 else (x == 0).any())


def _check_range(xp: ModuleType, x: Array, *, low: int, high: int, message: str) -> Array:
    """The compiled tier cannot raise, so it checks elsewhere: see `compiled.py`."""
    if xp is np and x.size:
        least, greatest = (int(x.min()), int(x.max())) if x.ndim else (int(x), int(x))
        if least < low or greatest > high:
            raise range_error(message, np.ravel(x)[np.argmax((x < low) | (x > high))])
    return x


# Starts the message of a check that counts a loop's steps.
OVERRUN = "while_loop: at its full length it would pass the server's limit of work"


def range_error(message: str, culprit: Any) -> Error:
    kind = ResourceExhaustedError if message.startswith(OVERRUN) else OutOfBoundsError
    return kind(message.replace("{}", str(int(culprit)), 1))


# Shapes and indexing


def _constant(xp: ModuleType, *, value: Constant) -> Array:
    array = value.array()
    if xp is not np and KINDS[array.dtype] in "fc" and not array.any():
        # JAX drops `+ 0.0`, which turns -0.0 into 0.0. The barrier is gone before XLA fuses.
        return jax.lax.optimization_barrier(xp.asarray(array))
    return xp.asarray(array)


def _broadcast_to(xp: ModuleType, x: Array, *, shape: Shape) -> Array:
    if xp is np or x.dtype != dtypes.bfloat16:
        return xp.broadcast_to(x, shape)
    # `_on_bits` is not enough: LLVM sees through it, and holds what a loop repeats as float32.
    pairs = xp.broadcast_to(jax.lax.bitcast_convert_type(x, dtypes.uint8), (*shape, 2))
    return jax.lax.bitcast_convert_type(pairs, x.dtype)


def _gather(xp: ModuleType, x: Array, *indices: Array, key: Key) -> Array:
    if xp is np:
        return x[native_index(key, indices)]
    if x.size == 0:  # JAX refuses to index an empty axis.
        return xp.zeros(_selected_shape(x, key, indices), x.dtype)
    return x.at[_xla_index(x, key, indices)].get(mode="clip")


def _scatter(
    xp: ModuleType, x: Array, updates: Array, *indices: Array, key: Key, mode: str
) -> Array:
    if xp is np:
        return scatter_in_place(np.array(x, order="C"), updates, native_index(key, indices), mode)
    if x.size == 0:
        return x
    if x.ndim == 0:  # XLA ends the process on a scatter into a scalar.
        return _scatter(xp, x[None], updates, key=((None, None, None), *key), mode=mode).reshape(())
    if x.dtype == dtypes.bool_:
        mode = {"add": "max", "multiply": "min"}.get(mode, mode)

    def write(x: Array, updates: Array) -> Array:
        return getattr(x.at[_xla_index(x, key, indices)], mode)(updates, mode="drop")

    return (_on_bits(write) if mode == "set" else write)(x, updates)


def scatter_in_place(x: Array, updates: Array, index: tuple[Any, ...], mode: str) -> Array:
    if mode == "set":
        x[tuple(map(_in_order, index))] = updates
    elif any(getattr(part, "ndim", 0) for part in index):
        _UFUNCS[mode].at(x, index, np.broadcast_to(updates, x[index].shape))
    else:  # No place can come twice, so the far faster plain ufunc will do.
        x[index] = _UFUNCS[mode](x[index], updates)
    return x


def _in_order(part: Any) -> Any:
    # NumPy writes in the order of the index's memory, and the last write must be the last index.
    return np.ascontiguousarray(part) if getattr(part, "ndim", 0) else part


def _xla_index(x: Array, key: Key, indices: tuple[Array, ...]) -> tuple[Any, ...]:
    # A huge step overflows in JAX, and any beyond the longest axis selects the same.
    reach = max(x.shape, default=1)
    key = tuple(
        (*entry[:2], max(-reach, min(entry[2] or 1, reach))) if type(entry) is tuple else entry
        for entry in key
    )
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


def _fourier(
    xp: ModuleType, x: Array, *, axes: Shape, kind: str, lengths: Shape, norm: str
) -> Array:
    return getattr(xp.fft, kind)(x, lengths, axes, norm)


def _extreme(name: str) -> Kernel:
    def kernel(xp: ModuleType, x: Array, **where: Any) -> Array:
        result = getattr(x, name)(**where)
        if xp is np or KINDS[x.dtype] != "f":
            return result
        # XLA drops NaN from 4,096 elements up. A sum finds one many times faster than `any`.
        return xp.where(xp.isnan(xp.abs(x).sum(**where)), xp.nan, result)

    return kernel


def _place_of(name: str) -> Kernel:
    def kernel(xp: ModuleType, x: Array, *, axis: int) -> Array:
        size = x.shape[axis]
        if xp is np or not 1024 <= size < 2**31:
            return getattr(x, f"arg{name}")(axis)
        # XLA's own takes one element at a time. These passes are vectorized, and ten times faster.
        x = jax.lax.stop_gradient(x)
        is_it = (x == _extreme(name)(xp, x, axis=axis, keepdims=True)) | xp.isnan(x)
        places = jax.lax.broadcasted_iota(dtypes.int32, x.shape, axis)
        return xp.where(is_it, places, size - 1).min(axis).astype(dtypes.int64)

    return kernel


KERNELS: dict[str, Kernel] = {
    "astype": _astype,
    "check_range": _check_range,
    "erf": _in_float32(_erf),
    "floor_divide": _in_float32(_floor_divide),
    "hypot": _in_float32(lambda xp, a, b: xp.hypot(a, b)),
    "log10": _log10,
    "log2": _in_float32(_log2),
    "logaddexp": _in_float32(lambda xp, a, b: xp.logaddexp(a, b)),
    "maximum": _extremum("maximum", np.bitwise_and),
    "minimum": _extremum("minimum", np.bitwise_or),
    "nextafter": _nextafter,
    "pow": _pow,
    "remainder": _in_float32(_remainder),
    "sign": _in_float32(_sign),
    "constant": _constant,
    "iota": lambda xp, *, size: xp.arange(size, dtype=dtypes.int64),
    "broadcast_to": _broadcast_to,
    "reshape": lambda xp, x, *, shape: x.reshape(shape),
    "permute_dims": lambda xp, x, *, axes: x.transpose(axes),
    "concat": lambda xp, *parts, axis: xp.concatenate(parts, axis=axis),
    "gather": _gather,
    "scatter": _scatter,
    "sum": _in_float32(_sum),
    "prod": _in_float32(lambda xp, x, **where: xp.prod(x, dtype=x.dtype, **where)),
    "max": _in_float32(_extreme("max")),
    "min": _in_float32(_extreme("min")),
    "argmax": _in_float32(_place_of("max")),
    "argmin": _in_float32(_place_of("min")),
    "cumulative_sum": _in_float32(_cumulative_sum),
    "cumulative_prod": _in_float32(lambda xp, x, *, axis: xp.cumprod(x, axis, x.dtype)),
    "matmul": _in_float32(lambda xp, a, b: a @ b),
    "fourier": _fourier,
    "conv": _in_float32(conv),
    "item": lambda xp, results, *, index: results[index],
    **LEARNING_KERNELS,
    **LINALG_KERNELS,
    **{op: _in_float32(kernel) for op, kernel in SEARCHING_KERNELS.items()},
}
