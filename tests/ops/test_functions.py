"""Every function that is not elementwise, from a table of calls and a reference for each."""

import inspect

import array_api_strict
import numpy as np
import pytest
import scipy.special

import tensord as td
from ops.checking import FLOATS, HALVES, NUMBERS, check, sample, strings
from ops.test_elementwise import BINARY, UNARY


def call(*args, **kwargs):
    return args, kwargs


SCALAR, VECTOR, MATRIX, CUBE, EMPTY = (sample(*s) for s in [(), (4,), (3, 4), (2, 3, 4), (2, 0)])
BYTES = np.array([[100, -128, 100, 7], [0, 127, 127, -1]], td.int8)
MASK, WAVES, WORDS = MATRIX > 5, sample(3, 4, dtype=td.complex64), strings(3, 4)
SCORES = CUBE - 5

CREATION = {
    "arange": [
        call(5),
        call(0),
        call(3, 1),
        call(10, -3, -4),
        call(0.5, 3, 0.25),
        call(1, 4, dtype=td.float32),
        call(2**63 + 1, 2**63 + 4, dtype=td.uint64),
        call(2**53 + 1, 2**53 + 3),
    ],
    "asarray": [
        call([[1, 2], [3, 4]]),
        call([True, 2.5]),
        call(1j),
        call([]),
        call([0.1], dtype=td.float16),
        call(2**64 - 1),
        call([2**70], dtype=td.float32),
        call(MATRIX, dtype=td.int8),
    ],
    "astype": [call(MATRIX, td.uint8), call(EMPTY, td.int32), call(SCALAR, td.bool)],
    "eye": [call(3), call(2, 4, k=1, dtype=td.int8), call(3, k=-5), call(0)],
    "full": [call((2, 3), 7), call((), 1.5), call(2, True), call(2, 3, dtype=td.bfloat16)],
    "full_like": [call(BYTES, 3), call(MATRIX, 1j, dtype=td.complex64), call(WORDS, b"a")],
    "linspace": [
        call(0, 1, 5),
        call(1, 2, 4, endpoint=False, dtype=td.float32),
        call(3, 9, 1),
        call(3, 9, 0),
        call(1j, 2, 3),
    ],
    "ones": [call((2, 3)), call((), dtype=td.bool), call((0, 2), dtype=td.complex64)],
    "ones_like": [call(BYTES), call(MATRIX, dtype=td.uint16)],
    "zeros": [call((2, 3)), call(2, dtype=td.bfloat16)],
    "zeros_like": [call(MASK), call(MATRIX, dtype=td.int32)],
    "empty": [call((2, 3), dtype=td.int16)],
    "empty_like": [call(WAVES)],
    "tril": [call(MATRIX), call(CUBE, k=-1), call(MASK, k=1), call(EMPTY)],
    "triu": [call(MATRIX), call(CUBE, k=2), call(BYTES, k=-9)],
}

