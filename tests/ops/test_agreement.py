"""The cases in which NumPy and XLA, as they come, give different answers."""

import array_api_strict
import ml_dtypes
import numpy as np
import pytest

import tensord as td
from ops.checking import FLOATS, HALVES, LARGE, check


@pytest.fixture(params=[6, LARGE])
def size(request):
    return request.param


@pytest.fixture
def row(size):
    """Checks `function` on operands and a result that are each repeated up to the size."""

    def case(function, *arrays):
        *operands, wanted = (np.resize(x, size) for x in arrays)
        return function(*map(td.asarray, operands)), wanted

    return case


def test_64_bit_values_are_exact(s, row):
    check(
        {
            "int64": row(lambda x: x + 1, np.int64(2**62), np.int64(2**62 + 1)),
            "uint64": row(lambda x: x - 1, np.uint64(2**64 - 1), np.uint64(2**64 - 2)),
            "float64": row(lambda x: x + 2.0**-52, 1.0, 1 + 2.0**-52),
        }
    )


def test_int32_computes_with_floats_in_float64(s, row, size):
    odd = np.int32(2**24 + 1)
    check(
        {
            "add": row(td.add, odd, np.float32(0.5), 2**24 + 1.5),
            "divide": row(td.divide, odd, np.int32(2), 2**23 + 0.5),
            "mean": (td.mean(np.full(size, odd)), 2.0**24 + 1),
        }
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_max_and_min_find_a_nan(s, size, dtype):
    x = np.resize(np.float32([1, -np.inf, 3, np.inf]), (3, size))
    x[1, [size // 2, -1]] = np.nan, -np.nan
    x[2] = -np.inf
    tensor, cases = td.asarray(x.astype(dtype)), {}
    for axis in (None, 1):
        for name in ("max", "min", "argmax", "argmin"):
            wanted = getattr(np, name)(x, axis=axis)
            wanted = wanted if name.startswith("arg") else wanted.astype(dtype)
            cases[name, axis] = getattr(td, name)(tensor, axis=axis), wanted
    check(cases)


@pytest.mark.parametrize("dtype", [td.bfloat16, td.float32, td.float64], ids=str)
def test_nan_and_infinity_pass_through_sums_and_products(s, size, dtype):
    x = np.ones((4, size), td.float32)
    x[:, size // 2], x[:, -2] = [np.nan, np.inf, np.inf, 0], [1, 1, -np.inf, np.inf]
    columns = np.resize(np.float32([1, 0]), (size, 2))
    tensor = td.asarray(x.astype(dtype))
    with np.errstate(invalid="ignore"):
        cases = {
            name: (getattr(td, name)(tensor, axis=1), getattr(np, name)(x, axis=1).astype(dtype))
            for name in ("sum", "prod", "var", "cumulative_sum", "cumulative_prod")
        }
        cases["matmul"] = tensor @ columns.astype(dtype), (x @ columns).astype(dtype)
    check(cases)


@pytest.mark.parametrize("dtype", [td.bool, td.int8, td.uint8, td.int32, td.uint64], ids=str)
def test_large_integer_reductions_and_products_are_exact_and_wrap(s, dtype):
    x = np.random.default_rng(0).integers(0, 2**64, (80, 80), td.uint64) | 1
    x = x % 3 == 0 if dtype == td.bool else x.astype(dtype)
    tensor = td.asarray(x)
    names = ["sum", "prod", "max", "min", "argmax", "all", "any"]
    cases = {name: (getattr(td, name)(tensor), getattr(np, name)(x)) for name in names}
    cases["narrow"] = td.sum(tensor, axis=0, dtype=td.int8), x.sum(0, td.int8)
    cases["matmul"] = tensor @ tensor, x @ x
    check(cases)


def test_a_reduction_can_be_spread_over_its_vector_again(s, size):
    x = np.arange(size, dtype=td.float32) % 4
    tensor = td.asarray(x)
    cases = {
        "max": (tensor - td.max(tensor, keepdims=True), x - 3),
        "softmax": (td.nn.softmax(tensor, axis=0), np.exp(x) / np.exp(x).sum()),
    }
    check(cases, ulps=8)


def test_division_by_a_constant_is_no_multiplication(s, row, size):
    whole = np.arange(size, dtype=td.float32)
    check(
        {
            "floor": row(lambda x: td.floor(x / 41), whole * 41, whole),
            "floor_divide": row(lambda x: x // 41, whole * 41, whole),
        }
    )


def test_a_nan_times_a_mask_is_nan(s, row):
    x, mask = np.float32([np.nan, np.inf, -2]), [False]
    check({"multiply": row(td.multiply, x, mask, np.float32([np.nan, np.nan, -0.0]))})


@pytest.mark.parametrize("bad", [LARGE + 1, -LARGE - 2, 2**32 + 1, np.uint64(2**64 - 1)])
@pytest.mark.parametrize("computed", [False, True])
def test_an_index_out_of_range_is_named_and_nothing_is_written(s, size, bad, computed):
    @td.function
    def write(s, indices, floats):
        # A float keeps the check from running ahead of the compiled program.
        indices = indices + td.astype(floats, indices.dtype) if computed else indices
        s["count"] += 1
        s["table"] = s["table"].at[indices].add(1)

    s.update(table=np.zeros(LARGE + 1, td.float32), count=0)
    indices = np.zeros(size, np.asarray(bad).dtype)
    indices[-1] = bad
    message = f"index {bad} is out of bounds for axis 0 with size {LARGE + 1}"
    with pytest.raises(td.InvalidArgumentError, match=message):
        write(s, indices, np.float32(0))
    with pytest.raises(td.InvalidArgumentError, match=message):
        s["table"][indices].numpy()
    assert not s["table"].numpy().any()
    assert s["count"].item() == 0


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_floats_accumulate_in_32_bits(s, dtype):
    def exactly(value):
        return np.asarray(value, td.float32).astype(dtype)

    ones = td.asarray(np.ones((LARGE, 2), dtype))
    check(
        {
            "short": (td.sum(ones[:1000, 0]), exactly(1000)),
            "sum": (td.sum(ones, axis=0), exactly([LARGE] * 2)),
            "mean": (td.mean(ones * 1024), exactly(1024)),
            "cumulative_sum": (td.cumulative_sum(ones[:, 0]), exactly(range(1, LARGE + 1))),
            "matmul": (ones.T @ ones, exactly([[LARGE] * 2] * 2)),
        }
    )


def test_a_float32_sum_does_not_stall_at_2_to_the_24(s):
    ones = td.ones((50_000_000, 2), dtype=td.float32)
    check({"sum": (td.sum(ones, axis=0), np.float32([5e7, 5e7]))})


def test_an_integer_divided_by_zero_is_zero(s, row):
    check(
        {
            (name, dtype): row(getattr(td, name), dtype(7), dtype(0), dtype(0))
            for name in ("floor_divide", "remainder")
            for dtype in (np.int32, np.uint32)
        }
        | {"embedded": row(lambda x: x // 0, 7, 0)}
    )


def test_integers_wrap(s, row):
    least = np.int32(-(2**31))
    check(
        {
            "power": row(td.pow, [2, 2, 3], [63, 64, 65], [-(2**63), 0, 3**65 % 2**64]),
            "embedded power": row(lambda x: x**64, 2, 0),
            "quotient": row(lambda x: x // -1, least, least),
            "remainder": row(lambda x: x % -1, least, np.int32(0)),
            "abs": row(td.abs, least, least),
            "comparison": row(lambda x: x - 1 < x, least, False),
        }
    )


def test_an_integer_to_a_negative_power_is_an_error(s, size):
    exponents = np.ones(size, td.int32)
    exponents[-1] = -3
    for power in (td.pow(2, exponents), td.pow(exponents, -3)):
        with pytest.raises(td.InvalidArgumentError, match=r"pow: .* negative power -3"):
            power.numpy()


def test_floats_saturate_as_integers(s, row):
    x, signed = np.float32([np.nan, 3e10, -1, -3e10]), np.int32([0, 2**31 - 1, -1, -(2**31)])
    check(
        {
            "int32": row(lambda x: td.astype(x, td.int32), x, signed),
            "uint8": row(lambda x: td.astype(x, td.uint8), x, np.uint8([0, 255, 0, 0])),
            "folded": (td.astype(td.asarray(x).concrete(), td.int32), signed),
        }
    )


def test_a_cast_to_a_narrower_float_and_back_rounds(s, size):
    cases = {}
    for dtype in HALVES:
        x = np.full((2, size), 1 + 2**-12, td.float32)
        alone, summed = (td.astype(td.astype(x, dtype), td.float32) for _ in range(2))
        cases["alone", dtype] = alone, np.ones_like(x)
        cases["summed", dtype] = td.sum(summed, axis=1), np.float32([size, size])
    check(cases)


def test_float64_rounds_once_to_float16(s, row):
    x = [1 + 2**-11 + 2**-40, 65520 - 2**-20, 65520]
    wanted = np.float16([1 + 2**-10, 65504, np.inf])
    check({"astype": row(lambda x: td.astype(x, td.float16), x, wanted)})


def test_uint64_and_int64_compare_exactly(s, row):
    unsigned, signed = np.uint64([2**53 + 1, 2**64 - 1, 5]), np.int64([2**53, -1, 5])
    check(
        {
            "equal": row(td.equal, unsigned, signed, [False, False, True]),
            "greater": row(td.greater, unsigned, signed, [True, True, False]),
            "less": row(td.less, signed, unsigned, [True, True, False]),
        }
    )


def test_a_cumulative_sum_of_int8_is_int64(s, row, size):
    check({"sum": row(td.cumulative_sum, np.int8(100), 100 * np.arange(1, size + 1))})


@pytest.mark.parametrize("dtype", [td.bfloat16, td.float32], ids=str)
def test_sorting_is_stable_and_puts_nan_last(s, size, dtype):
    x = np.resize(np.float32([0.0, -np.nan, -0.0, np.inf, np.nan, 0.0, -1]), size)
    tensor, cases = td.asarray(x.astype(dtype)), {}
    for descending in (False, True):
        order = array_api_strict.argsort(array_api_strict.asarray(x), descending=descending)
        order = np.from_dlpack(order)
        cases["argsort", descending] = td.argsort(tensor, descending=descending), order
        cases["sort", descending] = td.sort(tensor, descending=descending), x[order].astype(dtype)
    check(cases)


def test_zeros_have_the_sign_that_the_array_api_gives_them(s, row):
    rows = {
        "remainder": ([-4, 4, -0.0, 0.0], [2, -2, 3, -3], [0.0, -0.0, 0.0, -0.0]),
        "floor_divide": ([0.0, -0.0, -1, 1], [-3, 3, -3, -np.inf], [-0.0, -0.0, 0.0, -0.0]),
        "sign": ([-0.0, 0.0], [0.0, 0.0]),
        "maximum": ([0.0, -0.0, -0.0], [-0.0, 0.0, -0.0], [0.0, 0.0, -0.0]),
        "minimum": ([0.0, -0.0, 0.0], [-0.0, 0.0, 0.0], [-0.0, -0.0, 0.0]),
    }
    check({name: row(getattr(td, name), *map(np.float32, rows[name])) for name in rows})


@pytest.mark.parametrize("dtype", [td.float32, td.float64], ids=str)
def test_logarithms_of_exact_powers_are_whole(s, dtype):
    twos, tens = np.arange(-120, 120), np.arange(11)
    check(
        {
            "log2": (td.log2(np.ldexp(1.0, twos).astype(dtype)), twos.astype(dtype)),
            "log10": (td.log10((10**tens).astype(dtype)), tens.astype(dtype)),
            "pow": (td.pow(2, twos.astype(dtype)), np.ldexp(1.0, twos).astype(dtype)),
        }
    )


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_bit_pattern_of_a_16_bit_float_survives_a_move(s, dtype):
    def moves(xp, x):
        return [xp.concat([x, x]), x.T, xp.where(np.eye(256, dtype=bool), x, x[::-1]), x[[1, -1]]]

    bits = np.arange(2**16, dtype=td.uint16).reshape(256, 256)
    x = td.asarray(bits.view(dtype))
    results = td.Optional(*moves(td, x), x.at[np.arange(256)[::-1]].set(x)).numpy()
    for result, wanted in zip(results, [*moves(np, bits), bits[::-1]], strict=True):
        np.testing.assert_array_equal(result.view(td.uint16), wanted)


def test_a_bool_that_is_neither_0_nor_1_is_refused(s, size):
    data = np.full(size, 2, td.uint8)
    with pytest.raises(td.InvalidArgumentError, match="a bool must be the byte 0 or 1"):
        s["flags"] = data.view(td.bool)
    assert "flags" not in s


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_subnormal_floats_are_stored_and_moved_exactly(s, size, dtype):
    x = np.resize(np.arange(1, 100, dtype=f"u{dtype.itemsize}"), size).view(dtype)
    assert 0 < x[0] < ml_dtypes.finfo(dtype).smallest_normal
    s["x"] = x
    tensor, places, odd = s["x"], np.arange(size)[::-1], np.arange(size) % 2 == 1
    check(
        {
            "transpose": (td.reshape(tensor, (2, -1)).T, x.reshape(2, -1).T),
            "slice": (tensor[::-2], x[::-2]),
            "gather": (tensor[places], x[places]),
            "scatter": (tensor.at[places].set(tensor), x[places]),
            "scatter to one place": (tensor.at[0].set(x[1]), np.concat([x[1:2], x[1:]])),
            "concat": (td.concat([tensor, tensor]), np.concat([x, x])),
            "broadcast": (td.broadcast_to(tensor, (2, size)), np.stack([x, x])),
            "fill": (td.full(size, tensor[0]), np.full(size, x[0])),
            "where with a scalar": (td.where(odd, tensor, tensor[0]), np.where(odd, x, x[0])),
            "where": (td.where(odd, tensor, x[places]), np.where(odd, x, x[places])),
        }
    )
