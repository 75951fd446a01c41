"""Convolution and pooling over `[batch, channels, *spatial]`, as in `torch.nn.functional`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensord.array import reductions
from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype, full, iota
from tensord.array.elementwise import maximum, minimum
from tensord.array.expr import record
from tensord.array.manipulation import concat, reshape, stack
from tensord.array.tensor import Tensor, TensorLike
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.learning import check_setting
from tensord.ir.shapes import as_integer, as_shape
from tensord.ir.types import Shape

# One integer for all spatial axes, or one for each.
Setting: TypeAlias = int | Sequence[int]


@takes_blame
def conv(
    x: TensorLike,
    /,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Setting = 1,
    padding: Setting | str = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates with `weight`, which is `[filters, channels / groups, *window]`.

    `padding` may be "valid" or "same". The batch axis is optional.
    """
    x, weight = asarray(x), asarray(weight)
    window = weight.shape[2:]
    if not 1 <= len(window) <= 3:
        raise InvalidArgumentError("the weight must have 1 to 3 spatial axes")
    if x.ndim == weight.ndim - 1:
        return conv(x[None], weight, bias, stride, padding, dilation, groups)[0]
    stride = _per_axis("stride", stride, len(window), 1)
    dilation = _per_axis("dilation", dilation, len(window), 1)
    before, after = _conv_padding(padding, window, stride, dilation)
    dtype = dtypes.promote(x.dtype, weight.dtype)
    settings = (
        ("after", after),
        ("before", before),
        ("dilation", dilation),
        ("groups", as_integer(groups)),
        ("stride", stride),
    )
    result = Tensor(record("conv", (astype(x, dtype)._expr, astype(weight, dtype)._expr), settings))
    if bias is None:
        return result
    if (bias := asarray(bias)).shape != weight.shape[:1]:
        raise InvalidArgumentError(f"the bias must have the shape [{weight.shape[0]}]")
    return result + reshape(bias, (-1, *[1] * len(window)))


def _conv_padding(
    padding: Setting | str, window: Shape, stride: Shape, dilation: Shape
) -> tuple[Shape, Shape]:
    if not isinstance(padding, str):
        both = _per_axis("padding", padding, len(window), 0)
        return both, both
    if padding == "valid":
        return _conv_padding(0, window, stride, dilation)
    if padding != "same" or set(stride) != {1}:
        raise InvalidArgumentError("padding is a size, 'valid', or with a stride of 1, 'same'")
    totals = [gap * (size - 1) for gap, size in zip(dilation, window, strict=True)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


@takes_blame
def max_pool(
    x: TensorLike,
    /,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest of each window. A single `kernel_size` is for all axes after the second."""
    peaks = asarray(x)
    if (kind := dtypes.KINDS[peaks.dtype]) not in "iuf":
        raise InvalidArgumentError(f"not defined for {dtypes.NAMES[peaks.dtype]}")
    lowest = -math.inf if kind == "f" else dtypes.integer_range(peaks.dtype)[0]
    for slide in _slides(peaks, kernel_size, stride, padding, dilation, ceil_mode):
        peaks = slide.reduce(peaks, reductions.max, lowest)
    return peaks


@takes_blame
def avg_pool(
    x: TensorLike,
    /,
    kernel_size: Setting,
    stride: Setting | None = None,
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. A single `kernel_size` is for all axes after the second."""
    total, dtype = reductions.widened(x)
    slides = _slides(total, kernel_size, stride, padding, 1, ceil_mode)
    for slide in slides:
        total = slide.reduce(total, reductions.sum, 0)
    counts = math.prod(slide.covered(total.ndim, count_include_pad) for slide in slides)
    return astype(total / asarray(counts, dtype=total.dtype), dtype)


class _Slide(NamedTuple):
    """A window's way along one axis. Pooling a box is pooling along each of its axes in turn."""

    axis: int
    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def stops(self) -> int:
        whole, rest = divmod(self.length + 2 * self.padding - self.reach, self.stride)
        # A last window may hang over the end, but it must start before the padding does.
        starts_inside = (whole + 1) * self.stride < self.padding + self.length
        return whole + 1 + bool(self.ceil_mode and rest and starts_inside)

    def covered(self, rank: int, with_padding: bool) -> Any:
        """How many elements each window has: one number, or a tensor along its axis."""
        margin = self.padding if with_padding else 0
        last_end = (self.stops - 1) * self.stride - self.padding + self.size
        if margin == self.padding and last_end <= self.length + margin:
            return self.size
        starts = iota(self.stops) * self.stride - self.padding
        counts = minimum(starts + self.size, self.length + margin) - maximum(starts, -margin)
        return reshape(counts, (self.stops, *[1] * (rank - self.axis - 1)))

    def reduce(self, x: Tensor, reduction: Callable[..., Tensor], fill: float) -> Tensor:
        last_start = (self.stops - 1) * self.stride
        x = self._part(self._padded(x, last_start + self.reach, fill), 0, last_start + self.reach)
        if self.dilation == 1 and (self.stride == self.size or self.stops == 1):
            shape = (*x.shape[: self.axis], self.stops, self.size, *x.shape[self.axis + 1 :])
            return reduction(reshape(x, shape), axis=self.axis + 1)
        offsets = range(0, self.reach, self.dilation)
        shifted = [self._part(x, i, i + last_start + 1, self.stride) for i in offsets]
        return reduction(stack(shifted), axis=0)

    def _padded(self, x: Tensor, length: int, fill: float) -> Tensor:
        def margin(size: int) -> list[Tensor]:
            shape = (*x.shape[: self.axis], size, *x.shape[self.axis + 1 :])
            return [full(shape, fill, dtype=x.dtype)] if size > 0 else []

        parts = [*margin(self.padding), x, *margin(length - self.padding - self.length)]
        return concat(parts, axis=self.axis) if len(parts) > 1 else x

    def _part(self, x: Tensor, start: int, stop: int, step: int = 1) -> Tensor:
        return x[(*[slice(None)] * self.axis, slice(start, stop, step))]


def _slides(
    x: Tensor,
    size: Setting,
    stride: Setting | None,
    padding: Setting,
    dilation: Setting,
    ceil_mode: bool,
) -> list[_Slide]:
    rank = len(size) if isinstance(size, Sequence) else x.ndim - 2
    if not 1 <= rank <= 3 or x.ndim - rank not in (1, 2) or 0 in x.shape[-rank:]:
        raise InvalidArgumentError("needs [batch, channels] and 1 to 3 non-empty spatial axes")
    settings = zip(
        _per_axis("kernel_size", size, rank, 1),
        _per_axis("stride", size if stride is None else stride, rank, 1),
        _per_axis("padding", padding, rank, 0),
        _per_axis("dilation", dilation, rank, 1),
        strict=True,
    )
    slides = [
        _Slide(axis, x.shape[axis], *setting, ceil_mode)
        for axis, setting in enumerate(settings, x.ndim - rank)
    ]
    if any(2 * slide.padding > slide.size for slide in slides):
        raise InvalidArgumentError("the padding must be at most half of kernel_size")
    if any(slide.stops < 1 for slide in slides):
        raise InvalidArgumentError("the window is larger than the padded input")
    return slides


def _per_axis(name: str, setting: Setting, rank: int, least: int) -> Shape:
    values = as_shape(setting)
    values = values * rank if len(values) == 1 else values
    check_setting(name, values, rank, least)
    return values
