"""Making tensors. A filled tensor is a program, so it sends no data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensord.array import promotion
from tensord.array.blame import takes_blame
from tensord.array.elementwise import where
from tensord.array.expr import HOST, record
from tensord.array.tensor import Tensor, TensorLike, as_expr, placed
from tensord.ir import dtypes
from tensord.ir.dtypes import as_dtype
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import as_integer, as_shape


@takes_blame
def asarray(
    obj: TensorLike, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Tensor:
    """A tensor of `obj` as it is now: later changes to an array don't reach it."""
    target = None if dtype is None else as_dtype(dtype)
    expr = as_expr(obj, target)
    target = expr.type.dtype if target is None else target
    converted = promotion.astype(promotion.cast(expr, target) if expr.weak else expr, target)
    if copy is False and (converted is not expr or not isinstance(obj, Tensor)):
        raise InvalidArgumentError("this needs a copy, but copy=False")
    if isinstance(obj, Tensor) and converted is expr and not copy and device in (None, obj.device):
        return obj if device is None or expr.device is not HOST else placed(expr, device)
    return placed(converted, device)


@takes_blame
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor of another library's array in host memory."""
    if not isinstance(x, Tensor):
        return asarray(np.from_dlpack(x), device=device, copy=copy)
    moved = x if device is None or copy is False else x.to_device(device)
    return asarray(moved, device=device, copy=copy)


@takes_blame
def astype(x: TensorLike, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """Casts. A float that an integer dtype cannot hold saturates, and NaN becomes 0."""
    source = as_expr(x)
    expr = promotion.astype(source, as_dtype(dtype))
    return asarray(x, device=device) if not copy and expr is source else placed(expr, device)


@takes_blame
def full(
    shape: int | Sequence[int], fill_value: TensorLike, *, dtype: Any = None, device: Any = None
) -> Tensor:
    fill = asarray(fill_value, dtype=dtype)._expr
    return placed(record("broadcast_to", (fill,), (("shape", as_shape(shape)),)), device)


@takes_blame
def zeros(shape: int | Sequence[int], *, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, False, dtype=_number_dtype("zeros", dtype), device=device)


@takes_blame
def ones(shape: int | Sequence[int], *, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, True, dtype=_number_dtype("ones", dtype), device=device)


@takes_blame
def empty(shape: int | Sequence[int], *, dtype: Any = None, device: Any = None) -> Tensor:
    """The same as `zeros`: the server never shows uninitialized memory."""
    return zeros(shape, dtype=dtype, device=device)


def _number_dtype(op: str, spec: Any) -> dtypes.DType:
    dtype = dtypes.float64 if spec is None else as_dtype(spec)
    if dtype == dtypes.string:
        raise InvalidArgumentError(f"{op}: not defined for string")
    return dtype


@takes_blame
def full_like(
    x: TensorLike, /, fill_value: TensorLike, *, dtype: Any = None, device: Any = None
) -> Tensor:
    like = as_expr(x, copy=False)
    return full(
        like.type.shape,
        fill_value,
        dtype=like.type.dtype if dtype is None else dtype,
        device=like.device.session if device is None else device,
    )


@takes_blame
def ones_like(x: TensorLike, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    return fill_like("ones_like", x, True, dtype, device)


@takes_blame
def empty_like(x: TensorLike, /, *, dtype: Any = None, device: Any = None) -> Tensor:
    return fill_like("empty_like", x, False, dtype, device)


def fill_like(op: str, x: TensorLike, fill: bool, dtype: Any, device: Any) -> Tensor:
    dtype = _number_dtype(op, as_expr(x, copy=False).type.dtype if dtype is None else dtype)
    return full_like(x, fill, dtype=dtype, device=device)


def iota(size: int) -> Tensor:
    return Tensor(record("iota", (), (("size", size),)))


@takes_blame
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    start, stop, step = map(_real, (0, start, step) if stop is None else (start, stop, step))
    if step == 0 or not math.isfinite((stop - start) / step):
        raise InvalidArgumentError(f"cannot step from {start} to {stop} by {step}")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        steps = iota(max(0, -((start - stop) // step)))
        if dtype is not None and dtypes.KINDS[as_dtype(dtype)] in "fc":
            steps = astype(steps, dtypes.float64)
        else:  # Sums wrap, so uint64 values beyond int64 come out right after the cast.
            start, step = ((n + 2**63) % 2**64 - 2**63 for n in (start, step))
    else:
        steps = astype(iota(max(0, math.ceil((stop - start) / step))), dtypes.float64)
    values = steps if step == 1 else steps * step
    return asarray(values if start == 0 else values + start, dtype=dtype, device=device)


def _real(number: Any) -> float:
    if type(number) is int:
        return number
    scalar = Tensor(as_expr(number))
    if scalar.ndim or dtypes.KINDS[scalar.dtype] not in "biuf":
        raise InvalidArgumentError(f"expected a real number, not {number!r:.60}")
    return scalar.item()  # type: ignore[no-any-return]


@takes_blame
def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Tensor:
    positions = iota(as_integer(num))
    step = (stop - start) / max(num - endpoint, 1)
    values = astype(positions, dtypes.float64) * step + start
    if endpoint and num > 1:
        values = where(positions == num - 1, stop, values)
    return asarray(values, dtype=dtype, device=device)


def _diagonal(rows: int, columns: int, k: int) -> tuple[Tensor, Tensor]:
    """Each column's number, and for each row the column at which it meets diagonal `k`."""
    rows, columns, k = as_shape((rows, columns, k))
    return iota(columns), iota(rows)[:, None] + max(-rows, min(k, columns))


@takes_blame
def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Tensor:
    column, crossing = _diagonal(n_rows, n_rows if n_cols is None else n_cols, k)
    return astype(column == crossing, _number_dtype("eye", dtype), device=device)


@takes_blame
def tril(x: TensorLike, /, *, k: int = 0) -> Tensor:
    x = matrices(x)
    column, crossing = _diagonal(x.shape[-2], x.shape[-1], k)
    return where(column <= crossing, x, False)


@takes_blame
def triu(x: TensorLike, /, *, k: int = 0) -> Tensor:
    x = matrices(x)
    column, crossing = _diagonal(x.shape[-2], x.shape[-1], k)
    return where(column >= crossing, x, False)


def matrices(x: TensorLike) -> Tensor:
    tensor = asarray(x)
    if tensor.ndim < 2:
        raise InvalidArgumentError(f"needs rank 2 or more, not {tensor._expr.type}")
    return tensor
