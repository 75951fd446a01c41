"""Every differentiable function against finite differences. A table is one program: one compile."""

import inspect
from functools import partial

import numpy as np
import pytest

import tensord as td
from tensord import fft, linalg, nn

X = np.array([[0.31, -0.52, 0.73], [-0.14, 0.65, 0.46]])
MASK = np.array([[True, False, True], [False, False, False]])


def square(x):
    """A well-conditioned matrix that is neither symmetric nor triangular."""
    return x.mT @ td.sin(x) + np.diag([1.0, 2.0, 4.0])


def symmetric(x):
    return x.mT @ x + np.diag([1.0, 2.0, 4.0])


UNARY = """abs acos asin asinh atan atanh ceil conj cos cosh erf exp expm1 floor log1p negative
positive real reciprocal round sign sin sinh square tan tanh trunc"""
POSITIVE = "acosh log log10 log2 sqrt"
BINARY = """add atan2 copysign divide floor_divide hypot logaddexp maximum minimum multiply
nextafter remainder subtract"""
ELEMENTWISE = {
    **{name: getattr(td, name) for name in UNARY.split()},
    **{name: lambda x, name=name: getattr(td, name)(x + 2) for name in POSITIVE.split()},
    **{name: lambda x, name=name: getattr(td, name)(*x) for name in BINARY.split()},
    "pow": lambda x: (x[0] + 2) ** x[1],
    "pow of a negative base": lambda x: x**3,
    "pow at zero": lambda x: (x - X)[..., None] ** np.arange(3.0),
    "log2 of a power of two": lambda x: td.log2(x - X + 4),
    "clip": lambda x: td.clip(x, -0.3, x[1, 2] + 0.1),
    "where": lambda x: td.where(x > 0, x * x, -x),
    "imag": lambda x: td.imag(td.exp(1j * x)),
    "astype": lambda x: td.abs(td.astype(x, td.complex128) + 1j),
}
SHAPES = {
    "asarray": lambda x: td.asarray([x[0, 1], x[1, 0]]),
    "broadcast_arrays": lambda x: td.broadcast_arrays(x[0], x)[0],
    "broadcast_to": lambda x: td.broadcast_to(x, (2, 2, 3)),
    "concat": lambda x: td.concat([x, 2 * x]),
    "diff": td.diff,
    "expand_dims": lambda x: td.expand_dims(x, axis=1),
    "flip": td.flip,
    "full": lambda x: td.full(3, x[0, 0]),
    "matrix_transpose": td.matrix_transpose,
    "meshgrid": lambda x: td.stack(td.meshgrid(x[0], x[1])),
    "moveaxis": lambda x: td.moveaxis(x, 0, 1),
    "permute_dims": lambda x: td.permute_dims(x, (1, 0)),
    "repeat": lambda x: td.repeat(x, 2),
    "reshape": lambda x: td.reshape(x, -1),
    "roll": lambda x: td.roll(x, 2),
    "squeeze": lambda x: td.squeeze(x[:1], axis=0),
    "stack": lambda x: td.stack([x, x * x]),
    "take": lambda x: td.take(x, np.array([2, 2, 0]), axis=1),
    "take_along_axis": lambda x: td.take_along_axis(x, td.argsort(x), axis=1),
    "tile": lambda x: td.tile(x, (2, 1)),
    "tril": td.tril,
    "triu": td.triu,
    "unstack": lambda x: td.unstack(x)[1],
    "slices": lambda x: x[::-1, ::2],
    "at.set": lambda x: x.at[1, [0, 0]].set(x[0, 1:] ** 2),
    "at.add": lambda x: x.at[1, [0, 0]].add(x[0, 1:] ** 2),
    "at.multiply": lambda x: x.at[1].multiply(x[0]),
    "at.min": lambda x: x.at[1].min(x[0]),
    "at.max": lambda x: x.at[1, [0, 0, 1]].max(x[0]),
}
REDUCTIONS = "cumulative_prod cumulative_sum max mean min prod sort std sum var"
ALONG_AXES = {
    **{name: partial(getattr(td, name), axis=1) for name in REDUCTIONS.split()},
    "prod with a zero": lambda x: td.prod(x - X * MASK, axis=0),
    "add_n": lambda x: td.add_n([x, x * x]),
    "einsum": lambda x: td.einsum("ij,kj,kl->il", x, x, x),
    "matmul": lambda x: x @ x.mT,
    "tensordot": lambda x: td.tensordot(x, x),
    "vecdot": lambda x: td.vecdot(x, x[0]),
}
ACTIVATIONS = "gelu log_softmax logsumexp relu sigmoid silu softmax"
NN = {
    **{name: getattr(nn, name) for name in ACTIVATIONS.split()},
    "gelu by tanh": lambda x: nn.gelu(x, approximate="tanh"),
    "sigmoid at zero": lambda x: nn.sigmoid(x - X),
    "sigmoid far out": lambda x: nn.sigmoid(x * 1e4),
    "softmax of ties": lambda x: nn.softmax(x - X),
    "softmax with -inf": lambda x: nn.softmax(x + np.array([0, -np.inf, 0])),
    "logsumexp with -inf": lambda x: nn.logsumexp(x + np.array([0, -np.inf, 0])),
    "layer_norm": lambda x: nn.layer_norm(x, weight=x[0], bias=x[1]),
    "rms_norm": lambda x: nn.rms_norm(x, weight=x[0]),
    "attention": lambda x: nn.attention(x, x * x, td.sin(x), is_causal=True),
    "attention to nothing": lambda x: nn.attention(x, x, x, MASK[:, :2]),
    "top_k": lambda x: nn.top_k(x, 2)[0],
    "conv": lambda x: nn.conv(x[None, None], x[None, None, :, 1:], x[0, :1], padding=1),
    "conv in groups": lambda x: nn.conv(x[None], x[:, None, :2], None, 2, 2, 2, groups=2),
    "max_pool": lambda x: nn.max_pool(x[None, None], 2, stride=1, padding=1),
    "avg_pool": lambda x: nn.avg_pool(x[None, None], 2, ceil_mode=True),
}
LINALG = {
    "cholesky": lambda x: linalg.cholesky(symmetric(x)),
    "cross": lambda x: linalg.cross(x[0], x[1]),
    "det": lambda x: linalg.det(square(x)),
    "eigh": lambda x: linalg.eigh(symmetric(x))[1] ** 2,
    "eigvalsh": lambda x: linalg.eigvalsh(symmetric(x)),
    "inv": lambda x: linalg.inv(square(x)),
    "matrix_norm": linalg.matrix_norm,
    "matrix_power": lambda x: linalg.matrix_power(square(x), -2),
    "pinv": linalg.pinv,
    "qr": lambda x: linalg.qr(square(x))[1] ** 2,
    "slogdet": lambda x: linalg.slogdet(square(x))[1],
    "solve": lambda x: linalg.solve(square(x), x[0]),
    "svd": lambda x: linalg.svd(x, full_matrices=False)[2] ** 2,
    "svdvals": linalg.svdvals,
    "vector_norm": linalg.vector_norm,
    "fft": lambda x: td.abs(fft.fftn(x + 1j)),
    "rfft": lambda x: fft.irfft(fft.rfft(x, n=4) ** 2),
}
CONTROL = {
    "cond": lambda x: td.cond(x[0, 0] > 0, td.sin, td.sqrt, x),
    "cond, the other way": lambda x: td.cond(x[0, 0] < 0, lambda: td.sqrt(x), lambda: x * x[0]),
    "scan": lambda x: td.scan(lambda h, row: (td.tanh(h * row + x[1]), h * h), x[0], x)[1],
    "scan with a patch": lambda x: td.scan(
        lambda c, i: (c.at[0, i].set(td.sum(c * c)), None), x, np.arange(3)
    )[0],
    "while_loop": lambda x: td.while_loop(lambda y: td.sum(y) < 9, lambda y: y + x * x, x, 20),
    "while_loop, cut short": lambda x: td.while_loop(lambda y: True, lambda y: y * x, x, 2),
    "while_loop before a NaN": lambda x: td.while_loop(
        lambda y: y > 0, lambda y: td.log(y), x[0, 2] + 1, 5
    ),
    "normal": lambda x: x[0] + x[1] * td.random.normal(td.random.key(0), 3),
    "uniform": lambda x: td.random.uniform(td.random.key(0), 3, None, x[0], x[1] + 2),
}
TABLES = {
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "along axes": ALONG_AXES,
    "nn": NN,
    "linalg": LINALG,
    "control": CONTROL,
}


