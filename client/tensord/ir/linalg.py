"""The type rules of matrix decompositions, over stacks of matrices.

A node has one result, so a decomposition flattens its factors and joins them along the last axis.
`FACTORS` gives their shapes to the rule, to the kernel that packs and to the client that unpacks.
"""

import functools
import math
from collections.abc import Callable

from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import Shape, TensorType

_LAPACK_DTYPES = (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)
# LAPACK counts in 32 bits, and its workspaces are several times a matrix.
_MAX_ELEMENTS = 1 << 28


def _eigen(a: Shape, /, *, vectors: bool) -> list[Shape]:
    return [a[:1], a] if vectors else [a[:1]]


def _qr(a: Shape, /, *, full: bool) -> list[Shape]:
    inner = a[0] if full else min(a)
    return [(a[0], inner), (inner, a[1])]


def _svd(a: Shape, /, *, full: bool, vectors: bool) -> list[Shape]:
    left, right = a if full else (min(a), min(a))
    return [(a[0], left), (min(a),), (right, a[1])] if vectors else [(min(a),)]


def _solve(a: Shape, b: Shape, /) -> list[Shape]:
    """The solution, and 1 if the matrix is singular."""
    if a[0] != b[0]:
        raise InvalidArgumentError(f"{a[0]} equations cannot have {b[0]} right-hand sides")
    return [b, ()]


# From the shape of one matrix of each operand, and the attributes.
FACTORS: dict[str, Callable[..., list[Shape]]] = {
    "cholesky": lambda a, /: [a],
    "det": lambda a, /: [()],
    "eig": _eigen,
    "eigh": _eigen,
    "qr": _qr,
    "slogdet": lambda a, /: [(), ()],
    "solve": _solve,
    "svd": _svd,
}


def _decomposition(op: str, x: TensorType, /, *others: TensorType, **flags: bool) -> TensorType:
    for operand in (x, *others):
        if len(operand.shape) < 2:
            raise InvalidArgumentError(f"needs rank 2 or more, not {operand}")
        if operand.dtype not in _LAPACK_DTYPES:
            raise InvalidArgumentError(f"not defined for {dtypes.NAMES[operand.dtype]}")
        if (operand.dtype, operand.shape[:-2]) != (x.dtype, x.shape[:-2]):
            raise InvalidArgumentError(f"{x} and {operand} must have one dtype and one stack")
    if op not in ("qr", "svd") and x.shape[-2] != x.shape[-1]:
        raise InvalidArgumentError(f"needs square matrices, not {x}")
    if any(type(flag) is not bool for flag in flags.values()):
        raise InvalidArgumentError(f"{', '.join(flags):.60} must be bools")
    matrices = [operand.shape[-2:] for operand in (x, *others)]
    factors = FACTORS[op](*matrices, **flags)
    if max(map(math.prod, matrices + factors)) > _MAX_ELEMENTS:
        raise InvalidArgumentError(f"a matrix or factor of {x} has over {_MAX_ELEMENTS} elements")
    dtype = dtypes.promote(x.dtype, dtypes.complex64) if op == "eig" else x.dtype
    return TensorType(dtype, (*x.shape[:-2], sum(map(math.prod, factors))))


LINALG_RULES = {op: functools.partial(_decomposition, op) for op in FACTORS}
