"""Lists, optionals, dicts and unset slots, with their zeros and their strict addition."""

import asyncio
import copy

import numpy as np
import pytest

import tensord as td
from tensord import UNSET as _
from tensord import Optional, TensorList


def plain(value):
    """A value's contents as Python objects."""
    if hasattr(value, "numpy") and value is not _:
        return plain(value.numpy())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def nested(*rows):
    return TensorList(map(TensorList, rows))


class TestZerosLike:
    @pytest.mark.parametrize("dtype", [td.bool, td.uint8, td.bfloat16, td.complex64], ids=str)
    def test_numbers_give_zero_and_bool_gives_false(self, s, dtype):
        zeros = td.zeros_like(np.ones((2, 1), dtype)).numpy()
        assert (zeros.dtype, zeros.tolist()) == (dtype, [[0], [0]])

    @pytest.mark.parametrize(
        ("value", "expected"),
        [
            (TensorList([1, _, 2]), [0, _, 0]),
            (nested([1, 2], [_]), [[0, 0], [_]]),
            (Optional(1.5, TensorList([True])), (0, [False])),
            (Optional(), None),
            ({"w": [np.inf, np.nan], "b": _}, {"w": [0, 0], "b": _}),
        ],
    )
    def test_variants_recurse(self, s, value, expected):
        assert plain(td.zeros_like(value)) == expected

    def test_unset_stays_unset(self):
        assert td.zeros_like(_) is _

    @pytest.mark.parametrize("value", ["text", TensorList([b"a"]), Optional(1, "a")], ids=repr)
    def test_strings_are_an_error(self, value):
        with pytest.raises(td.InvalidArgumentError, match="zeros_like: not defined for string"):
            td.zeros_like(value)


class TestAddN:
    @pytest.mark.parametrize(
        ("values", "expected"),
        [
            ([[1, 2], [3, 4], [5, 6]], [9, 12]),
            ([_, 3], 3),
            ([3, _], 3),
            ([_, _], _),
            ([_, TensorList([1, _])], [1, _]),
            ([TensorList([5, _, _]), TensorList([_, _, 10])], [5, _, 10]),
            ([TensorList([_, _]), TensorList([1, _])], [1, _]),
            ([nested([1, 2], [3, 4]), nested([5, 6], [7, 8])], [[6, 8], [10, 12]]),
            ([Optional(1), Optional(2)], (3,)),
            ([Optional(), Optional()], None),
            ([{"a": 1, "b": _}, {"b": 2.5, "a": 10}], {"a": 11, "b": 2.5}),
        ],
    )
    def test_sums(self, s, values, expected):
        assert plain(td.add_n(values).numpy()) == expected

    @pytest.mark.parametrize(
        ("values", "message"),
        [
            ([np.float32(1), np.float64(1)], r"float32\[\] and float64\[\]"),
            ([np.ones(2), np.ones(3)], r"float64\[2\] and float64\[3\]"),
            ([np.ones(2), 1.0], r"float64\[2\] and float64\[\]"),
            ([np.ones(1), np.ones((1, 1))], r"float64\[1\] and float64\[1, 1\]"),
            ([True, True], "bool"),
            (["a", "b"], "string"),
            ([TensorList([True]), TensorList([False])], "bool"),
            ([TensorList([1, 2]), TensorList([1, 2, 3])], "lengths 2 and 3"),
            ([TensorList([1, _]), TensorList([_, 1.0])], r"int64.*float64"),
            ([TensorList([_], td.int8), TensorList([_], td.float32)], r"int8.*float32"),
            ([Optional(), Optional(1)], r"optional\(\) and optional\(int64"),
            ([TensorList([1]), Optional(1)], r"list\(.* and optional\("),
            ([TensorList([1]), 1], r"list\(.* and int64"),
            ([{"a": 1}, {"b": 1}], r"'a'.*'b'"),
            ([], "at least one"),
        ],
    )
    def test_what_does_not_match_is_an_error_that_names_it(self, values, message):
        with pytest.raises(td.InvalidArgumentError, match=f"add_n: .*{message}"):
            td.add_n(values)

    def test_plus_is_the_same_addition(self, s):
        total = TensorList([5, _, _]) + TensorList([_, _, 10])
        assert (plain(total), total.stack().tolist()) == ([5, _, 10], [5, 0, 10])
        assert [plain(x) for x in (_ + td.asarray(1), td.asarray(1) + _, np.ones(1) + _)] == [
            1,
            1,
            [1],
        ]

    def test_a_list_is_not_mistaken_for_a_tensor(self, session):
        with pytest.raises(td.InvalidArgumentError, match=r"list\("):
            td.ones(2) + TensorList([1.0, 2.0])
        with pytest.raises(td.InvalidArgumentError, match=r"list\("):
            td.sum(TensorList([1.0, 2.0]))

    def test_a_sum_of_variants_is_lazy_and_one_step(self, s, cost):
        with cost(s) as spent:
            total = td.add_n([nested([1, 2], [3])] * 3)
            assert not total.is_materialized
            assert plain(total) == [[3, 6], [9]]
        assert (spent.round_trips, spent.runs) == (1, 1)


