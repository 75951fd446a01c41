"""The standard's linear algebra extension. Each function maps over stacks of matrices.

Integers compute as float64, and 16-bit floats in float32.
"""

import math
from typing import Any, Literal, NamedTuple

from tensord.array import elementwise as ew
from tensord.array import reductions
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype, eye, full_like, matrices
from tensord.array.expr import record
from tensord.array.inspection import finfo
from tensord.array.manipulation import broadcast_to, moveaxis, reshape, stack
from tensord.array.products import matmul, matrix_transpose, tensordot, vecdot
from tensord.array.promotion import check_range
from tensord.array.reductions import widened
from tensord.array.tensor import Tensor, TensorLike
from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS, DType, real_part
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.linalg import FACTORS
from tensord.ir.shapes import Axes, as_integer, broadcast

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _factors(op: str, *operands: Tensor, **flags: bool) -> list[Tensor]:
    """Records a decomposition, and unpacks its result."""
    packed = Tensor(record(op, tuple(x._expr for x in operands), tuple(sorted(flags.items()))))
    factors, start = [], 0
    for shape in FACTORS[op](*(x.shape[-2:] for x in operands), **flags):
        stop = start + math.prod(shape)
        factors.append(reshape(packed[..., start:stop], packed.shape[:-1] + shape))
        start = stop
    return factors


def _unless(failed: Tensor, message: str, result: Tensor) -> Tensor:
    """`result`, made to depend on the check so that no program can drop it."""
    flag = astype(reductions.any(failed), dtypes.int8)
    return ew.where(Tensor(check_range(flag._expr, 0, 0, message)), math.nan, result)


def _real(x: Tensor, dtype: DType) -> Tensor:
    return astype(ew.real(x), real_part(dtype))


def _adjoint(x: Tensor) -> Tensor:
    return ew.conj(x.mT)


# Decompositions


@takes_blame
def cholesky(x: TensorLike, /, *, upper: bool = False) -> Tensor:
    """A matrix that is not positive definite, or has a NaN, fails the step."""
    wide, dtype = widened(x)
    (lower,) = _factors("cholesky", wide)
    message = "cholesky: the matrix is not positive definite"
    lower = _unless(ew.isnan(diagonal(lower)), message, lower)
    return astype(_adjoint(lower) if upper else lower, dtype)


@takes_blame
def eig(x: TensorLike, /) -> EigResult:
    """Complex eigenvalues in no set order, and a column of unit length for each."""
    return EigResult(*_factors("eig", widened(x)[0], vectors=True))


@takes_blame
def eigvals(x: TensorLike, /) -> Tensor:
    """Complex, and in no set order."""
    return _factors("eig", widened(x)[0], vectors=False)[0]


@takes_blame
def eigh(x: TensorLike, /) -> EigResult:
    """Of a Hermitian matrix: ascending eigenvalues, and a column for each."""
    wide, dtype = widened(x)
    values, vectors = _factors("eigh", wide, vectors=True)
    return EigResult(_real(values, dtype), astype(vectors, dtype))


@takes_blame
def eigvalsh(x: TensorLike, /) -> Tensor:
    """Of a Hermitian matrix, ascending."""
    wide, dtype = widened(x)
    return _real(_factors("eigh", wide, vectors=False)[0], dtype)


