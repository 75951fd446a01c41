"""Indexing and partial writes, against NumPy."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensord as td
from ops.checking import INTEGERS, LARGE, NUMBERS, check, sample, strings

UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
MODES = ["set", *UFUNCS]


def written(x, key, mode, updates):
    """The definition of a partial write: one element at a time, in order."""
    places = np.arange(x.size).reshape(x.shape)[key]
    result = x.flatten()
    updates = np.broadcast_to(np.asarray(updates, x.dtype), np.shape(places))
    for place, update in zip(np.ravel(places), updates.ravel(), strict=True):
        result[place] = update if mode == "set" else UFUNCS[mode](result[place], update)
    return result.reshape(x.shape)


def write_case(x, key, mode, updates):
    return getattr(td.asarray(x).at[key], mode)(updates), written(x, key, mode, updates)


@st.composite
def keys(draw, shape):
    """Integers, slices, arrays, masks, new axes and an ellipsis, in any valid mix."""
    count = draw(st.integers(0, 3))
    key, axis, has_ellipsis = [], 0, False
    while axis < len(shape):
        size = shape[axis]
        kinds = ["slice", "new"] + ["integer", "array", "array"] * (size > 0)
        kinds += ["mask"] * (count <= size) + ["ellipsis"] * (not has_ellipsis)
        kind, used = draw(st.sampled_from(kinds)), 1
        if kind == "slice":
            key.append(draw(st.slices(size + 1)))
        elif kind == "integer":
            key.append(draw(st.integers(-size, size - 1)))
        elif kind == "array":
            dtype = draw(st.sampled_from(INTEGERS))
            elements = st.integers(-size if dtype.kind == "i" else 0, size - 1)
            dimensions = st.sampled_from([(), (1,), (count,), (2, 1), (2, count)])
            key.append(draw(hnp.arrays(dtype, dimensions, elements=elements)))
        elif kind == "mask":
            key.append(np.array(draw(st.permutations(range(size)))) < count)
        elif kind == "new":
            key.append(None)
            used = 0
        else:
            key.append(...)
            has_ellipsis, used = True, draw(st.integers(0, len(shape) - axis))
        axis += used
    return tuple(key)


@st.composite
def accesses(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    return shape, draw(keys(shape)), draw(st.sampled_from(MODES)), draw(st.booleans())


def check_accesses(batch):
    cases = {}
    for shape, key, mode, is_scalar in batch:
        x = np.arange(np.prod(shape), dtype=td.int32).reshape(shape)
        updates = 3 if is_scalar else sample(*x[key].shape, dtype=td.int32)
        cases[f"{shape}[{key}]"] = td.asarray(x)[key], x[key]
        cases[f"{shape}.at[{key}].{mode}"] = write_case(x, key, mode, updates)
    check(cases)


@settings(max_examples=300)
@given(accesses())
def test_any_key_means_what_it_means_to_numpy_when_interpreted(session, access):
    check_accesses([access])


@settings(max_examples=6, phases=[Phase.generate])
@given(st.lists(accesses(), min_size=15, max_size=15))
def test_any_key_means_what_it_means_to_numpy_when_compiled(strict_session, batch):
    check_accesses(batch)


@pytest.mark.slow
@settings(max_examples=100, phases=[Phase.generate])
@given(st.lists(accesses(), min_size=15, max_size=15))
def test_many_more_keys_mean_the_same_when_compiled(strict_session, batch):
    check_accesses(batch)


CUBE = sample(2, 3, 4)
KEYS = [
    (),
    ...,
    None,
    -1,
    np.uint8(1),
    [1, 1, -2],
    [],
    [[]],
    [True, False],
    CUBE > 5,
    np.zeros((2, 3), bool),
    True,
    np.s_[:, False],
    np.s_[[0, 1], ..., np.True_],
    np.s_[:, CUBE[0] > 5],
    np.s_[0, :, [1, 2]],
    np.s_[:, [0], ..., [1, 2]],
    np.s_[:, [0], None, [1, 2]],
    np.s_[:, [[0], [2]], [1, 2]],
    np.s_[::-1, 5:, -(2**70) : 2**70],
    np.s_[:: 2**70, :: -(2**70)],
]


def test_unusual_keys_read_and_write(s):
    cases = {}
    for key in KEYS:
        cases[f"[{key}]"] = td.asarray(CUBE)[key], CUBE[key]
        cases[f"at[{key}]"] = write_case(CUBE, key, "add", sample(*CUBE[key].shape))
    check(cases)


def test_strings_are_read_and_set_by_any_key(s):
    x, cases = strings(2, 3, 4), {}
    for key in [*KEYS, (1, 2, 3)]:
        cases[f"[{key}]"] = td.asarray(x)[key], np.array(x[key], object)
        cases[f"at[{key}]"] = write_case(x, key, "set", b"new\0")
    check(cases)


def test_tensors_serve_as_indices_masks_and_bounds(s):
    x, rows, scalar = td.asarray(CUBE), td.arange(2) * 2, td.asarray(np.float32(3))
    check(
        {
            "indices": (x[:, rows, 1:], CUBE[:, [0, 2], 1:]),
            "scalar": (x[rows[1] - 1], CUBE[1]),
            "bound": (x[..., : rows[1]], CUBE[..., :2]),
            "mask": (x[x > 5], CUBE[CUBE > 5]),
            "mask of a scalar": (scalar[scalar > 1], np.float32([3])),
            "iteration": (td.stack(list(x)), CUBE),
        }
    )


def test_a_narrow_negative_index_reaches_the_end_of_a_long_axis(s):
    x, index = np.arange(LARGE), np.int8([-1, -128, 127])
    check({"read": (td.asarray(x)[index], x[index]), "write": write_case(x, index, "set", 0)})


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_duplicates_accumulate_and_the_last_set_wins(s, dtype):
    x, updates = sample(3, 2, dtype=dtype), sample(4, 2, dtype=dtype)
    x[0, 0] = updates[1, 1] = updates[3, 0] = 0
    modes = MODES[:3] if dtype.kind == "c" else MODES
    check({mode: write_case(x, [2, 0, -1, -3], mode, updates) for mode in modes})


def test_the_last_set_wins_however_the_operands_lie_in_memory(s):
    index, updates = np.random.default_rng(0).integers(-9, 9, (80, 70)), np.arange(5600)
    x, updates = np.zeros(9, int), updates.reshape(index.shape)
    cases = {}
    for name, view in {
        "plain": lambda a: a,
        "transposed": lambda a: a.T,
        "reversed": lambda a: a[::-1, ::-1],
        "one row reversed": lambda a: a[0, ::-1],
    }.items():
        result = td.asarray(x).at[view(td.asarray(index))].set(view(td.asarray(updates)))
        cases[name] = result, written(x, view(index), "set", view(updates))
        result = td.asarray(x).at[view(index)].set(view(td.asarray(updates)))
        cases[name, "updates alone"] = result, cases[name][1]
    check(cases)


@pytest.mark.parametrize("dtype", [td.bfloat16, td.float32], ids=str)
@pytest.mark.parametrize("repeats", [1, LARGE // 4])
def test_partial_min_and_max_keep_nan(s, dtype, repeats):
    x = np.tile(np.array([np.nan, 1, 2, 3], dtype), repeats)
    updates = np.tile(np.array([1, np.nan, 5, -np.inf], dtype), repeats)
    with np.errstate(invalid="ignore"):
        cases = {
            (mode, type(key)): write_case(x, key, mode, updates)
            for mode in ("min", "max")
            for key in (np.arange(len(x)), slice(None))
        }
    check(cases)


def test_one_value_for_a_mask_needs_no_fetch_and_works_in_a_function(s):
    @td.function
    def write(x, row):
        return [getattr(x.at[x[..., 0] > 5], mode)(row) for mode in MODES]

    row = sample(4)
    results = zip(MODES, write(CUBE, row), strict=True)
    check({mode: (t, written(CUBE, CUBE[..., 0] > 5, mode, row)) for mode, t in results})


def test_item_assignment_rebinds_only_the_tensor_that_it_is_given(s):
    x, wanted = td.asarray(CUBE), CUBE.copy()
    before, row = +x, x[0]
    for target in (x, wanted):
        target[0, 1:] = 7
        target[target > 8] = -1
        target[..., [0, 2]] += np.float64(1)
    check({"written": (x, wanted), "before": (before, CUBE), "row": (row, CUBE[0])})


@pytest.mark.parametrize("mode", MODES)
def test_a_variable_is_patched_without_a_copy(s, mode):
    table, key, rows = sample(LARGE, 4), np.s_[[7, -1, 7], 1:], sample(3, 3)
    s["table"] = table
    s["table"] = getattr(s["table"].at[key], mode)(rows)
    check({mode: (s["table"], written(table, key, mode, rows))})
    assert s.stats().copies == 0


def test_a_loop_over_a_small_tensor_fetches_it_once(session):
    squares = td.reshape(td.arange(60), (6, 10)) ** 2
    before = session.stats().round_trips
    assert [int(x) for row in range(6) for x in (squares[row, 0], squares[row, -1])] == [
        n**2 for row in range(0, 60, 10) for n in (row, row + 9)
    ]
    # One computes it for the first element, and one fetches it.
    assert session.stats().round_trips - before == 2
