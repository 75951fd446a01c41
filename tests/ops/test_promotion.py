"""The dtype of a result, for tensors, NumPy values and Python numbers."""

import itertools
import operator

import numpy as np
import pytest

import tensord as td
from ops.checking import NUMBERS, check, sample

NUMPY_DTYPES = [dtype for dtype in NUMBERS if dtype != td.bfloat16]
PYTHON_NUMBERS = [True, 3, 2.5, 1 + 2j]


def test_pairs_of_dtypes_promote_as_in_numpy(session):
    arrays = [sample(3, dtype=dtype) for dtype in NUMPY_DTYPES]
    check(
        {
            (apply.__name__, a.dtype, b.dtype): (apply(td.asarray(a), td.asarray(b)), apply(a, b))
            for a, b in itertools.product(arrays, arrays)
            for apply in (operator.add, operator.truediv, operator.eq, operator.matmul)
        }
    )


def test_bfloat16_promotes_like_float16_and_with_it_to_float32(s):
    x, cases = td.ones(2, dtype=td.bfloat16), {}
    for other in [*(np.ones(2, dtype) for dtype in NUMPY_DTYPES), 1, 1.0, 1 + 0j]:
        dtype = np.result_type(td.float16, other)
        if dtype == td.float16:
            dtype = td.float32 if np.asarray(other).dtype == td.float16 else td.bfloat16
        cases[repr(other)] = x + other, np.full(2, 2, dtype)
    check(cases)


def test_float_functions_of_integers_have_the_dtype_that_numpy_gives(session):
    arrays = [sample(3, dtype=dtype) for dtype in NUMPY_DTYPES if dtype.kind in "biu"]
    check({x.dtype: (td.hypot(td.sqrt(x), x), np.hypot(np.sqrt(x), x)) for x in arrays})


def test_python_numbers_yield_and_numpy_values_do_not(session):
    others = [*PYTHON_NUMBERS, np.float32(2), np.float64(2), np.int64(2), np.array(2, td.int16)]
    cases = {}
    for dtype, other in itertools.product(NUMPY_DTYPES, [*others, np.uint8([1, 2, 3])]):
        x = sample(3, dtype=dtype)
        for apply in (operator.mul, operator.truediv, operator.ne):
            label = apply.__name__, dtype, repr(other)
            cases["left", *label] = apply(td.asarray(x), other), apply(x, other)
            cases["right", *label] = apply(other, td.asarray(x)), apply(other, x)
    assert all(isinstance(tensor, td.Tensor) for tensor, _ in cases.values())
    assert session.stats().round_trips == 0
    check(cases)


def test_adding_a_tensor_to_an_array_in_place_gives_a_tensor_and_spares_the_array(s):
    total = array = np.ones(3, td.float32)
    total += td.arange(3, dtype=td.float32)
    assert isinstance(total, td.Tensor)
    check({"total": (total, np.float32([1, 2, 3]))})
    assert array.tolist() == [1, 1, 1]


def test_python_arguments_of_a_function_promote_as_python_numbers(s):
    def mix(xp, x, flag, count, rate, wave):
        return [
            x * flag,
            count * x,
            x + rate,
            x * wave,
            x * (1 - rate / count),
            xp.where(x, x, count),
        ]

    arrays = [sample(3, dtype=d) for d in (td.bool, td.uint8, td.int32, td.float16, td.float32)]
    numbers = True, 4, 2.5, 1 + 2j
    results = td.function(lambda xs, *rest: [mix(td, x, *rest) for x in xs])(arrays, *numbers)
    check(
        {
            (x.dtype, position): pair
            for x, tensors in zip(arrays, results, strict=True)
            for position, pair in enumerate(zip(tensors, mix(np, x, *numbers), strict=True))
        }
    )


USES_OF_AN_INTEGER = {
    "add": lambda x, n: x + n,
    "where": lambda x, n: td.where(x > 0, x, n),
    "set": lambda x, n: x.at[0].set(n),
    "full_like": td.full_like,
    "asarray": lambda x, n: td.asarray(n, dtype=x.dtype),
}


@pytest.mark.parametrize("use", USES_OF_AN_INTEGER.values(), ids=USES_OF_AN_INTEGER)
@pytest.mark.parametrize("number", [300, -1])
def test_a_python_integer_that_does_not_fit_is_an_error(s, use, number):
    x = td.asarray(np.uint8([0, 1]))
    for form in (use, td.function(use)):
        with pytest.raises(td.InvalidArgumentError, match=f"{number} is out of range for uint8"):
            form(x, number).numpy()


def test_a_list_that_is_written_into_a_tensor_must_fit_too():
    x = td.zeros(2, dtype=td.uint8)
    with pytest.raises(td.InvalidArgumentError, match="out of range for uint8"):
        x.at[:].set([1, 300])
    with pytest.raises(td.InvalidArgumentError, match="out of range for uint8"):
        x[:] = [1, 300]


def test_any_python_integer_compares_and_divides(s):
    x, cases = np.int8([-128, 0, 127]), {}
    for number in (300, -300, 2**63, 2**70, -(2**70)):
        for apply in (operator.lt, operator.eq, operator.truediv):
            cases[apply.__name__, number] = apply(td.asarray(x), number), apply(x, number)
    cases["argument"] = td.function(lambda x, n: x < n)(x, 300), [True] * 3
    cases["bfloat16"] = td.ones((), dtype=td.bfloat16) * 2**70, np.array(2.0**70, td.bfloat16)
    check(cases)


def test_clip_takes_bounds_beyond_the_dtype(s):
    x, wanted = np.uint8([0, 100, 255]), np.uint8([0, 100, 255])
    check(
        {
            "numbers": (td.clip(x, -1, 300), wanted),
            "arrays": (td.clip(x, np.int64(-1), np.int64(300)), wanted),
            "arguments": (td.function(td.clip)(x, -1, 300), wanted),
        }
    )


def test_a_list_of_tensors_and_numbers_makes_a_tensor(s):
    x = td.asarray(np.float32(2))
    check({"nested": (td.asarray([[x, x + 1], [x * 2, 5]]), np.float32([[2, 3], [4, 5]]))})
