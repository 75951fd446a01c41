"""Partial writes are done in place, and a step that fails leaves no trace of them."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensord as td

ROWS, WIDTH = 4096, 16
UFUNCS = {"add": np.add, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}
KEYS = {
    "integer": -1,
    "slice": np.s_[1:4:2],
    "backwards": np.s_[::-1, 1:],
    "ellipsis": np.s_[..., None, 0],
    "rows": np.array([3, 0, -2]),
    "points": (np.array([0, 1]), np.array([2, 0], np.uint8)),
    "rows and a slice": (np.array([[0], [2]]), np.s_[1:]),
    "apart": (np.array([1, 3]), np.s_[:], np.array([0, 1])),
    "mask": np.array([True, False, False, True]),
    "nothing": np.zeros(0, np.int32),
}


def zeros():
    return np.zeros((ROWS, WIDTH), np.float32)


@td.function
def add_rows(s, rows):
    s["table"] = s["table"].at[rows].add(1)


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_any_index_writes_what_numpy_would(s, key):
    expected = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    s["t"] = expected
    updates = -1 - expected[key]
    parts = key if isinstance(key, tuple) else (key,)
    tensors = tuple(td.asarray(p) if isinstance(p, np.ndarray) else p for p in parts)
    s["t"] = s["t"].at[tensors].set(updates)
    expected[key] = updates
    assert_array_equal(s["t"].numpy(), expected, strict=True)
    assert s.stats().copies == 0


@pytest.mark.parametrize("how", UFUNCS)
def test_duplicate_indices_accumulate(s, how):
    expected = np.full((3, 2), 4, np.int32)
    rows, updates = np.array([2, 0, 2, -1]), np.arange(1, 9, dtype=np.int32).reshape(4, 2)
    s["t"] = expected
    s["t"] = getattr(s["t"].at[rows], how)(updates)
    UFUNCS[how].at(expected, rows, updates)
    assert_array_equal(s["t"].numpy(), expected, strict=True)


def test_for_set_the_last_duplicate_wins(s):
    s["t"] = np.zeros(3, np.int64)
    s["t"] = s["t"].at[np.arange(9000) % 3].set(np.arange(9000))
    assert s["t"].tolist() == [8997, 8998, 8999]


def test_at_alone_changes_no_variable(s):
    s["t"] = [1, 2]
    assert s["t"].at[0].set(9).tolist() == [9, 2]
    assert s["t"].tolist() == [1, 2]


def test_updates_may_come_from_the_variable_itself(s):
    s["t"] = np.arange(5)
    s["t"] = s["t"].at[1:].set(s["t"][:-1])
    assert s["t"].tolist() == [0, 0, 1, 2, 3]


def test_a_step_can_return_the_rows_that_it_overwrites(s):
    @td.function
    def exchange(s, row, new):
        old = s["t"][row]
        s["t"] = s["t"].at[row].set(new)
        return old

    s["t"] = zeros()
    assert [float(exchange(s, 5, new)[0]) for new in (1, 2, 3)] == [0, 1, 2]


def test_mistakes_raise_at_their_line(session, cost):
    session["t"] = np.zeros((4, 2), np.int32)
    with cost(session) as spent:
        with pytest.raises(td.InvalidArgumentError, match="float64 into a tensor of int32"):
            session["t"].at[0].add(0.5)
        with pytest.raises(td.InvalidArgumentError, match=r"int32\[3\] to \[2\]"):
            session["t"].at[0].set([1, 2, 3])
        with pytest.raises(IndexError, match="index 4 is out of bounds"):
            session["t"].at[4].set(1)
    assert spent.round_trips == 0


class TestCopies:
    def test_a_patch_copies_nothing_and_sends_only_its_rows(self, s, cost):
        s["table"] = zeros()
        with cost(s) as spent:
            for row in range(10):
                s["table"] = s["table"].at[[row, 100]].add(np.ones((2, WIDTH), np.float32))
                add_rows(s, np.array([row]))
                add_rows.submit(s, np.array([row]))
        assert (spent.copies, spent.handles, spent.round_trips) == (0, 0, 30)
        assert spent.bytes_sent + spent.bytes_received < 10_000
        assert s["table"][[0, 9, 10, 100], 0].tolist() == [3, 3, 0, 10]

    def test_nor_do_reads_in_between(self, s):
        s["table"] = zeros()
        for count in range(1, 4):
            s["table"] = s["table"].at[0].add(1)
            assert s["table"].numpy().sum() == count * WIDTH
            row = s["table"][0]
            assert row.tolist() == [count] * WIDTH
        assert s.stats().copies == 0

    def test_nor_do_chained_patches_or_patches_of_several_variables(self, s):
        s.update(keys=zeros(), values=zeros())
        for _ in range(3):
            s.update(keys=s["keys"].at[0].add(1).at[1].add(2), values=s["values"].at[2].add(3))
        assert (s["keys"][:3, 0].tolist(), s["values"][:3, 0].tolist()) == ([3, 6, 0], [0, 0, 9])
        assert s.stats().copies == 0

    def test_nor_does_a_patch_inside_a_dict(self, s):
        s["model"] = {"table": zeros(), "bias": 1.0}
        for _ in range(3):
            s["model"] = {**s["model"], "table": s["model"]["table"].at[0].add(1)}
        assert s["model"]["table"][:2, 0].tolist() == [3, 0]
        assert s.stats().copies == 0

    def test_nor_does_an_index_that_the_step_computes(self, s):
        s.update(table=zeros(), scores=np.arange(5.0))
        for _ in range(3):
            s["table"] = s["table"].at[td.argmax(s["scores"])].add(1)
        assert s["table"][:6, 0].tolist() == [0, 0, 0, 0, 3, 0]
        assert s.stats().copies == 0

    def test_nor_do_several_clients(self, mine, join, in_threads):
        mine["table"] = zeros()

        def work(session):
            for _ in range(20):
                session["table"] = session["table"].at[[0, 7]].add(1)
                add_rows(session, np.array([7]))

        in_threads(work, [join() for _ in range(3)])
        assert mine["table"][[0, 1, 7], 0].tolist() == [60, 0, 120]
        assert mine.stats().copies == 0

    def test_nor_do_tiers_that_alternate(self, client, name):
        with (
            client.session(name, compile="never") as interpreted,
            client.session(name, compile="strict") as compiled,
        ):
            interpreted["table"] = zeros()
            for session in [interpreted, compiled] * 5:
                add_rows(session, np.array([3]))
            stats = compiled.stats()
            assert (stats.interpreted_runs, stats.compiled_runs, stats.copies) == (5, 5, 0)
            assert_array_equal(compiled["table"].numpy().sum(axis=1).nonzero()[0], [3])
            assert interpreted["table"][3].tolist() == [10] * WIDTH

    @pytest.mark.usefixtures("no_collector")
    def test_nor_does_a_patch_after_one_that_failed(self, s):
        s["table"] = zeros()
        with contextlib.suppress(IndexError):
            s["table"] = s["table"].at[np.array([ROWS])].add(1)
        s["table"] = s["table"].at[np.array([0])].add(1)
        assert (s.stats().copies, s.stats().handles) == (0, 0)

    def test_a_held_tensor_costs_one_copy(self, s):
        s["table"] = zeros()
        held = s["table"]
        for _ in range(3):
            add_rows(s, np.array([0]))
        assert s.stats().copies == 1
        assert not held.numpy().any()

    def test_a_fork_costs_one_copy(self, client, mine, mode):
        mine["table"] = zeros()
        with client.session(parent=mine.name, compile=mode) as fork:
            for _ in range(3):
                add_rows(fork, np.array([0]))
            add_rows(mine, np.array([0]))
            assert (fork.stats().copies, mine.stats().copies) == (1, 0)
            assert (float(fork["table"][0, 0]), float(mine["table"][0, 0])) == (3, 1)


class TestAFailingStepWritesNothing:
    @staticmethod
    def step(s, index):
        """Makes every kind of write, before and after the one that uses `index`."""
        s["count"] += 1
        s["whole"] = s["whole"] * 2
        s["new"] = 1
        del s["doomed"]
        s["table"] = s["table"].at[:2].add(1).at[np.array([5, 5])].multiply(3)
        s["other"] = s["other"].at[index(s)].set(7)
        s["table"] = s["table"].at[9].set(-1)

    @pytest.mark.parametrize(
        ("index", "culprit"),
        [
            (lambda s, bad: bad, 2**32 + 1),
            (lambda s, bad: bad * 2, -2 * ROWS),
            (lambda s, bad: td.astype(s["whole"][0, :2] * bad, td.int64), 2 * ROWS),
            (lambda s, bad: td.astype(s["table"][0, :2] * bad, td.int64), 2 * ROWS),
        ],
        ids=["an input", "computed from an input", "from a whole write", "from a patch"],
    )
    def test_an_index_out_of_range(self, s, index, culprit):
        step = td.function(lambda s, bad: self.step(s, lambda s: index(s, bad)))
        ones = np.ones((ROWS, WIDTH), np.float32)
        before = {"count": 0, "whole": ones, "doomed": 0, "table": ones, "other": ones}
        s.update(before)
        s["table"] = s["table"].at[0].multiply(1)  # Hands its memory to the session's tier.
        bad = culprit if culprit > 2**32 else culprit // 2
        with pytest.raises(td.InvalidArgumentError, match=f"index {culprit} is out of bounds"):
            step(s, np.array([0, bad]))
        assert list(s) == list(before)
        for name, value in before.items():
            assert_array_equal(s[name].numpy(), value)

        step(s, np.array([0, 1]))
        assert list(s) == ["count", "whole", "table", "other", "new"]
        assert s["table"][[0, 2, 5, 9], 0].tolist() == [2, 1, 9, -1]

    def test_a_result_that_fails(self, s):
        @td.function
        def step(s, exponent):
            s["table"] = s["table"].at[0].add(1)
            s["count"] += 1
            return s["count"] ** td.astype(exponent, td.int64)

        s.update(table=zeros(), count=1)
        with pytest.raises(td.InvalidArgumentError, match="negative power -1"):
            step(s, -1.0)
        assert (s["table"].numpy().any(), int(s["count"])) == (False, 1)
        assert int(step(s, 3.0)) == 8

    def test_a_lazy_update(self, s):
        s.update(table=zeros(), count=0, where=float(ROWS))
        held = s["count"]
        with pytest.raises(IndexError, match=f"index {ROWS} "):
            s.update(
                count=s["count"] + 1,
                table=s["table"].at[0].set(1).at[td.astype(s["where"], td.int32)].set(1),
            )
        assert (s["table"].numpy().any(), int(s["count"]), int(held)) == (False, 0, 0)

    def test_a_step_too_large_for_memory(self, s):
        s.update(table=zeros(), count=0)
        with pytest.raises(td.ResourceExhaustedError):
            s.update(table=s["table"].at[0].set(1), huge=td.ones((2**20, 2**20)) + s["count"])
        assert (list(s), s["table"].numpy().any()) == (["table", "count"], False)


def test_readers_see_all_of_an_update_or_none(mine, theirs, in_threads):
    mine["table"] = zeros()

    def write():
        for _ in range(40):
            add_rows(theirs, np.arange(0, ROWS, 2))

    def read():
        for _ in range(40):
            assert len(np.unique(mine["table"].numpy()[::2])) == 1

    in_threads(lambda work: work(), [write, read])
    assert float(mine["table"][0, 0]) == 40
