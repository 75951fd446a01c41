"""The type rules of the primitives behind convolution, random numbers and `stop_gradient`."""

from collections.abc import Callable

from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import Shape, TensorType

KEY = TensorType(dtypes.uint32, (2,))

# XLA multiplies a window's settings with sizes, and doesn't check for overflow.
_MAX_SETTING = 2**24


def check_setting(name: str, values: Shape, count: int, least: int) -> None:
    """Raises unless there is an integer in range for each of `count` spatial axes."""
    fits = isinstance(values, tuple) and len(values) == count
    if not (fits and all(type(n) is int and least <= n <= _MAX_SETTING for n in values)):
        raise InvalidArgumentError(
            f"{name} must be {count} integers from {least} to {_MAX_SETTING}, not {values!r:.60}"
        )


def _conv(
    x: TensorType,
    weight: TensorType,
    /,
    *,
    before: Shape,
    after: Shape,
    stride: Shape,
    dilation: Shape,
    groups: int,
) -> TensorType:
    """`before` and `after` are the padding of each spatial axis."""
    problem = f"cannot convolve {x} with {weight}"
    if x.dtype != weight.dtype or KINDS[x.dtype] != "f":
        raise InvalidArgumentError(f"{problem}: they must have one float dtype")
    if not 3 <= len(x.shape) == len(weight.shape) <= 5 or 0 in (*x.shape[1:], *weight.shape):
        raise InvalidArgumentError(f"{problem}: they need the same 1 to 3 non-empty spatial axes")
    (batch, channels, *sizes), (filters, group_channels, *window) = x.shape, weight.shape
    if type(groups) is not int or channels != groups * group_channels or filters % groups:
        raise InvalidArgumentError(f"{problem}: the channels do not fit groups={groups!r:.20}")
    check_setting("padding", before, len(sizes), 0)
    check_setting("padding", after, len(sizes), 0)
    check_setting("stride", stride, len(sizes), 1)
    check_setting("dilation", dilation, len(sizes), 1)
    slack = [
        before[i] + size + after[i] - dilation[i] * (window[i] - 1) - 1
        for i, size in enumerate(sizes)
    ]
    if min(slack) < 0:
        raise InvalidArgumentError(f"{problem}: the window is larger than the padded input")
    counts = [room // step + 1 for room, step in zip(slack, stride, strict=True)]
    return TensorType(x.dtype, (batch, filters, *counts))


def _threefry(key: TensorType, counters: TensorType, /) -> TensorType:
    """Encrypts each counter with Threefry-2x32, whose first word is the high half."""
    if key != KEY:
        raise InvalidArgumentError(f"a key is {KEY}, not {key}; make one with td.random.key")
    if counters.dtype != dtypes.uint64:
        raise InvalidArgumentError(f"counters must be uint64, not {counters}")
    return counters


def _erfinv(x: TensorType, /) -> TensorType:
    if x.dtype != dtypes.float64:
        raise InvalidArgumentError(f"takes float64, not {x}")
    return x


LEARNING_RULES: dict[str, Callable[..., TensorType]] = {
    "conv": _conv,
    "erfinv": _erfinv,
    "stop_gradient": lambda x, /: x,
    "threefry": _threefry,
}