def scalar(f, x):
    """A sum in which each element of the result has a weight of its own."""
    y = f(td.asarray(x))
    return td.sum(y * np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))


def gradients(functions, x):
    found = td.Optional(*[td.grad(lambda x, f=f: scalar(f, x))(x) for f in functions.values()])
    return dict(zip(functions, found.numpy(), strict=True))


def finite_differences(f, step=1e-6):
    nudges = step * np.eye(X.size).reshape(-1, *X.shape)
    rises = td.stack([scalar(f, X + nudge) - scalar(f, X - nudge) for nudge in nudges])
    return rises.numpy().reshape(X.shape) / (2 * step)


@pytest.mark.parametrize(
    "table", [pytest.param(t, marks=pytest.mark.slow) if t == "linalg" else t for t in TABLES]
)
def test_gradients_match_finite_differences(client, table):
    with client.session(compile="strict"):
        found = gradients(TABLES[table], X)
    with client.session(compile="auto"):
        expected = {name: finite_differences(f) for name, f in TABLES[table].items()}
    wrong = [name for name in found if not np.allclose(found[name], expected[name], atol=1e-7)]
    assert not wrong, {name: (found[name], expected[name]) for name in wrong}


@pytest.mark.parametrize(
    "dtype", [td.bfloat16, pytest.param(td.float16, marks=pytest.mark.slow)], ids=str
)
def test_gradients_pass_through_16_bit_floats(client, dtype):
    names = "broadcast_to concat permute_dims at.set at.add where log2 maximum relu max conv"
    cases = ELEMENTWISE | SHAPES | ALONG_AXES | NN
    chosen = {name: cases[name] for name in names.split()}
    narrowed = {name: lambda x, f=f: f(td.astype(x, dtype)) for name, f in chosen.items()}
    with client.session(compile="strict"):
        found = gradients(narrowed, X)
    with client.session(compile="auto"):
        for name, f in chosen.items():
            assert found[name] == pytest.approx(finite_differences(f), abs=0.03), name


def test_the_slopes_at_kinks_are_the_documented_ones(strict_session):
    functions = nn.relu, td.abs, td.max, lambda x: td.maximum(x, 0)
    slopes = [td.grad(lambda x, f=f: td.sum(f(x)))(np.zeros(2)) for f in functions]
    assert td.stack(slopes).tolist() == [[0, 0], [1, 1], [0.5, 0.5], [0.5, 0.5]]


def test_every_differentiable_function_has_a_case():
    elementwise = inspect.getmembers(td.array.elementwise, inspect.isfunction)
    public = {name for name, _ in elementwise if name in td.__all__} | set(nn.__all__)
    discrete = ("bitwise_", "equal", "greater", "is", "less", "logical_", "not_", "one_", "signbit")
    covered = {name for table in TABLES.values() for name in table}
    assert {name for name in public - covered if not name.startswith(discrete)} == set()
