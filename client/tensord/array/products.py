"""Matrix products."""

import math
from collections.abc import Sequence

from tensord.array.blame import takes_blame
from tensord.array.creation import asarray
from tensord.array.elementwise import conj
from tensord.array.manipulation import moveaxis, permute_dims, reshape
from tensord.array.tensor import Tensor, TensorLike
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import as_integer, normalize_axes
from tensord.ir.types import MAX_RANK


@takes_blame
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    return asarray(x1) @ asarray(x2)


@takes_blame
def matrix_transpose(x: TensorLike, /) -> Tensor:
    return asarray(x).mT


@takes_blame
def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    rows, columns = moveaxis(conj(x1), axis, -1), moveaxis(x2, axis, -1)
    return (rows[..., None, :] @ columns[..., None])[..., 0, 0]


@takes_blame
def tensordot(
    x1: TensorLike, x2: TensorLike, /, *, axes: int | Sequence[Sequence[int]] = 2
) -> Tensor:
    a, b = asarray(x1), asarray(x2)
    left, right = _paired(axes)
    left, right = normalize_axes(left, a.ndim), normalize_axes(right, b.ndim)
    inner = [a.shape[i] for i in left]
    if inner != [b.shape[i] for i in right]:
        raise InvalidArgumentError(
            f"axes {left} of {a._expr.type} and {right} of {b._expr.type} differ"
        )
    a = permute_dims(a, [*(i for i in range(a.ndim) if i not in left), *left])
    b = permute_dims(b, [*right, *(i for i in range(b.ndim) if i not in right)])
    rows, columns = a.shape[: a.ndim - len(inner)], b.shape[len(inner) :]
    a = reshape(a, (math.prod(rows), math.prod(inner)))
    b = reshape(b, (math.prod(inner), math.prod(columns)))
    return reshape(a @ b, rows + columns)


def _paired(axes: int | Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    if isinstance(axes, Sequence):
        if len(axes) == 2:
            return axes
    elif 0 <= as_integer(axes) <= MAX_RANK:
        return range(-axes, 0), range(axes)
    raise InvalidArgumentError(f"axes is a count or a pair of sequences, not {axes!r:.60}")