@takes_blame
def qr(x: TensorLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    if mode not in ("reduced", "complete"):
        raise InvalidArgumentError(f"mode is 'reduced' or 'complete', not {mode!r:.60}")
    wide, dtype = widened(x)
    return QRResult(*(astype(f, dtype) for f in _factors("qr", wide, full=mode == "complete")))


@takes_blame
def svd(x: TensorLike, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular values descend."""
    wide, dtype = widened(x)
    u, s, vh = _factors("svd", wide, full=bool(full_matrices), vectors=True)
    return SVDResult(astype(u, dtype), _real(s, dtype), astype(vh, dtype))


@takes_blame
def svdvals(x: TensorLike, /) -> Tensor:
    """In descending order."""
    wide, dtype = widened(x)
    return _real(_factors("svd", wide, full=False, vectors=False)[0], dtype)


@takes_blame
def det(x: TensorLike, /) -> Tensor:
    wide, dtype = widened(x)
    return astype(_factors("det", wide)[0], dtype)


@takes_blame
def slogdet(x: TensorLike, /) -> SlogdetResult:
    """A singular matrix gives 0 and minus infinity."""
    wide, dtype = widened(x)
    sign, logarithm = _factors("slogdet", wide)
    return SlogdetResult(astype(sign, dtype), _real(logarithm, dtype))


# Inverses


def _solved(op: str, a: Tensor, b: Tensor) -> Tensor:
    a, dtype = widened(astype(a, dtypes.promote(a.dtype, b.dtype)))
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    operands = (broadcast_to(astype(x, a.dtype), batch + x.shape[-2:]) for x in (a, b))
    solution, singular = _factors("solve", *operands)
    return astype(_unless(singular, f"{op}: the matrix is singular", solution), dtype)


@takes_blame
def solve(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """`x2` is one vector or a stack of matrices. A singular matrix fails the step."""
    a, b = matrices(x1), asarray(x2)
    return _solved("solve", a, b[:, None])[..., 0] if b.ndim == 1 else _solved("solve", a, b)


@takes_blame
def inv(x: TensorLike, /) -> Tensor:
    """A singular matrix fails the step."""
    x = matrices(x)
    return _solved("inv", x, eye(x.shape[-2], dtype=x.dtype))


def _is_significant(s: Tensor, x: Tensor, rtol: TensorLike) -> Tensor:
    """Which of the singular values of `x` count as more than zero."""
    if rtol is None:
        rtol = max(x.shape[-2:]) * finfo(s).eps
    return s > s[..., :1] * astype(rtol, s.dtype)[..., None]


@takes_blame
def pinv(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """Drops singular values up to `rtol` times the largest: by default, `max(M, N) * eps`."""
    wide, dtype = widened(x)
    u, s, vh = svd(wide, full_matrices=False)
    inverted = 1 / ew.where(_is_significant(s, wide, rtol), s, math.inf)
    return astype(_adjoint(vh) @ (inverted[..., None] * _adjoint(u)), dtype)


@takes_blame
def matrix_rank(x: TensorLike, /, *, rtol: TensorLike = None) -> Tensor:
    """Counts the singular values that `pinv` keeps."""
    wide, _ = widened(x)
    return reductions.count_nonzero(_is_significant(svdvals(wide), wide, rtol), axis=-1)


@takes_blame
def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    """A negative power of a singular matrix fails the step."""
    x, n = matrices(x), as_integer(n)
    if x.shape[-2] != x.shape[-1]:
        raise InvalidArgumentError(f"needs square matrices, not {x._expr.type}")
    if n == 0:
        return full_like(x, eye(x.shape[-1], dtype=x.dtype))
    result = base = inv(x) if n < 0 else +x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


# Products and parts


@takes_blame
def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        raise InvalidArgumentError(f"axis {axis} must have size 3")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis=axis)


@takes_blame
def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    a, b = asarray(x1), asarray(x2)
    if not a.ndim == b.ndim == 1:
        raise InvalidArgumentError("needs two vectors")
    return a[:, None] * b


@takes_blame
def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """A positive `offset` is above the main diagonal."""
    x, offset = matrices(x), as_integer(offset)
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    start, count = row * columns + column, max(min(rows - row, columns - column), 0)
    flat = reshape(x, (*batch, rows * columns))
    return flat[..., start : start + count * (columns + 1) : columns + 1]


@takes_blame
def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


# Norms


def _extreme(x: Tensor, largest: bool, axis: Axes, keepdims: bool = False) -> Tensor:
    """Of magnitudes, so the largest of none is 0, and the least is infinite."""
    if not x.size:
        return reductions.sum(x, axis=axis, keepdims=keepdims) + (0 if largest else math.inf)
    return (reductions.max if largest else reductions.min)(x, axis=axis, keepdims=keepdims)


@takes_blame
def vector_norm(
    x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    if isinstance(ord, str):
        raise InvalidArgumentError(f"ord is a number, not {ord!r:.60}")
    wide, dtype = widened(x)

    def total(terms: Tensor) -> Tensor:
        return reductions.sum(terms, axis=axis, keepdims=keepdims)

    if ord == 2:
        is_real = KINDS[wide.dtype] == "f"
        norm = ew.sqrt(total(wide**2 if is_real else ew.real(wide) ** 2 + ew.imag(wide) ** 2))
    elif ord == 1:
        norm = total(abs(wide))
    elif ord == 0:
        norm = total(wide != 0)
    elif ord in (math.inf, -math.inf):
        norm = _extreme(abs(wide), ord > 0, axis, keepdims)
    else:
        norm = total(abs(wide) ** ord) ** (1 / ord)
    return _real(norm, dtype)


@takes_blame
def matrix_norm(
    x: TensorLike, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro"
) -> Tensor:
    wide, dtype = widened(matrices(x))
    if ord == "fro":
        norm = vector_norm(wide, axis=(-2, -1))
    elif ord == "nuc":
        norm = reductions.sum(svdvals(wide), axis=-1)
    elif ord in (2, -2):
        norm = _extreme(svdvals(wide), ord == 2, -1)
    elif ord in (1, -1, math.inf, -math.inf):
        sums = reductions.sum(abs(wide), axis=-2 if ord in (1, -1) else -1)
        norm = _extreme(sums, ord in (1, math.inf), -1)
    else:
        raise InvalidArgumentError(f"ord is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r:.60}")
    return _real(norm[..., None, None] if keepdims else norm, dtype)