MANIPULATION = {
    "broadcast_arrays": [call(VECTOR, MASK[:, :1], SCALAR)],
    "broadcast_to": [call(VECTOR, (2, 4)), call(SCALAR, (0, 2)), call(SCALAR, ())],
    "clip": [
        call(MATRIX, 3, 6),
        call(MATRIX, max=VECTOR),
        call(MATRIX),
        call(BYTES, -1000, 50),
        call(np.float32([np.nan, 1, 9]), 2, 3),
    ],
    "concat": [
        call([MATRIX, MATRIX[:1]]),
        call([BYTES, BYTES.astype(td.uint8)], axis=-1),
        call([MATRIX, SCALAR], axis=None),
        call([EMPTY, BYTES], axis=1),
    ],
    "expand_dims": [call(MATRIX, axis=-1), call(SCALAR, axis=0), call(MATRIX, axis=(0, -2))],
    "flip": [call(CUBE), call(CUBE, axis=(0, -1)), call(SCALAR), call(EMPTY)],
    "moveaxis": [call(CUBE, 0, -1), call(CUBE, (0, 1), (2, 0))],
    "permute_dims": [call(CUBE, (2, 0, 1)), call(SCALAR, ()), call(EMPTY, (-1, 0))],
    "reshape": [call(CUBE, (4, -1)), call(SCALAR, (1, 1)), call(EMPTY, (-1, 5))],
    "roll": [
        call(MATRIX, 5),
        call(CUBE, (1, -6), axis=(0, 2)),
        call(CUBE, 1, axis=(1, 2)),
        call(EMPTY, 1, axis=1),
        call(SCALAR, 1),
    ],
    "squeeze": [call(CUBE[:1, :, :1], axis=(0, -1)), call(VECTOR[:1], axis=0)],
    "stack": [call([MATRIX, MASK], axis=-1), call([SCALAR, SCALAR]), call([EMPTY], axis=1)],
    "take": [
        call(VECTOR, np.array([3, -4, 3])),
        call(CUBE, np.uint8([[2], [0]]), axis=1),
        call(MATRIX, 1, axis=-1),
        call(VECTOR, []),
    ],
    "take_along_axis": [
        call(MATRIX, np.array([[0, -1], [1, 1], [3, 2]]), axis=1),
        call(MATRIX, np.array([[2]]), axis=0),
    ],
    "tile": [call(MATRIX, (2,)), call(VECTOR, (2, 1, 2)), call(MATRIX, (0, 2)), call(SCALAR, ())],
    "unstack": [call(MATRIX), call(BYTES, axis=-1)],
    "where": [call(MASK, MATRIX, 0), call(MASK, 1, 2.5), call(BYTES, VECTOR, BYTES)],
}

STRINGS = {
    "broadcast_to": [call(strings(4), (2, 4)), call(strings(), (2,))],
    "concat": [call([WORDS, WORDS], axis=1)],
    "expand_dims": [call(strings(), axis=0)],
    "flip": [call(WORDS, axis=0)],
    "permute_dims": [call(WORDS, (1, 0))],
    "reshape": [call(WORDS, (-1,)), call(strings(1), ())],
    "roll": [call(WORDS, 1)],
    "stack": [call([strings(), strings()])],
    "take": [call(WORDS, np.array([1, 1]), axis=1)],
    "take_along_axis": [call(WORDS, np.array([[1], [2], [3]]), axis=1)],
    "tile": [call(WORDS, (2, 1))],
    "unstack": [call(WORDS)],
    "where": [call(MASK, WORDS, strings()), call(np.True_, strings(), strings())],
}

ALONG_AXES = [
    call(CUBE),
    call(CUBE, axis=(2, 0), keepdims=True),
    call(BYTES, axis=-1),
    call(SCALAR),
]
ALSO_EMPTY = [*ALONG_AXES, call(EMPTY, axis=1), call(MASK, axis=()), call(WAVES, axis=0)]
SEARCHES = [call(CUBE, keepdims=True), call(BYTES, axis=1), call(MASK, axis=0), call(SCALAR)]
RUNNING = [
    call(VECTOR),
    call(BYTES, axis=1, include_initial=True),
    call(BYTES, axis=0, dtype=td.int8),
    call(WAVES, axis=-2),
    call(EMPTY, axis=1, include_initial=True),
]
ORDERS = [call(BYTES), call(BYTES, descending=True), call(CUBE, axis=1), call(EMPTY)]
SPREADS = [*ALONG_AXES, call(MATRIX, axis=0, correction=1), call(WAVES)]

REDUCTIONS = {
    "sum": [*ALSO_EMPTY, call(BYTES, dtype=td.int8), call(BYTES.astype(td.uint8))],
    "prod": [*ALSO_EMPTY, call(BYTES[:1], dtype=td.float64)],
    "all": ALSO_EMPTY,
    "any": ALSO_EMPTY,
    "count_nonzero": ALSO_EMPTY,
    "max": [*ALONG_AXES, call(MASK, axis=0), call(EMPTY, axis=0)],
    "min": [*ALONG_AXES, call(MASK, axis=0), call(EMPTY, axis=0)],
    "mean": [*ALONG_AXES, call(MASK), call(WAVES)],
    "std": SPREADS,
    "var": SPREADS,
    "argmax": SEARCHES,
    "argmin": SEARCHES,
    "cumulative_sum": RUNNING,
    "cumulative_prod": RUNNING,
    "sort": ORDERS,
    "argsort": ORDERS,
}

