"""Linear algebra where the standard is silent: failures, NaN, other dtypes, gradients, einsum."""

import numpy as np
import pytest

import tensord as td
from ops.checking import check, sample
from ops.drawing import Draw
from tensord import fft, linalg

GOOD, SINGULAR = np.float32([[2, 1], [1, 2]]), np.float32([[1, 2], [2, 4]])

FAILURES = {
    "inv: the matrix is singular": linalg.inv,
    "solve: the matrix is singular": lambda x: linalg.solve(x, GOOD[0]),
    "cholesky: the matrix is not positive definite": linalg.cholesky,
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_bad_matrix_in_a_stack_fails_the_step_and_nothing_is_written(s, message):
    @td.function
    def step(s, x):
        s["count"] += 1
        s["last"] = FAILURES[message](x)

    s["count"] = 0
    with pytest.raises(td.InvalidArgumentError, match=message):
        step(s, np.stack([GOOD, SINGULAR]))
    assert list(s) == ["count"]
    step(s, np.stack([GOOD, GOOD]))
    assert s["count"].item() == 1


def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(s):
    x = np.stack([GOOD, GOOD * np.nan, GOOD + np.float32([np.inf, 0])])
    wanted = np.float32([[1, 3], [np.nan] * 2, [np.nan] * 2])
    values = {
        "svd": linalg.svd(x).S,
        "eigh": linalg.eigh(x).eigenvalues,
        "eig": td.real(linalg.eigvals(x)),
    }
    check({name: (td.sort(found), wanted) for name, found in values.items()}, ulps=8)


def test_integers_compute_as_float64_and_halves_keep_their_dtype(session):
    whole, half = np.int8([[2, 0], [0, 4]]), np.float16([[2, 0], [0, 4]])
    check(
        {
            "integer": (linalg.inv(whole), np.diag([0.5, 0.25])),
            "power": (linalg.matrix_power(whole, 3), np.int8([[8, 0], [0, 64]])),
            "half": (linalg.svdvals(half), np.float16([4, 2])),
            "fft": (fft.fft(half), np.complex64([[2, 2], [4, -4]])),
            "singular": (td.stack(linalg.slogdet(SINGULAR)), np.float32([0, -np.inf])),
        }
    )


def test_functions_run_by_name(session):
    assert session.run("svd", GOOD, full_matrices=False)[1].tolist() == pytest.approx([3, 1])
    assert session.run("fft.rfft", [1, 0, 0, 0]).tolist() == [1, 1, 1]
    assert session.run("einsum", "ii", GOOD).item() == 4


EINSUMS = {
    "ij,jk": [(2, 3), (3, 4)],
    "ba": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "iii->i": [(2, 2, 2)],
    "i,j->ji": [(2,), (3,)],
    ",i->": [(), (3,)],
    "bhqd, bhkd -> bhqk": [(2, 3, 4, 5), (2, 3, 1, 5)],
    "...ij,...jk": [(4, 1, 2, 3), (5, 3, 2)],
    "i...j,j->...i": [(2, 3, 4), (4,)],
    "ij,ij->j": [(1, 3), (2, 3)],
    "ij,jk->ik": [(2, 0), (0, 3)],
    "ab,cd,bc,dA->Aa": [(2, 3), (4, 5), (3, 4), (5, 2)],
    "ij,ij,ij->i": [(2, 3)] * 3,
}


@pytest.mark.parametrize("dtype", [td.bool, td.int8, td.float64, td.complex128], ids=str)
def test_einsum_matches_numpy(session, dtype):
    cases = {}
    for subscripts, shapes in EINSUMS.items():
        operands = [(sample(*shape, dtype=td.int8) % 3 * 9).astype(dtype) for shape in shapes]
        cases[subscripts] = td.einsum(subscripts, *operands), np.einsum(subscripts, *operands)
    check(cases)


def test_einsum_contracts_the_small_pair_first(session):
    a, b, v = td.ones((500, 2)), td.ones((2, 500)), td.ones(500)
    graph = td.trace(td.einsum("ij,jk,k", a, b, v))
    assert max(type_.size for type_ in graph.types) == 1000


def gram(x):
    return x @ x.mT + td.eye(3)


DIFFERENTIABLE = {
    "cholesky": lambda x: linalg.cholesky(gram(x)),
    "det": linalg.det,
    "eigh": lambda x: linalg.eigh(gram(x)).eigenvectors ** 2,
    "eigvals": lambda x: abs(linalg.eigvals(x)),
    "irfftn": lambda x: fft.irfftn(fft.rfftn(x) ** 2, s=(4, 5)),
    "pinv": lambda x: linalg.pinv(x[:2]),
    "qr": lambda x: linalg.qr(x).R,
    "slogdet": lambda x: linalg.slogdet(x).logabsdet,
    "solve": lambda x: linalg.solve(x, x.mT),
    "sort": td.sort,
    "sqrt": lambda x: td.imag(td.sqrt(x + 1j * x.mT)),
    "svd": lambda x: linalg.svd(x).U ** 2,
    "top_k": lambda x: td.nn.top_k(x, 2)[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(strict_session, name):
    def loss(x):
        y = td.reshape(DIFFERENTIABLE[name](x), -1)
        return td.sum(y * td.arange(1, y.size + 1) ** 2)

    x, direction = Draw(name).normal((2, 3, 3), td.float64)
    ahead, behind = (float(loss(td.asarray(x + step * direction))) for step in (1e-6, -1e-6))
    slope = np.sum(td.grad(loss)(td.asarray(x)).numpy() * direction)
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)
