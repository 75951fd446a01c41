"""Complex functions on their branch cuts, and of infinities and NaN, as the Array API has them.

NumPy follows C99 and is nearly right. XLA ignores the sign of a zero, and has its own infinities.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np

Array: TypeAlias = Any
_Unary: TypeAlias = Callable[[Array], Array]

_ODD = {"asin", "asinh", "atan", "atanh", "sin", "sinh", "tan", "tanh"}
_EVEN = {"cos", "cosh"}
_OTHERS = {"abs", "acos", "acosh", "exp", "expm1", "log", "log10", "log1p", "log2", "sign", "sqrt"}
_WRONG_IN_NUMPY = {"expm1", "sign", "tan", "tanh"}
# With one part infinite, the signs of these turn with the other, which no table can hold.
_PERIODIC = {"cos", "cosh", "exp", "expm1", "sin", "sinh"}
# One of each class of real number, in the order that `_class` gives.
_CLASSES = (0.0, -0.0, 0.5, -0.5, np.inf, -np.inf, np.nan)


def with_complex_cases(op: str, xp: ModuleType, kernel: _Unary) -> _Unary:
    """`kernel`, corrected for complex operands if `op` needs it."""
    if op not in (_WRONG_IN_NUMPY if xp is np else _ODD | _EVEN | _OTHERS):
        return kernel

    def corrected(z: Array) -> Array:
        if z.dtype.kind != "c":
            return kernel(z)
        result = kernel(z) if xp is np or op == "abs" else _by_symmetry(op, xp, kernel, z)
        is_special = ~xp.isfinite(z)
        if op in _PERIODIC:
            is_special &= xp.isnan(z) | ~(_is_ordinary(xp, z.real) | _is_ordinary(xp, z.imag))
        if xp is np or op == "sign":  # Elsewhere, a constant at zero would lose the gradient.
            is_special |= z == 0
        if xp is np and not is_special.any():
            return result
        table = xp.asarray(_table(op), result.dtype)
        return xp.where(is_special, table[_class(xp, z.real), _class(xp, z.imag)], result)

    return corrected


def _by_symmetry(op: str, xp: ModuleType, kernel: _Unary, z: Array) -> Array:
    """Computes where no part is negative, and mirrors the result."""

    def mirrored(z: Array, real: Array, imaginary: Array) -> Array:
        parts = xp.where(real, -z.real, z.real), xp.where(imaginary, -z.imag, z.imag)
        return jax.lax.complex(*parts)

    left, below = xp.signbit(z.real) & (op in _ODD | _EVEN), xp.signbit(z.imag)
    result = kernel(mirrored(z, left, below))
    return mirrored(result, left, below) if op in _ODD else mirrored(result, False, left ^ below)


def _is_ordinary(xp: ModuleType, x: Array) -> Array:
    return xp.isfinite(x) & (x != 0)


def _class(xp: ModuleType, x: Array) -> Array:
    magnitude = xp.where(xp.isinf(x), 4, xp.where(x == 0, 0, 2))
    return xp.where(xp.isnan(x), 6, magnitude + xp.signbit(x))


@functools.cache
def _table(op: str) -> Array:
    """The result for each class of real part and of imaginary part."""
    z = np.array([[complex(real, imaginary) for imaginary in _CLASSES] for real in _CLASSES])
    with np.errstate(all="ignore"):
        if op == "expm1":
            return np.exp(z) - 1
        if op == "sign":
            return np.where(np.isnan(z), complex(np.nan, np.nan), np.sign(z))
        return getattr(np, op)(z)