PRODUCTS = {
    "matmul": [
        call(VECTOR, VECTOR),
        call(CUBE, VECTOR),
        call(VECTOR, CUBE.mT),
        call(CUBE[:, None], sample(5, 4, 2)),
        call(EMPTY, EMPTY.T),
        call(BYTES, BYTES.T),
        call(MASK, MASK.T),
        call(WAVES, BYTES.T),
        call(sample(70, 80), sample(80, 90)),
    ],
    "matrix_transpose": [call(CUBE)],
    "tensordot": [
        call(CUBE, MATRIX),
        call(VECTOR, BYTES, axes=0),
        call(CUBE, MATRIX, axes=([2, 1], [1, 0])),
        call(EMPTY, EMPTY.T, axes=1),
    ],
    "vecdot": [call(WAVES, WAVES[0]), call(CUBE, MATRIX, axis=-2), call(EMPTY, EMPTY)],
    "add_n": [call([MATRIX, MATRIX, MATRIX])],
}


def by_the_standard(name):
    function = getattr(array_api_strict, name)
    return lambda x, **options: np.from_dlpack(function(array_api_strict.asarray(x), **options))


# Where NumPy's function of the same name is not the reference.
REFERENCES = {
    "add_n": sum,
    "argsort": by_the_standard("argsort"),
    "empty": np.zeros,
    "empty_like": np.zeros_like,
    "sort": by_the_standard("sort"),
}


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x * scipy.special.ndtr(x)


def layer_norm(x, shape=(4,), weight=1, bias=0, eps=1e-5):
    over = {"axis": tuple(range(-len(shape), 0)), "keepdims": True}
    return (x - x.mean(**over)) / np.sqrt(x.var(**over) + eps) * weight + bias


def rms_norm(x, shape=(4,), weight=1, eps=2.0**-23):
    return x / np.sqrt((x * x).mean(tuple(range(-len(shape), 0)), keepdims=True) + eps) * weight