class TestLists:
    def test_each_change_returns_a_new_list(self, s):
        original = TensorList([1, _], td.float32)
        changed = original.set(1, 2).append(3).set(-3, _)
        assert (plain(original), plain(changed)) == ([1, _], [_, 2, 3])
        assert (len(changed), changed[0], changed[-1].dtype) == (3, _, td.float32)

    def test_changing_an_item_changes_no_list(self, session):
        items = TensorList([td.asarray([1, 2])])
        item = items[0]
        item += 1
        assert plain(items) == [[1, 2]]
        with pytest.raises(td.InvalidArgumentError, match=r"\.set\("):
            items[0] = item

    def test_items_share_a_dtype_but_not_a_shape(self, session):
        ragged = TensorList([np.ones(1), np.ones(2)])
        assert plain(ragged) == [[1], [1, 1]]
        with pytest.raises(td.InvalidArgumentError, match="differ in shape"):
            ragged.stack()
        with pytest.raises(td.InvalidArgumentError, match="list of float64 cannot hold float32"):
            ragged.append(np.float32(1))

    def test_python_numbers_find_a_common_dtype_in_any_order(self, session):
        assert TensorList([1, _, 2.5]).dtype == TensorList([2.5, 1]).dtype == td.float64
        assert TensorList([1, np.float32(2)]).dtype == td.float32

    def test_stack_fills_unset_slots_with_zeros(self, s):
        assert TensorList([_, np.ones(2)]).stack().tolist() == [[0, 0], [1, 1]]
        assert nested([1, _], [_, 4]).stack().tolist() == [[1, 0], [0, 4]]
        assert nested([1, 2], [_, _]).stack().tolist() == [[1, 2], [0, 0]]
        assert TensorList([], td.int8).stack().numpy().shape == (0,)

    def test_an_index_out_of_range_raises(self):
        with pytest.raises(IndexError, match="index 2 is out of bounds for length 2"):
            TensorList([1, 2])[2]


