"""Typed constants: every function, for every dtype."""

import numpy as np
import pytest

import tensord as td
from ops.checking import COMPLEX, FLOATS, INTEGERS, NUMBERS, check
from tensord import constants

# The epsilon, the smallest normal number and the largest finite one, from each format's definition.
FORMATS = {
    td.float16: (2.0**-10, 2.0**-14, 65504.0),
    td.bfloat16: (2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    td.float32: (2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    td.float64: (2.0**-52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
}
LIMITS = ["min_value", "max_value", "min_finite_value", "max_finite_value"]
FLOATS_ONLY = ["epsilon", "min_positive_normal_value", "nan_value"]


def values_of(dtype):
    """The value of each constant that the dtype has."""
    values = {"zero": 0, "one": 1}
    if dtype in FLOATS:
        epsilon, smallest, largest = FORMATS[dtype]
        numbers = [-np.inf, np.inf, -largest, largest, epsilon, smallest, np.nan]
        return values | dict(zip(LIMITS + FLOATS_ONLY, numbers, strict=True))
    if dtype in COMPLEX:
        return values
    count = 2 if dtype == td.bool else 256**dtype.itemsize
    least = -count // 2 if dtype.kind == "i" else 0
    return values | dict(zip(LIMITS, [least, least + count - 1] * 2, strict=True))


def check_on_the_server(cases):
    """A constant alone is read without a call, so this puts each through an op."""
    assert all(tensor.shape == () for tensor, _ in cases.values())
    check({label: (tensor[None], wanted[None]) for label, (tensor, wanted) in cases.items()})


def test_each_constant_has_its_value_and_dtype(s):
    check_on_the_server(
        {
            (name, dtype): (getattr(constants, name)(dtype), np.array(value, dtype))
            for dtype in NUMBERS
            for name, value in values_of(dtype).items()
        }
    )


def test_every_public_constant_has_a_case():
    assert set(constants.__all__) == {"scalar", "scalar_like", *values_of(td.float32)}


@pytest.mark.parametrize("dtype", [d for d in [*NUMBERS, td.string] if d not in FLOATS], ids=str)
def test_a_constant_that_a_dtype_lacks_is_an_error(dtype):
    for name in FLOATS_ONLY + (LIMITS if dtype in [*COMPLEX, td.string] else []):
        with pytest.raises(td.InvalidArgumentError, match=f"{name}: not defined for"):
            getattr(constants, name)(dtype)


def test_scalar_takes_any_value_that_fits(s):
    fitting = [(True, dtype) for dtype in NUMBERS]
    fitting += [(4, dtype) for dtype in INTEGERS]
    fitting += [(value, dtype) for value in (-7, 0.5, -0.0, -3.2) for dtype in FLOATS + COMPLEX]
    fitting += [(1 - 2j, dtype) for dtype in COMPLEX]
    fitting += [(2**64 - 1, td.uint64), (np.int64(4), td.uint8), (b"a\0", td.string)]
    check_on_the_server({(v, d): (constants.scalar(v, d), np.array(v, d)) for v, d in fitting})


@pytest.mark.parametrize(
    ("value", "dtypes"),
    [
        (4.5, [td.bool, *INTEGERS]),
        (4.0, [td.bool, *INTEGERS]),
        (np.float32(4), INTEGERS),
        (1 + 0j, [td.bool, *INTEGERS, *FLOATS]),
        (300, [td.bool, td.int8, td.uint8]),
        (-1, [td.bool, td.uint8, td.uint64]),
        (2**64, INTEGERS),
        (1e39, [td.float16, td.bfloat16, td.float32, td.complex64]),
        (2**1024, FLOATS),
        ("4", NUMBERS),
        ([4], NUMBERS),
        (4, [td.string]),
    ],
    ids=lambda x: f"{x!r:.12}",
)
def test_scalar_refuses_a_cast_that_loses_more_than_rounding(value, dtypes):
    for dtype in dtypes:
        with pytest.raises(td.InvalidArgumentError, match="Invalid cast"):
            constants.scalar(value, dtype)


def test_scalar_like_has_rank_0_and_the_dtype_of_the_tensor(s):
    pairs = [(1, dtype) for dtype in NUMBERS] + [(-3, td.int32), (-3.2, td.float32)]
    check_on_the_server(
        {
            (v, d): (constants.scalar_like(td.ones((2, 3), dtype=d), v), np.array(v, d))
            for v, d in pairs
        }
    )
    with pytest.raises(td.InvalidArgumentError, match="Invalid cast"):
        constants.scalar_like(td.ones(2, dtype=td.int32), -3.2)


def test_filled_tensors_have_their_shape_and_dtype(s):
    cases = {"list": (td.zeros_like([1.0, 2.0, 3.0]), np.zeros(3))}
    for dtype in NUMBERS:
        like = np.ones(3, dtype)
        cases["zeros", dtype] = td.zeros((2, 2), dtype=dtype), np.zeros((2, 2), dtype)
        cases["zeros_like", dtype] = td.zeros_like(like), np.zeros(3, dtype)
        cases["full_like", dtype] = td.full_like(like, 7), np.full(3, 7, dtype)
    check(cases)


def test_a_filled_tensor_sends_no_data(s):
    like = np.empty((500, 500), td.float32)
    before = s.stats().bytes_sent
    s.update(a=td.zeros(like.shape), b=td.zeros_like(like), c=td.full_like(like, 7))
    assert s.stats().bytes_sent - before < 2000
    check({"a": (s["a"], np.zeros(like.shape)), "c": (s["c"], np.full_like(like, 7))})