def attention(q, k, v, attn_mask=0.0, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    mask = np.tri(*scores.shape[-2:], dtype=bool) if is_causal else np.asarray(attn_mask)
    scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return np.nan_to_num(scipy.special.softmax(scores, -1)) @ v


def top_k(x, k, axis=-1, largest=True):
    order = np.argsort(-x.astype(float) if largest else x, axis, stable=True).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


EXTREMES = np.float32([[-1e4, -80, 0, 80, 1e4], [-np.inf, 1, 2, 3, -np.inf]])
QKV = sample(4, 3, 2) / 4, sample(4, 4, 2) / 4, sample(4, 4, 5)

# A reference, which gets float64, and the calls.
NN = {
    "relu": (lambda x: np.maximum(x, 0), [call(SCORES), call(BYTES), call(np.float32([np.nan]))]),
    "sigmoid": (scipy.special.expit, [call(SCORES), call(EXTREMES), call(SCALAR)]),
    "silu": (lambda x: x * scipy.special.expit(x), [call(SCORES), call(EXTREMES[0])]),
    "gelu": (gelu, [call(SCORES / 4), call(SCORES / 4, approximate="tanh")]),
    "softmax": (
        lambda x, axis=-1: scipy.special.softmax(x, axis),
        [call(SCORES), call(SCORES, axis=0), call(EXTREMES), call(sample(2, 5000))],
    ),
    "log_softmax": (
        lambda x, axis=-1: scipy.special.log_softmax(x, axis),
        [call(SCORES / 4), call(SCORES / 4, axis=(0, 1)), call(EXTREMES)],
    ),
    "logsumexp": (
        scipy.special.logsumexp,
        [
            call(CUBE),
            call(EXTREMES, axis=1, keepdims=True),
            call(np.float32([[-np.inf, -np.inf], [np.inf, 1], [np.nan, 1]]), axis=1),
            call(EMPTY, axis=1),
        ],
    ),
    "layer_norm": (layer_norm, [call(CUBE + 256), call(CUBE, (3, 4), MATRIX / 8, MATRIX + 4, 0.1)]),
    "rms_norm": (rms_norm, [call(SCORES), call(CUBE * 256, (3, 4), MATRIX, 0.1)]),
    "attention": (
        attention,
        [
            call(*QKV),
            call(*QKV, is_causal=True, scale=0.25),
            call(*QKV, MASK & [[True], [False], [True]]),
            call(*QKV, MATRIX),
            call(QKV[0], QKV[1][:2], QKV[2][:2], enable_gqa=True),
        ],
    ),
    "top_k": (top_k, [call(BYTES, 3), call(CUBE, 2, 1, largest=False), call(VECTOR, 0)]),
    "one_hot": (
        lambda x, count, dtype=td.int64: np.eye(count, dtype=dtype)[x],
        [call(np.uint8([[2, 0]]), 3), call(np.int64(1), 300, dtype=td.bool)],
    ),
}


def labelled(name, number, results, wanted):
    if not isinstance(results, tuple):
        results, wanted = [results], [wanted]
    pairs = enumerate(zip(results, wanted, strict=True))
    return {f"{name}, call {number}, result {i}": pair for i, pair in pairs}


TABLES = {
    "creation": CREATION,
    "manipulation": MANIPULATION,
    "strings": STRINGS,
    "reductions": REDUCTIONS,
    "products": PRODUCTS,
}


@pytest.mark.parametrize("table", TABLES)
def test_functions_match_numpy(s, table):
    cases = {}
    for name, calls in TABLES[table].items():
        function, reference = getattr(td, name), REFERENCES.get(name) or getattr(np, name)
        for number, (args, kwargs) in enumerate(calls):
            cases |= labelled(name, number, function(*args, **kwargs), reference(*args, **kwargs))
    check(cases, ulps=4 if table == "reductions" else 0)


def floats_as(dtype, values):
    return [x.astype(dtype) if hasattr(x, "dtype") and x.dtype in FLOATS else x for x in values]


@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16], ids=str)
def test_nn_functions_match_their_formulas(s, dtype):
    cases = {}
    for name, (reference, calls) in NN.items():
        for number, (args, kwargs) in enumerate(calls):
            args = floats_as(dtype, args)
            with np.errstate(all="ignore"):
                wanted = reference(*floats_as(td.float64, args), **kwargs)
            is_pair = isinstance(wanted, tuple)
            wanted = floats_as(dtype, wanted) if is_pair else floats_as(dtype, [wanted])[0]
            cases |= labelled(name, number, getattr(td.nn, name)(*args, **kwargs), wanted)
    check(cases, ulps=1 if dtype in HALVES else 8)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_reductions_and_products_take_every_dtype(s, dtype):
    x = sample(3, 4, dtype=dtype)
    x[1, 2] = 0
    wide = x.astype(td.float32) if dtype in HALVES else x
    names = ["sum", "prod", "cumulative_sum", "cumulative_prod"]
    names += ["max", "min", "argmax", "argmin", "sort"] if dtype.kind != "c" else []
    cases = {
        name: (getattr(td, name)(x, axis=1), getattr(np, name)(wide, axis=1)) for name in names
    }
    cases["matmul"] = td.matmul(x, x.T), wide @ wide.T
    if dtype in HALVES:
        cases = {name: (t, *floats_as(dtype, [wanted])) for name, (t, wanted) in cases.items()}
    check(cases, ulps=2 if dtype.kind == "c" else 0)


def test_every_public_function_has_a_case():
    no_ops = {"connect", "function", "local", "options", "sync", "trace"}
    # These have theirs in tests/learning.
    learning = {"cond", "grad", "scan", "stop_gradient", "value_and_grad", "while_loop"}
    public = {name for name in td.__all__ if inspect.isfunction(getattr(td, name))}
    # And these in test_standard.py and test_linalg.py.
    elsewhere = {*array_api_strict.__all__, "einsum"}
    here = {name for table in (UNARY, BINARY, *TABLES.values()) for name in table}
    assert public - no_ops - learning - elsewhere == here - elsewhere
    assert set(td.nn.__all__) == {*NN, "avg_pool", "conv", "max_pool"}
