"""The type rule of the discrete Fourier transform."""

from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import normalize_axes
from tensord.ir.types import Shape, TensorType, checked_shape

NORMS = ("backward", "ortho", "forward")
# XLA transforms no more at once.
MAX_AXES = 3

_REAL, _COMPLEX = (dtypes.float32, dtypes.float64), (dtypes.complex64, dtypes.complex128)
_TAKES = {"fftn": _COMPLEX, "ifftn": _COMPLEX, "rfftn": _REAL, "irfftn": _COMPLEX}


def fourier_rule(
    x: TensorType, /, *, axes: tuple[int, ...], kind: str, lengths: Shape, norm: str
) -> TensorType:
    """`lengths` are those of the signal along `axes`. The operand already fits them."""
    if x.dtype not in _TAKES.get(kind, ()):
        raise InvalidArgumentError(f"there is no transform {kind!r:.60} of {x}")
    if norm not in NORMS:
        raise InvalidArgumentError(f"norm is one of {', '.join(NORMS)}, not {norm!r:.60}")
    if normalize_axes(axes, len(x.shape)) != axes or not 0 < len(checked_shape(axes)) <= MAX_AXES:
        raise InvalidArgumentError(f"takes 1 to {MAX_AXES} normalized axes, not {axes}")
    if len(checked_shape(lengths)) != len(axes) or 0 in lengths:
        raise InvalidArgumentError(f"each axis needs a positive length, not {lengths}")
    halved = spectrum_lengths(lengths)
    if tuple(x.shape[axis] for axis in axes) != (halved if kind == "irfftn" else lengths):
        raise InvalidArgumentError(f"{x} does not fit the lengths {lengths} along {axes}")
    sizes = dict(zip(axes, halved if kind == "rfftn" else lengths, strict=True))
    dtype = dtypes.promote(x.dtype, dtypes.complex64)
    return TensorType(
        dtypes.real_part(dtype) if kind == "irfftn" else dtype,
        tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape)),
    )


def spectrum_lengths(lengths: Shape) -> Shape:
    """Those of a real signal's spectrum, which leaves out the last axis's negative frequencies."""
    return (*lengths[:-1], lengths[-1] // 2 + 1)