class TestVariables:
    @pytest.mark.parametrize(
        ("value", "expected"),
        [
            (TensorList([np.ones(2), _]), [[1, 1], _]),
            (TensorList([], td.float32), []),
            (TensorList(["a", b"\xff\0"]), [b"a", b"\xff\0"]),
            (Optional(1, Optional(), TensorList([2.5])), (1, None, [2.5])),
            (Optional(), None),
            (_, _),
            ({}, {}),
            ({"a": {7: Optional(True)}}, {"a": {7: (True,)}}),
        ],
    )
    def test_a_variant_comes_back_as_it_was_stored(self, mine, theirs, value, expected):
        mine["v"] = value
        assert plain(theirs["v"].numpy()) == expected

    def test_a_list_keeps_its_dtype(self, session):
        session["v"] = TensorList([], td.float32)
        session["v"] = session["v"].append(1)
        assert session["v"][0].dtype == td.float32
        with pytest.raises(td.InvalidArgumentError, match=r"list of float32.*list of int64"):
            session["v"] = TensorList([1])

    def test_appending_sends_only_the_new_item(self, s, cost):
        s["v"] = TensorList([np.ones(100_000)])
        with cost(s) as spent:
            s["v"] = s["v"].append(2.0)
        assert spent.bytes_sent + spent.bytes_received < 1000
        assert (len(s["v"]), spent.handles) == (2, 0)

    def test_a_held_variant_keeps_its_value(self, s):
        s["v"] = TensorList([1, 2])
        held = s["v"]
        s["v"] = TensorList([_])
        assert plain(held) == [1, 2]

    def test_a_plain_read_follows_another_clients_new_structure(self, mine, theirs):
        mine["v"] = TensorList([1])
        theirs["v"] = TensorList([1, 2])
        assert plain(mine["v"]) == [1, 2]

    @pytest.mark.parametrize("start", [[], [1]])
    def test_an_append_never_drops_another_clients(self, mine, theirs, start):
        mine["v"] = TensorList(start, td.int64)
        seen = mine["v"]
        theirs["v"] = theirs["v"].append(2)
        with pytest.raises(td.FailedPreconditionError):
            mine["v"] = seen.append(3)
        assert plain(mine["v"]) == [*start, 2]

    def test_an_empty_list_that_was_read_can_be_filled_and_replaced(self, s):
        s["v"] = TensorList([], td.int64)
        assert len(s["v"]) == 0
        td.function(lambda s: s.update(v=s["v"].append(1)))(s)
        s["v"] = TensorList([5, 6])
        assert plain(s["v"]) == [5, 6]

    def test_a_write_into_a_stored_dict_is_never_silently_lost(self, session):
        session["d"] = {"w": np.ones(2)}
        with pytest.raises(td.InvalidArgumentError, match=r"\{\*\*s\[name\]"):
            session["d"]["w"] += 1
        with pytest.raises(td.InvalidArgumentError, match=r"\.at\["):
            session["d"]["w"][0] = 0
        assert plain(session["d"]) == {"w": [1, 1]}

    def test_changing_a_tensor_taken_from_a_dict_changes_no_dict(self, session):
        session["d"] = {"w": 1}
        d = session["d"]
        for w in (d["w"], d.get("w"), *d.values(), dict(d.items())["w"], {**d}["w"]):
            w += 1
        assert plain(d) == {"w": 1}

    def test_a_stored_dict_stays_a_variant_through_a_function(self, s):
        s["d"] = {"w": 1}
        assert plain(td.function(lambda d: d + d)(s["d"]).numpy()) == {"w": 2}

    def test_a_stored_dict_can_be_copied(self, session):
        session["d"] = {"w": 1, "u": _}
        assert plain(copy.deepcopy(session["d"])) == {"w": 1, "u": _}

    def test_a_variant_can_be_awaited(self, s):
        async def main():
            return await (s["v"] + s["v"])

        s["v"] = Optional(1, 2)
        assert plain(asyncio.run(main())) == (2, 4)

    def test_functions_take_and_return_variants(self, s):
        @td.function
        def step(s, items):
            s.accumulate("sum", items)
            return Optional(s["sum"], s["sum"].stack())

        step(s, TensorList([5, _, _]))
        assert plain(step(s, TensorList([1, _, 10]))) == ([6, _, 10], [6, 0, 10])


class TestAccumulate:
    def test_an_unset_variable_counts_as_zero(self, s):
        s.accumulate("g", np.float32(1.5))
        s.accumulate("g", 2)
        s.accumulate("g", _)
        assert (s["g"].dtype, float(s["g"])) == (td.float32, 3.5)
        s["g"] = _
        s.accumulate("g", [1, 2])
        assert s["g"].tolist() == [1, 2]

    @pytest.mark.parametrize("addend", [np.ones(1), np.ones(2, np.float32), 1.0, Optional(1.0)])
    def test_it_is_strict(self, session, addend):
        session["g"] = np.ones(2)
        with pytest.raises(td.InvalidArgumentError, match=r"cannot add float64\[2\] and"):
            session.accumulate("g", addend)
        assert session["g"].tolist() == [1, 1]

    def test_four_clients_at_once_end_at_the_exact_sum(self, mine, join, in_threads):
        def work(worker):
            number, session = worker
            slots = TensorList([1 if slot == number else _ for slot in range(5)])
            for _step in range(25):
                session.accumulate("g", np.full(3, number + 1, np.float32))
                session.accumulate("tree", {"slots": slots, "count": 1})

        in_threads(work, [(number, join()) for number in range(4)])
        assert mine["g"].tolist() == [250] * 3
        assert plain(mine["tree"]) == {"slots": [25, 25, 25, 25, _], "count": 100}
