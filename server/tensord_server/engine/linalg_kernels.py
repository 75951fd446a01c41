"""The kernels of matrix decompositions. Each gives its factors, which `_packed` joins.

None raises. A failure is NaN or a flag in the result, for the graph to check.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np

from tensord.ir.linalg import FACTORS, LINALG_RULES
from tensord.ir.types import TensorType

Array: TypeAlias = Any
_Decompose: TypeAlias = Callable[..., Sequence[Array]]


def _packed(
    op: str, decompose: _Decompose, xp: ModuleType, *operands: Array, **flags: bool
) -> Array:
    dtype, shape = LINALG_RULES[op](*(TensorType(x.dtype, x.shape) for x in operands), **flags)
    if operands[0].size == 0:
        same_for_all = xp.concatenate(_of_nothing(op, xp, *operands, **flags))
        return xp.broadcast_to(same_for_all.astype(dtype), shape)
    with contextlib.suppress(np.linalg.LinAlgError):
        factors = decompose(xp, *operands, **flags)
        flat = [f.reshape(*shape[:-1], f.size // math.prod(shape[:-1])) for f in factors]
        return (xp.concatenate(flat, axis=-1) if flat[1:] else flat[0]).astype(dtype, copy=False)
    # NumPy gives up on the whole stack, and XLA only on the matrix at fault.
    if len(shape) == 1:
        return np.full(shape, np.nan, dtype)
    return np.stack([_packed(op, decompose, np, *x, **flags) for x in zip(*operands, strict=True)])


def _of_nothing(op: str, xp: ModuleType, *operands: Array, **flags: bool) -> list[Array]:
    """The flat factors of an empty matrix: any basis is the identity, and the determinant is 1."""
    if op in ("det", "slogdet"):
        return [xp.ones(1), xp.zeros(int(op == "slogdet"))]
    shapes = FACTORS[op](*(x.shape[-2:] for x in operands), **flags)
    return [(xp.eye(*s) if len(s) == 2 else xp.zeros(s)).ravel() for s in shapes]


def _if_finite(decompose: _Decompose) -> _Decompose:
    """Gives NaN for a matrix with a NaN or an infinity, on which LAPACK may iterate for ever."""

    def guarded(xp: ModuleType, x: Array, **flags: bool) -> Sequence[Array]:
        is_finite = xp.isfinite(x).all(axis=(-2, -1))
        if xp is np and is_finite.all():
            return decompose(xp, x, **flags)

        def kept(array: Array, otherwise: float) -> Array:
            mask = is_finite.reshape(is_finite.shape + (1,) * (array.ndim - is_finite.ndim))
            return xp.where(mask, array, otherwise)

        return [kept(factor, np.nan) for factor in decompose(xp, kept(x, 0), **flags)]

    return guarded


def _hermitian(x: Array) -> Array:
    """NumPy reads one triangle. JAX averages the two, as its gradients assume, but can overflow."""
    half = x * 0.5
    return half + half.mT.conj()


def _cholesky(xp: ModuleType, x: Array) -> Sequence[Array]:
    if xp is np:
        return [np.linalg.cholesky(_hermitian(x))]
    return [jax.lax.linalg.cholesky(_hermitian(x), symmetrize_input=False)]


def _eig(xp: ModuleType, x: Array, *, vectors: bool) -> Sequence[Array]:
    return [*xp.linalg.eig(x)] if vectors else [xp.linalg.eigvals(x)]


def _eigh(xp: ModuleType, x: Array, *, vectors: bool) -> Sequence[Array]:
    x, options = _hermitian(x), {} if xp is np else {"symmetrize_input": False}
    return [*xp.linalg.eigh(x, **options)] if vectors else [xp.linalg.eigvalsh(x, **options)]


def _qr(xp: ModuleType, x: Array, *, full: bool) -> Sequence[Array]:
    # Where the two modes are the same, ask for the one that JAX can differentiate.
    return [*xp.linalg.qr(x, "complete" if full and x.shape[-2] > x.shape[-1] else "reduced")]


def _svd(xp: ModuleType, x: Array, *, full: bool, vectors: bool) -> Sequence[Array]:
    if not vectors:
        return [xp.linalg.svd(x, compute_uv=False)]
    return [*xp.linalg.svd(x, full_matrices=full and x.shape[-2] != x.shape[-1])]


def _solve(xp: ModuleType, a: Array, b: Array) -> Sequence[Array]:
    if xp is np:
        return _solve_each(a, b)
    lu, pivots = jax.scipy.linalg.lu_factor(a)
    is_singular = (xp.linalg.diagonal(lu) == 0).any(axis=-1)
    return [jax.scipy.linalg.lu_solve((lu, pivots), b) if b.size else b, is_singular]


def _solve_each(a: Array, b: Array) -> Sequence[Array]:
    """By the routines that XLA calls, so that the tiers find the same matrices singular.

    NumPy's own are another build, and work in 64 bits whatever the dtype.
    """
    import scipy.linalg  # Slow to import, and rarely needed.

    factor, substitute = scipy.linalg.get_lapack_funcs(("getrf", "getrs"), (a,))
    solution, is_singular = np.empty(b.shape, b.dtype), np.empty(a.shape[:-2], bool)
    for place in np.ndindex(is_singular.shape):
        lu, pivots, is_singular[place] = factor(a[place])
        if b.size:
            solution[place], _ = substitute(lu, pivots, b[place])
    return [solution, is_singular]


_DECOMPOSITIONS: dict[str, _Decompose] = {
    "cholesky": _cholesky,
    "det": lambda xp, x: [xp.linalg.det(x)],
    "eig": _if_finite(_eig),
    "eigh": _if_finite(_eigh),
    "qr": _qr,
    "slogdet": lambda xp, x: xp.linalg.slogdet(x),
    "solve": _solve,
    "svd": _if_finite(_svd),
}
LINALG_KERNELS = {op: functools.partial(_packed, op, f) for op, f in _DECOMPOSITIONS.items()}
