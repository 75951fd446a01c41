"""Random whole programs. XLA fuses and rewrites across ops, which no test of one op can see."""

import numpy as np
import pytest

import tensord as td
from ops.checking import check
from ops.drawing import Draw

DTYPES = [td.int8, td.uint8, td.int32, td.int64, td.float32, td.float64]

# Each takes a namespace and two square matrices, and gives one. None rounds small whole numbers.
STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b.T,
    lambda xp, a, b: a * b,
    lambda xp, a, b: a @ b,
    lambda xp, a, b: a // (abs(b) % 7 + 1),
    lambda xp, a, b: xp.where(a < b, a, -b),
    lambda xp, a, b: xp.maximum(a, b[0]),
    lambda xp, a, b: a + xp.min(b, axis=1, keepdims=True),
    lambda xp, a, b: a * xp.sum(b, axis=0),
    lambda xp, a, b: xp.cumulative_sum(a, axis=1) - xp.argmax(b, axis=0),
    lambda xp, a, b: xp.sort(a, axis=0) + xp.flip(b),
    lambda xp, a, b: xp.take_along_axis(a, xp.argsort(b, stable=True), axis=1),
    lambda xp, a, b: xp.concat([a[::2], b[1::2]]),
    lambda xp, a, b: xp.roll(xp.tril(a), 3) + xp.triu(b, k=1),
    lambda xp, a, b: xp.searchsorted(xp.sort(a[0]), b),
    lambda xp, a, b: xp.diff(a, prepend=b[:, :1]),
    lambda xp, a, b: xp.astype(a != b, a.dtype) + xp.linalg.diagonal(b),
    lambda xp, a, b: xp.einsum("ij,kj->ki", a, b),
    lambda xp, a, b: xp.where(xp.isin(a, b[0, :3]), a, b),
]


def run(xp, seed):
    d = Draw(seed)
    side = d.one(3, 8, 70)
    values = [xp.asarray(d.rng.integers(0, 50, (side, side)).astype(dtype)) for dtype in DTYPES]
    for _ in range(25):
        result = d.one(*STEPS)(xp, d.one(*values[-6:]), d.one(*values))
        values.append(xp.astype(result % 61, d.one(result.dtype, *DTYPES)))
    return values[-6:]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))]
)
def test_a_random_program_gives_numpys_result(s, seed):
    check(dict(enumerate(zip(run(td, seed), run(np, seed), strict=True))), normwise=True)


def test_an_intermediate_is_overwritten_only_once_nothing_else_needs_it(s):
    @td.function
    def tangle(x, w):
        product = x @ w
        doubled, viewed = product * 2, product + 1
        column = viewed[:, :1]
        return -doubled * product, td.sqrt(viewed * viewed), column, doubled

    x, w = np.random.default_rng(0).random((2, 80, 80))
    product = x @ w
    expected = -2 * product * product, product + 1, product[:, :1] + 1, 2 * product
    for result, value in zip(tangle(x, w), expected, strict=True):
        np.testing.assert_allclose(result.numpy(), value)
