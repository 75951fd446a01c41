"""Every elementwise function and operator, for every dtype, at the values where they go wrong."""

import operator

import numpy as np
import pytest
import scipy.special

import tensord as td
from ops.checking import (
    COMPLEX,
    FLOATS,
    HALVES,
    LARGE,
    NUMBERS,
    SIGNED,
    all_pairs,
    check,
    edge_values,
    sample,
)


def floor_divide(a, b):
    """With an infinite operand the Array API gives the plain quotient, and NumPy doesn't."""
    return np.where(np.isinf(a) | np.isinf(b), a / b, a // b) if a.dtype.kind == "f" else a // b


def maximum(a, b):
    """IEEE 754 puts -0.0 below 0.0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def minimum(a, b):
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


# Where NumPy's function of the same name is not the reference.
REFERENCES = {
    "erf": scipy.special.erf,
    "floor_divide": floor_divide,
    "maximum": maximum,
    "minimum": minimum,
    # For float16 alone, NumPy gives the first of two equal operands.
    "nextafter": lambda a, b: np.where(a == b, b, np.nextafter(a, b)),
}


def table(rows):
    return {name: kinds for names, kinds in rows.items() for name in names.split()}


# The kinds of dtype for which each function is tried.
UNARY = table(
    {
        "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh": "fc",
        "exp expm1 log log10 log1p log2 sqrt reciprocal": "fc",
        "erf signbit": "f",
        "abs isfinite isinf isnan logical_not real": "biufc",
        "conj negative positive round sign square": "iufc",
        "ceil floor trunc": "iuf",
        "imag": "c",
        "bitwise_invert": "biu",
    }
)
BINARY = table(
    {
        "add multiply divide equal not_equal logical_and logical_or logical_xor": "biufc",
        "subtract pow": "iufc",
        "floor_divide remainder less less_equal greater greater_equal maximum minimum": "biuf",
        "atan2 copysign hypot logaddexp nextafter": "f",
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift": "biu",
    }
)


def kind(dtype):
    return "f" if dtype in FLOATS else dtype.kind


@np.errstate(all="ignore")
def expected(name, *operands):
    function, dtype = REFERENCES.get(name) or getattr(np, name), operands[0].dtype
    if dtype not in HALVES or name == "nextafter":
        return function(*operands)
    result = function(*[x.astype(td.float32) for x in operands])
    return result if result.dtype == td.bool else result.astype(dtype)


def cases(dtype, send, size=None):
    pairs = all_pairs(edge_values(dtype))
    a, b = (np.resize(x, size or len(x)) for x in pairs)
    arguments = {name: (b,) for name, kinds in UNARY.items() if kind(dtype) in kinds}
    arguments |= {name: (a, b) for name, kinds in BINARY.items() if kind(dtype) in kinds}
    if dtype in SIGNED:
        arguments["pow"] = a, np.maximum(b, 0)
    if dtype in COMPLEX:
        # Nothing defines these at their poles.
        off_pole = np.where(np.isin(b, [0, 1, -1, 1j, -1j]), 0.5 - 2j, b)
        arguments |= dict.fromkeys(["atan", "atanh", "reciprocal"], (off_pole,))
        arguments["divide"] = a, off_pole
    return {
        name: (getattr(td, name)(*map(send, operands)), expected(name, *operands))
        for name, operands in arguments.items()
    }


def slow_but_for(*quick):
    return [d if d in quick else pytest.param(d, marks=pytest.mark.slow) for d in NUMBERS]


# The kernels treat each other dtype as they do one of these.
ONE_OF_A_KIND = [td.bool, td.int8, td.int64, td.uint8, td.uint64, *FLOATS, td.complex64]


def ulps(dtype):
    return 1 if dtype in HALVES else 16


@pytest.mark.parametrize("dtype", slow_but_for(*ONE_OF_A_KIND), ids=str)
def test_functions_match_numpy_at_edge_values(s, dtype):
    check(cases(dtype, td.asarray, LARGE), ulps=ulps(dtype))


@pytest.mark.parametrize("dtype", slow_but_for(td.float32), ids=str)
def test_small_tensors_give_the_same(s, dtype):
    check(cases(dtype, td.asarray), ulps=ulps(dtype))


@pytest.mark.parametrize("dtype", slow_but_for(td.int32, td.uint8, td.float32), ids=str)
def test_constants_that_the_compiler_folds_give_the_same(s, dtype):
    check(cases(dtype, lambda x: td.asarray(x).concrete()), ulps=ulps(dtype))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)], ids=str)
def test_scalars_and_empty_tensors_keep_their_shape(s, shape):
    found = {}
    for name, kinds in (UNARY | BINARY).items():
        dtype = {"f": td.float32, "c": td.complex64, "u": td.int32}[min(kinds, key="fucib".index)]
        operands = [sample(*shape, dtype=dtype)] * (1 + (name in BINARY))
        tensors = [td.asarray(x).concrete_input() for x in operands]
        found[name] = getattr(td, name)(*tensors), expected(name, *operands)
    check(found, ulps=16)


@pytest.mark.parametrize(
    "dtype", [td.float32, pytest.param(td.float64, marks=pytest.mark.slow)], ids=str
)
def test_functions_fused_into_a_large_reduction_give_the_same(s, dtype):
    """XLA hands the whole fusion to another library, which has its own exp, log and maximum."""
    unary = ["abs", "ceil", "erf", "exp", "floor", "log", "negative", "round", "sqrt", "tanh"]
    binary = ["add", "divide", "maximum", "minimum", "multiply", "pow", "subtract"]
    a, b = (np.repeat(x[:, None], 8, 1) for x in all_pairs(edge_values(dtype)))
    found = {}
    for name in unary + binary:
        operands = (a, b) if name in binary else (b,)
        terms = expected(name, *operands)
        is_subnormal = (terms != 0) & (abs(terms) < np.finfo(dtype).smallest_normal)
        rows = ~is_subnormal[:, 0]  # The others may be flushed.
        result = getattr(td, name)(*[x[rows] for x in operands])
        with np.errstate(over="ignore"):
            found[name] = td.sum(result, axis=1), terms[rows].sum(1)
    check(found, ulps=16)


def test_embedded_scalars_are_not_simplified_away(s):
    x = edge_values(td.float32)
    tensor, found = td.asarray(x), {}
    for name, numbers in {
        "add": [0.0, -0.0],
        "subtract": [0.0],
        "multiply": [0.0, -1.0],
        "divide": [0.0, 41.0],
        "pow": [0.0, 0.5, -0.5, 1.0, -1.0, 2.0, 3.0],
        "maximum": [0.0, -0.0, 1.0, np.nan],
        "minimum": [0.0, -0.0, 1.0, np.nan],
    }.items():
        for number in numbers:
            full, function = np.full_like(x, number), getattr(td, name)
            found[f"{name}(x, {number})"] = function(tensor, number), expected(name, x, full)
            found[f"{name}({number}, x)"] = function(number, tensor), expected(name, full, x)
    check(found, ulps=4)


ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "pow"]
BITWISE = ["and", "or", "xor", "lshift", "rshift"]


def test_operators_match_numpy_with_a_tensor_on_either_side(s):
    a, b = sample(3, 3, dtype=td.int32), sample(3, dtype=td.int32)
    x, y = td.asarray(a), td.asarray(b)
    found = {f.__name__: (f(x), f(a)) for f in (operator.neg, operator.pos, operator.invert)}
    found["abs"] = abs(-x), a
    for name in [*ARITHMETIC, *BITWISE, "truediv", "matmul", "eq", "ne", "lt", "le", "gt", "ge"]:
        apply = getattr(operator, f"__{name}__")
        found[name] = apply(x, y), apply(a, b)
        found[f"reflected {name}"] = apply(b, x), apply(b, a)
    check(found)


def test_in_place_operators_rebind_the_tensor_and_keep_its_dtype(s):
    found = {}
    for name in [*ARITHMETIC, *BITWISE, "truediv", "matmul"]:
        narrow, wide = (td.float32, td.float64) if name == "truediv" else (td.int16, td.int64)
        apply = getattr(operator, f"__i{name}__")
        a, b = sample(3, 3, dtype=narrow), sample(3, 3, dtype=wide).T
        x = td.asarray(a)
        assert apply(x, b) is x
        found[name] = x, apply(a, b)
    check(found)


def test_strings_compare_by_their_bytes(s):
    words = td.asarray([b"a", b"a\0", b"", b"\xff"])
    check(
        {
            "equal": (words == b"a", [True, False, False, False]),
            "not_equal": (words != b"a\0", [True, False, True, True]),
            "scalars": (words[1] == words[0], False),
            "text": (td.equal("é", "é".encode()), True),
        }
    )


@pytest.mark.parametrize("source", slow_but_for(*ONE_OF_A_KIND), ids=str)
def test_astype_wraps_integers_and_saturates_floats(s, source):
    x = edge_values(source)
    if source in FLOATS:
        with np.errstate(over="ignore"):
            x = np.concat([x, np.array([127.9, 256, 2**31, 2**32, 2**63, 2.0**64]).astype(source)])
    targets = [td.bool, *COMPLEX] if source in COMPLEX else NUMBERS
    check({target: (td.astype(x, target), cast(x, target)) for target in targets})


@np.errstate(all="ignore")
def cast(x, target):
    if x.dtype not in FLOATS or target.kind not in "iu":
        return x.astype(target)
    low, high = np.iinfo(target).min, np.iinfo(target).max
    return np.array([0 if v != v else int(min(max(v, low), high)) for v in x.tolist()], target)
