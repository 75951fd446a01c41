"""A call of every op, written against a namespace: tensord, NumPy or JAX's NumPy.

A call's other parameters name its operands: see `operands`.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

OpCall = Callable[..., Any]


def operands(side: int) -> dict[str, np.ndarray]:
    rng, shape = np.random.default_rng(0), (side, side)
    x, y = rng.uniform(0.1, 0.9, (2, *shape)).astype(np.float32)
    i, j = rng.integers(1, 31, (2, *shape), np.int32)
    return {
        "x": x,
        "y": y,
        "i": i,
        "j": j,
        "p": x > 0.5,
        "q": y > 0.5,
        "z": x + 1j * y,
        "row": np.sort(x[0]),
        "places": rng.integers(0, side, shape),
        "triples": x.ravel()[: x.size // 3 * 3].reshape(-1, 3),
        "definite": (x + x.T) / side + np.eye(side, dtype=np.float32),
    }


def each(names: str, call: Callable[[OpCall], OpCall]) -> dict[str, Callable[[Any], OpCall]]:
    """For each name, what turns a namespace into the call of its function of that name."""
    return {n: lambda xp, n=n: call(operator.attrgetter(n)(xp)) for n in names.split()}


class Group(NamedTuple):
    # The side of a large matrix: less for the ops that cost more for each element.
    side: int
    calls: dict[str, Callable[[Any], OpCall]]


ELEMENTWISE = {
    **each(
        "abs acos asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log "
        "log10 log1p log2 negative positive reciprocal round sign signbit sin sinh sqrt square "
        "tan tanh trunc",
        lambda f: lambda x: f(x),
    ),
    **each("acosh", lambda f: lambda x: f(x + 1)),
    **each(
        "add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal "
        "logaddexp maximum minimum multiply nextafter not_equal pow remainder subtract",
        lambda f: lambda x, y: f(x, y),
    ),
    **each(
        "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor",
        lambda f: lambda i, j: f(i, j),
    ),
    **each("bitwise_invert", lambda f: lambda i: f(i)),
    **each("logical_and logical_or logical_xor", lambda f: lambda p, q: f(p, q)),
    **each("logical_not", lambda f: lambda p: f(p)),
    **each("conj imag real", lambda f: lambda z: f(z)),
    **each("astype", lambda f: lambda x: f(x, np.dtype(np.int32))),
    **each("clip", lambda f: lambda x: f(x, 0.3, 0.6)),
    **each("where", lambda f: lambda p, x, y: f(p, x, y)),
}

SHAPES = {
    **each("arange", lambda f: lambda x: f(x.size, dtype=x.dtype)),
    **each("linspace", lambda f: lambda x: f(0, 1, x.size, dtype=x.dtype)),
    **each("eye", lambda f: lambda x: f(x.shape[0], dtype=x.dtype)),
    **each("ones zeros", lambda f: lambda x: f(x.shape, dtype=x.dtype)),
    **each("full", lambda f: lambda x: f(x.shape, 2.5, dtype=x.dtype)),
    **each("full_like", lambda f: lambda x: f(x, 2.5)),
    **each("ones_like zeros_like", lambda f: lambda x: f(x)),
    **each("fft.fftfreq fft.rfftfreq", lambda f: lambda x: f(x.size // 4)),
    **each("broadcast_arrays", lambda f: lambda row: f(row, row[:, None])),
    **each("flip matrix_transpose tril triu", lambda f: lambda x: f(x)),
    **each("fft.fftshift fft.ifftshift linalg.diagonal", lambda f: lambda x: f(x)),
    **each("broadcast_to", lambda f: lambda row: f(row, row.shape * 2)),
    **each("meshgrid", lambda f: lambda row: f(row, row)),
    **each("concat stack", lambda f: lambda x, y: f([x, y], axis=1)),
    **each("expand_dims", lambda f: lambda x: f(x, axis=0)),
    **each("moveaxis", lambda f: lambda x: f(x, 0, 1)),
    **each("permute_dims", lambda f: lambda x: f(x, (1, 0))),
    **each("repeat roll", lambda f: lambda x: f(x, 2, axis=1)),
    **each("reshape", lambda f: lambda x: f(x, (-1,))),
    **each("squeeze", lambda f: lambda x: f(x[None], axis=0)),
    **each("tile", lambda f: lambda x: f(x, (2, 1))),
    **each("unstack", lambda f: lambda triples: f(triples, axis=1)),
    **each("take", lambda f: lambda x, places: f(x, places[0], axis=0)),
    **each("take_along_axis", lambda f: lambda x, places: f(x, places, axis=1)),
}

REDUCTIONS = {
    **each(
        "argmax argmin cumulative_sum diff max mean min std sum var linalg.vector_norm",
        lambda f: lambda x: f(x, axis=1),
    ),
    **each("cumulative_prod prod", lambda f: lambda i: f(i, axis=1)),
    **each("all any count_nonzero", lambda f: lambda p: f(p, axis=1)),
    **each("linalg.matrix_norm linalg.trace", lambda f: lambda x: f(x)),
    **each("vecdot", lambda f: lambda x, y: f(x, y)),
    **each("linalg.cross", lambda f: lambda triples: f(triples, triples[::-1])),
    **each("linalg.outer", lambda f: lambda row: f(row, row)),
}

SEARCHING = {
    **each("argsort sort", lambda f: lambda x: f(x, stable=True)),
    **each("searchsorted", lambda f: lambda row, x: f(row, x)),
    **each("isin", lambda f: lambda places: f(places, places[0])),
}

# JAX cannot compile these.
DATA_DEPENDENT = {
    **each("nonzero", lambda f: lambda p: f(p)),
    **each("unique_all unique_counts unique_inverse unique_values", lambda f: lambda x: f(x)),
    "mask": lambda xp: lambda x, p: x[p],
}

PRODUCTS = {
    **each("matmul", lambda f: lambda x, y: f(x, y)),
    **each("tensordot", lambda f: lambda x, y: f(x, y, axes=1)),
    **each("einsum", lambda f: lambda x, y: f("ij,kj->ki", x, y)),
    **each("fft.fft fft.fftn fft.hfft fft.ifft fft.ifftn", lambda f: lambda z: f(z)),
    **each("fft.irfft fft.irfftn", lambda f: lambda z: f(z[:, : z.shape[1] // 2 + 1])),
    **each("fft.ihfft fft.rfft fft.rfftn", lambda f: lambda x: f(x)),
}

_OF_ONE_MATRIX = (
    "cholesky det eig eigh eigvals eigvalsh inv matrix_rank pinv qr slogdet svd svdvals"
)
DECOMPOSITIONS = {
    **each(
        " ".join(f"linalg.{name}" for name in _OF_ONE_MATRIX.split()),
        lambda f: lambda definite: f(definite),
    ),
    **each("linalg.solve", lambda f: lambda definite, x: f(definite, x)),
    **each("linalg.matrix_power", lambda f: lambda definite: f(definite, 5)),
}

# NumPy has none of these.
NN = {
    **each("nn.log_softmax nn.relu nn.sigmoid nn.silu nn.softmax", lambda f: lambda x: f(x)),
    **each("nn.logsumexp", lambda f: lambda x: f(x, axis=1)),
    **each("nn.gelu", lambda f: lambda x: f(x, approximate="tanh")),
    **each("nn.one_hot", lambda f: lambda places: f(places[0], len(places), dtype=np.float32)),
    **each("erf nn.layer_norm nn.rms_norm", lambda f: lambda x: f(x)),
    **each("nn.attention", lambda f: lambda x, y: f(x[:, :64], y[:, :64], y[:, 64:128])),
    **each("nn.top_k", lambda f: lambda x: f(x, 4)),
}

GROUPS = {
    "elementwise": Group(2048, ELEMENTWISE),
    "shapes": Group(2048, SHAPES),
    "reductions": Group(2048, REDUCTIONS),
    "nn": Group(2048, NN),
    "searching": Group(1024, SEARCHING),
    "data-dependent": Group(1024, DATA_DEPENDENT),
    "products": Group(1024, PRODUCTS),
    "decompositions": Group(384, DECOMPOSITIONS),
}
