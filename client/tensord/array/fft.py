"""The standard's Fourier transform extension.

Integers compute as float64, and 16-bit floats as float32. An axis is cut or padded with zeros to
the length that `n` or `s` gives.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from tensord.array.blame import takes_blame
from tensord.array.creation import asarray, astype, iota, zeros
from tensord.array.elementwise import conj, where
from tensord.array.expr import record
from tensord.array.manipulation import concat, roll
from tensord.array.reductions import widened
from tensord.array.tensor import Tensor, TensorLike
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.fourier import MAX_AXES, spectrum_lengths
from tensord.ir.shapes import Axes, as_integer, as_shape, normalize_axes
from tensord.ir.types import Shape

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm: TypeAlias = Literal["backward", "ortho", "forward"]
Sizes: TypeAlias = Sequence[int] | None

_OPPOSITE = {"backward": "forward", "forward": "backward"}


def _transform(kind: str, signal: TensorLike, s: Axes, axes: Axes, norm: str) -> Tensor:
    x, _ = widened(signal)
    if kind != "rfftn":
        x = astype(x, dtypes.promote(x.dtype, dtypes.complex64))
    if axes is None and s is not None:
        axes = range(-len(as_shape(s)), 0)
    axes = normalize_axes(axes, x.ndim)
    if not axes:
        if kind in ("fftn", "ifftn"):
            return x
        raise InvalidArgumentError("needs an axis to transform")
    lengths = _lengths(kind, x, s, axes)
    fitted = spectrum_lengths(lengths) if kind == "irfftn" else lengths
    for axis, length in zip(axes, fitted, strict=True):
        x = _resized(x, axis, length)
    return _recorded(kind, x, lengths, axes, norm)


def _lengths(kind: str, x: Tensor, s: Axes, axes: Shape) -> Shape:
    whole = [x.shape[axis] for axis in axes]
    if s is None:
        lengths = (*whole[:-1], 2 * (whole[-1] - 1) if kind == "irfftn" else whole[-1])
    elif len(given := as_shape(s)) == len(axes):
        lengths = tuple(size if n == -1 else n for n, size in zip(given, whole, strict=True))
    else:
        raise InvalidArgumentError(f"{given} and the axes {axes} differ in length")
    if min(lengths) < 1:
        raise InvalidArgumentError(f"cannot transform {min(lengths)} points")
    return lengths


def _resized(x: Tensor, axis: int, length: int) -> Tensor:
    missing = length - x.shape[axis]
    if missing <= 0:
        return x[(*[slice(None)] * axis, slice(length))] if missing else x
    padding = zeros((*x.shape[:axis], missing, *x.shape[axis + 1 :]), dtype=x.dtype)
    return concat([x, padding], axis=axis)


def _recorded(kind: str, x: Tensor, lengths: Shape, axes: Shape, norm: str) -> Tensor:
    if len(axes) <= MAX_AXES:
        attributes = ("axes", axes), ("kind", kind), ("lengths", lengths), ("norm", norm)
        return Tensor(record("fourier", (x._expr,), attributes))
    # A transform separates by axis. Only the last axis is real, so it meets the real signal.
    leading, last = (lengths[:-1], axes[:-1], norm), (lengths[-1:], axes[-1:], norm)
    if kind in ("fftn", "rfftn"):
        return _recorded("fftn", _recorded(kind, x, *last), *leading)
    return _recorded(kind, _recorded("ifftn", x, *leading), *last)


@takes_blame
def fft(
    x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    return _transform("fftn", x, n, axis, norm)


@takes_blame
def ifft(
    x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    return _transform("ifftn", x, n, axis, norm)


@takes_blame
def rfft(
    x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """Of a real signal: the non-negative frequencies."""
    return _transform("rfftn", x, n, axis, norm)


@takes_blame
def irfft(
    x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """A real signal of `n` points: by default, an even number."""
    return _transform("irfftn", x, n, axis, norm)


@takes_blame
def hfft(
    x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    """The real spectrum of a Hermitian signal, given by its first half."""
    return _transform("irfftn", conj(x), n, axis, _OPPOSITE.get(norm, norm))


@takes_blame
def ihfft(
    x: TensorLike, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward"
) -> Tensor:
    return conj(_transform("rfftn", x, n, axis, _OPPOSITE.get(norm, norm)))


@takes_blame
def fftn(
    x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward"
) -> Tensor:
    return _transform("fftn", x, s, axes, norm)


@takes_blame
def ifftn(
    x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward"
) -> Tensor:
    return _transform("ifftn", x, s, axes, norm)


@takes_blame
def rfftn(
    x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward"
) -> Tensor:
    """Of a real signal: the last axis keeps its non-negative frequencies."""
    return _transform("rfftn", x, s, axes, norm)


@takes_blame
def irfftn(
    x: TensorLike, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward"
) -> Tensor:
    """A real signal, by default of even length along the last axis."""
    return _transform("irfftn", x, s, axes, norm)


def _frequencies(cycles: Tensor, n: int, d: float, dtype: Any, device: Any) -> Tensor:
    if n < 1:
        raise InvalidArgumentError(f"cannot transform {n} points")
    if dtype is not None and dtypes.KINDS[dtypes.as_dtype(dtype)] != "f":
        raise InvalidArgumentError(f"frequencies are real floats, not {dtype}")
    return asarray(cycles / (float(n) * d), dtype=dtype, device=device)


@takes_blame
def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each point of `fft`, for samples that are `d` apart."""
    places = iota(as_integer(n))
    return _frequencies(where(places < (n + 1) // 2, places, places - n), n, d, dtype, device)


@takes_blame
def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Tensor:
    """The frequency of each point of `rfft`, for samples that are `d` apart."""
    return _frequencies(iota(as_integer(n) // 2 + 1), n, d, dtype, device)


def _shifted(x: Tensor, axes: Axes, direction: int) -> Tensor:
    axes = normalize_axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axis=axes)


@takes_blame
def fftshift(x: TensorLike, /, *, axes: Axes = None) -> Tensor:
    """Moves the zero frequency to the middle."""
    return _shifted(asarray(x), axes, 1)


@takes_blame
def ifftshift(x: TensorLike, /, *, axes: Axes = None) -> Tensor:
    """Moves the zero frequency from the middle to the start."""
    return _shifted(asarray(x), axes, -1)
