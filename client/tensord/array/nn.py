"""Neural network functions. Layouts and defaults are PyTorch's, with `axis` for `dim`.

Those that sum or normalize work in float32 at least, and round once at the end.
"""

import math
from collections.abc import Sequence

import ml_dtypes

from tensord.array import elementwise as ew
from tensord.array import reductions
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype, iota, ones, tril
from tensord.array.expr import record
from tensord.array.manipulation import broadcast_to, reshape, take_along_axis
from tensord.array.reductions import widened
from tensord.array.tensor import Tensor, TensorLike, as_expr
from tensord.array.windows import avg_pool, conv, max_pool
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import Axes, as_integer, as_shape, normalize_axis

__all__ = [
    "attention",
    "avg_pool",
    "conv",
    "gelu",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "one_hot",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "top_k",
]


@takes_blame
def relu(x: TensorLike, /) -> Tensor:
    x = asarray(x)
    return ew.where(x <= 0, False, x)


@takes_blame
def sigmoid(x: TensorLike, /) -> Tensor:
    wide, dtype = widened(x)
    # Only ever exponentiates a non-positive number, so nothing overflows.
    small = ew.exp(ew.where(wide < 0, wide, -wide))
    return astype(ew.where(wide < 0, small, 1) / (1 + small), dtype)


@takes_blame
def silu(x: TensorLike, /) -> Tensor:
    wide, dtype = widened(x)
    return astype(wide * sigmoid(wide), dtype)


@takes_blame
def gelu(x: TensorLike, /, *, approximate: str = "none") -> Tensor:
    """Exact, or with `approximate="tanh"` as GPT-2 has it."""
    wide, dtype = widened(x)
    if approximate == "none":
        gate = ew.erf(wide * math.sqrt(0.5))
    elif approximate == "tanh":
        gate = ew.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        raise InvalidArgumentError(f"approximate is 'none' or 'tanh', not {approximate!r}")
    return astype(0.5 * wide * (1 + gate), dtype)


@takes_blame
def softmax(x: TensorLike, /, axis: Axes = -1) -> Tensor:
    wide, dtype = widened(x)
    weights = ew.exp(wide - _peak(wide, axis))
    return astype(weights / reductions.sum(weights, axis=axis, keepdims=True), dtype)


@takes_blame
def log_softmax(x: TensorLike, /, axis: Axes = -1) -> Tensor:
    wide, dtype = widened(x)
    shifted = wide - _peak(wide, axis)
    total = reductions.sum(ew.exp(shifted), axis=axis, keepdims=True)
    return astype(shifted - ew.log(total), dtype)


@takes_blame
def logsumexp(x: TensorLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    wide, dtype = widened(x)
    peak = _peak(wide, axis)
    total = reductions.sum(ew.exp(wide - peak), axis=axis, keepdims=keepdims)
    return astype(ew.log(total) + reshape(peak, total.shape), dtype)


def _peak(x: Tensor, axis: Axes) -> Tensor:
    """What to subtract so that `exp` cannot overflow."""
    if x.size == 0:
        return reductions.sum(x, axis=axis, keepdims=True)
    # It cancels out, so a gradient needn't follow it.
    peak = reductions.max(Tensor(record("stop_gradient", (x._expr,))), axis=axis, keepdims=True)
    return ew.where(ew.isfinite(peak), peak, 0)


@takes_blame
def layer_norm(
    x: TensorLike,
    /,
    normalized_shape: int | Sequence[int] | None = None,
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes over the trailing axes that have `normalized_shape`: by default, the last."""
    wide, dtype = widened(x)
    axes = _trailing_axes(wide, normalized_shape, weight, bias)
    centred = wide - reductions.mean(wide, axis=axes, keepdims=True)
    normal = rms_norm(centred, normalized_shape, weight, eps)
    return astype(normal if bias is None else normal + bias, dtype)


@takes_blame
def rms_norm(
    x: TensorLike,
    /,
    normalized_shape: int | Sequence[int] | None = None,
    weight: TensorLike = None,
    eps: float | None = None,
) -> Tensor:
    """Divides by the root mean square. `eps` defaults to the epsilon of the working dtype."""
    wide, dtype = widened(x)
    axes = _trailing_axes(wide, normalized_shape, weight)
    eps = float(ml_dtypes.finfo(wide.dtype).eps) if eps is None else eps
    normal = wide / ew.sqrt(reductions.mean(wide * wide, axis=axes, keepdims=True) + eps)
    return astype(normal if weight is None else normal * weight, dtype)


def _trailing_axes(
    x: Tensor, shape: int | Sequence[int] | None, *parameters: TensorLike
) -> tuple[int, ...]:
    sizes = x.shape[-1:] if shape is None else as_shape(shape)
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise InvalidArgumentError(f"the shape {list(x.shape)} does not end in {list(sizes)}")
    if any(p is not None and as_expr(p, copy=False).type.shape != sizes for p in parameters):
        raise InvalidArgumentError(f"a weight or bias must have the shape {list(sizes)}")
    return tuple(range(-len(sizes), 0))


@takes_blame
def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Scaled dot-product attention over `[..., positions, features]`.

    A boolean mask is true where a query may attend, and any other mask is added to the scores.
    A query that may attend to nothing gives zeros.
    """
    (q, dtype), (k, _), (v, _) = widened(query), widened(key), widened(value)
    if min(q.ndim, k.ndim, v.ndim) < (rank := 3 if enable_gqa else 2):
        raise InvalidArgumentError(f"needs tensors of rank {rank} or more")
    if enable_gqa:
        k, v = _repeat_heads(k, q.shape[-3]), _repeat_heads(v, q.shape[-3])
    scores = (q @ k.mT) * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = ew.where(tril(ones(scores.shape[-2:], dtype=dtypes.bool_)), scores, -math.inf)
    if attn_mask is not None:
        mask = asarray(attn_mask)
        is_bool = mask.dtype == dtypes.bool_
        scores = ew.where(mask, scores, -math.inf) if is_bool else scores + astype(mask, q.dtype)
    weights = ew.exp(scores - _peak(scores, -1))
    total = reductions.sum(weights, axis=-1, keepdims=True)
    return astype((weights @ v) / ew.where(total == 0, 1, total), dtype)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    *batch, groups, positions, features = x.shape
    if groups == 0 or heads % groups:
        raise InvalidArgumentError(f"{heads} heads do not divide into {groups} groups")
    spread = broadcast_to(
        x[..., None, :, :], (*batch, groups, heads // groups, positions, features)
    )
    return reshape(spread, (*batch, heads, positions, features))


@takes_blame
def top_k(
    x: TensorLike, /, k: int, axis: int = -1, *, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest elements in order, and their indices. Among equals the first comes first."""
    x = asarray(x)
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= as_integer(k) <= x.shape[axis]:
        raise InvalidArgumentError(f"cannot take {k} from axis {axis} of {x._expr.type}")
    indices = reductions.top_places(x, k, axis, largest)
    return take_along_axis(x, indices, axis=axis), indices


@takes_blame
def one_hot(x: TensorLike, /, num_classes: int, *, dtype: object = dtypes.int64) -> Tensor:
    """Adds a last axis with a 1 at each index. An index outside the classes fails the step."""
    count = as_integer(num_classes)
    message = f"one_hot: index {{}} is out of bounds for {count} classes"
    bounds = (("high", count - 1), ("low", 0), ("message", message))
    classes = Tensor(record("check_range", (as_expr(x),), bounds))
    return astype(classes[..., None] == iota(count), dtype)
