"""Results whose shape depends on data, and selection without a full sort."""

import numpy as np
import pytest

import tensord as td
from ops.checking import NUMBERS, check
from ops.drawing import Draw
from ops.test_functions import labelled

X = np.int32([[3, 0, 3], [7, 0, 3]])

DATA_DEPENDENT = [td.nonzero, td.unique_all, lambda x: td.repeat(x[0], x[1]), lambda x: x[x > 0]]


@pytest.mark.parametrize("function", DATA_DEPENDENT)
def test_inside_a_function_they_ask_for_a_size(session, function):
    with pytest.raises(td.InvalidArgumentError, match="give size="):
        td.function(function)(X)


def test_a_size_cuts_or_pads_the_result(s):
    @td.function
    def sized(x):
        return {
            "nonzero, cut": td.nonzero(x, size=3),
            "nonzero, padded": td.nonzero(x, size=5, fill_value=-1),
            "unique, cut": tuple(td.unique_counts(x, size=2)),
            "unique, padded": tuple(td.unique_counts(x, size=4)),
            "unique, filled": td.unique_values(x, size=4, fill_value=-1),
            "unique of nothing": td.unique_values(x[:0], size=2, fill_value=9),
            "repeat": (td.repeat(x[1], x[0], size=4), td.repeat(x[1], x[0], size=7)),
        }

    assert {
        name: td.asarray(found).tolist() for name, found in sized(X).items() if name != "repeat"
    } == {
        "nonzero, cut": [[0, 0, 1], [0, 2, 0]],
        "nonzero, padded": [[0, 0, 1, 1, -1], [0, 2, 0, 2, -1]],
        "unique, cut": [[0, 3], [2, 3]],
        "unique, padded": [[0, 3, 7, 0], [2, 3, 1, 0]],
        "unique, filled": [0, 3, 7, -1],
        "unique of nothing": [9, 9],
    }
    assert [found.tolist() for found in sized(X)["repeat"]] == [[7, 7, 7, 3], [7, 7, 7, 3, 3, 3, 3]]


def test_a_mask_on_the_server_stays_there(session):
    session["x"] = np.arange(1_000_000)
    before = session.stats().bytes_received
    assert session["x"][session["x"] % 400_000 == 1].tolist() == [1, 400_001, 800_001]
    assert session.stats().bytes_received - before < 1000


def test_a_computed_count_below_zero_fails_the_step(s):
    with pytest.raises(td.InvalidArgumentError, match="cannot repeat -3 times"):
        td.repeat(X[0], -td.asarray(X[0]), size=2).numpy()


def test_isin_is_exact_across_signed_and_unsigned(session):
    sought, members = np.uint64([2**53 + 1, 2**64 - 1, 5]), np.int64([2**53, -1, 5])
    assert td.isin(sought, members).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "dtype",
    [d if d == td.float32 else pytest.param(d, marks=pytest.mark.slow) for d in NUMBERS[:-2]],
    ids=str,
)
def test_top_k_is_the_start_of_a_stable_sort_with_nan_greatest(s, dtype):
    cases = {}
    for shape, k, largest in [
        ((40, 12), 3, True),
        ((40, 12), 11, False),
        ((40, 12), 12, True),
        ((3, 4, 300), 1, True),
        ((3, 4, 300), 40, True),
        ((300,), 40, False),
    ]:
        x = Draw(dtype).array(shape, dtype)
        # Ranks make ties of zeros and of NaNs, and negate safely.
        ranks = np.unique(x if dtype.kind in "biu" else x.astype(float), return_inverse=True)[1]
        order = np.argsort(-ranks if largest else ranks, stable=True)[..., :k]
        wanted = np.take_along_axis(x, order, -1), order
        cases |= labelled(shape, k, td.nn.top_k(x, k, largest=largest), wanted)
    check(cases)
