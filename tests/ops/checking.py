"""Compares many results in one step, since each program costs a compile."""

import ml_dtypes
import numpy as np

import tensord as td

SIGNED = [td.int8, td.int16, td.int32, td.int64]
UNSIGNED = [td.uint8, td.uint16, td.uint32, td.uint64]
HALVES = [td.float16, td.bfloat16]
INTEGERS = SIGNED + UNSIGNED
FLOATS = [*HALVES, td.float32, td.float64]
COMPLEX = [td.complex64, td.complex128]
NUMBERS = [td.bool, *INTEGERS, *FLOATS, *COMPLEX]

# XLA hands arrays of 4,096 elements or more to other code than smaller ones.
LARGE = 5000


def check(cases, *, ulps=0, normwise=False):
    """`cases` maps a label to a tensor and the array that it must equal.

    Dtypes, shapes and the signs of zeros count. Floats may be off by `ulps` epsilons.
    With `normwise`, those are epsilons of the largest element or of 1, and zeros have no sign.
    """
    assert cases
    results = td.Optional(*[tensor for tensor, _ in cases.values()]).numpy()
    problems = [
        f"{label}: {problem}"
        for (label, (_, expected)), result in zip(cases.items(), results, strict=True)
        if (problem := _difference(result, np.asarray(expected), ulps, normwise))
    ]
    assert not problems, "\n".join(problems)


@np.errstate(all="ignore")
def _difference(result, expected, ulps, normwise):
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return f"{result.dtype}{result.shape} instead of {expected.dtype}{expected.shape}"
    if result.dtype in FLOATS + COMPLEX:
        same = _are_close(result, expected, ulps, normwise)
    else:
        same = np.asarray(result == expected)
    if same.all():
        return None
    wrong = np.flatnonzero(~same)[:6]
    return f"{result.ravel()[wrong]} instead of {expected.ravel()[wrong]} at {wrong}"


def _are_close(result, expected, ulps, normwise):
    info = ml_dtypes.finfo(expected.dtype)
    wide = td.complex128 if expected.dtype in COMPLEX else td.float64
    a, b = result.astype(wide), expected.astype(wide)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    if normwise:
        scale = np.max(abs(b), initial=1, where=np.isfinite(b))
        return same | (abs(a - b) <= ulps * float(info.eps) * scale)
    if ulps:
        # Arithmetic may flush what is below the smallest normal number.
        allowed = ulps * float(info.eps) * abs(b) + float(info.smallest_normal) * (b != 0)
        same |= np.isfinite(b) & (abs(a - b) <= allowed)
    return same if wide == td.complex128 else same & ((b != 0) | (np.signbit(a) == np.signbit(b)))


def edge_values(dtype):
    """Ordinary numbers, and those at which implementations tend to part ways."""
    if dtype == td.bool:
        return np.array([False, True])
    if dtype in INTEGERS:
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
        values = [0, 1, 2, 3, 7, 41, 64, 100, bits - 1, bits, bits + 1, high - 1, high]
        return np.array(values + ([-1, -2, -7, -41, low + 1, low] if low else []), dtype)
    if dtype in COMPLEX:
        return np.array([0, 1, -1, 1j, -1j, 2, -2, 0.5 + 1.5j, -2.5 + 0.25j, 3 - 4j], dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    magnitudes = [0.0, 2**-10, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7, 41, 1000, largest, np.inf]
    return np.array([*magnitudes, *(-float(m) for m in magnitudes), np.nan]).astype(dtype)


def all_pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values, indexing="ij")]


def sample(*shape, dtype=td.float32):
    """Seeded multiples of a quarter from 1 to 9, whose sums and products are mostly exact."""
    rng = np.random.default_rng(shape)
    real, imaginary = rng.integers(4, 37, (2, *shape)) / 4
    return np.asarray(real + 1j * imaginary if dtype in COMPLEX else real).astype(dtype)


def strings(*shape):
    words = [b"", b"a\0", b"\xff\xfe", b"word"]
    items = [words[i % 4] + b"x" * (i // 4) for i in range(np.prod(shape, dtype=int))]
    return np.array(items, object).reshape(shape)
