"""`td.function`: what it takes and returns, when it traces, and what it refuses."""

import collections
import traceback

import numpy as np
import pytest

import tensord as td

SMALL = 64 << 10


def f32(*values):
    return np.array(values, np.float32)


def counting(body, **options):
    """A td.function whose `traces` says how often its body has run."""

    def counted(*args, **kwargs):
        function.traces += 1
        return body(*args, **kwargs)

    counted.__wrapped__ = body
    function = td.function(counted, **options)
    function.traces = 0
    return function


@td.function
def accumulate(s, x):
    """Adds to the total."""
    s["total"] += x
    return td.sum(s["total"])


class TestCalls:
    def test_a_call_runs_at_once_in_one_round_trip(self, mine, theirs, cost):
        mine["total"] = f32(0, 0, 0)
        with cost(mine) as spent:
            result = accumulate(mine, f32(1, 1, 1))
            assert theirs["total"].tolist() == [1, 1, 1]
            assert result.is_materialized
            assert result.device is mine
            assert float(result) == 3
        assert (spent.round_trips, spent.runs) == (1, 1)

    @pytest.mark.parametrize(("size", "round_trips"), [(SMALL, 1), (SMALL + 1, 2)])
    def test_results_up_to_64_kib_come_with_the_reply(self, s, cost, size, round_trips):
        fill = td.function(lambda x: td.full(size, x))
        with cost(s) as spent:
            assert fill(np.uint8(3)).tolist() == [3] * size
        assert spent.round_trips == round_trips

    def test_a_large_result_stays_on_the_server_until_it_is_dropped(self, s, cost):
        double = td.function(lambda x: x * 2)
        x = double(np.ones(SMALL))
        with cost(s) as spent:
            x = double(double(x))
        assert spent.bytes_sent + spent.bytes_received < 1000
        assert (float(x[0]), s.stats().handles) == (8, 1)
        del x
        assert s.stats().handles == 0

    def test_it_runs_in_the_session_passed_to_it_else_the_current_one(self, client, s):
        double = td.function(lambda x: x * 2)
        assert double(1).device is s
        other = client.session()
        other["total"] = 1
        assert accumulate(other, 1).device is other
        assert "total" not in s
        other.close()

    def test_it_needs_exactly_one_session(self, client):
        function = td.function(lambda *_: None)
        with pytest.raises(td.FailedPreconditionError, match="needs a session"):
            function(1)
        with client.session() as one, client.session() as two:
            with pytest.raises(td.InvalidArgumentError, match="only one session"):
                function(one, two)
            two["v"] = 1
            with pytest.raises(td.InvalidArgumentError, match="cannot mix"):
                function(one, two["v"])

    def test_the_body_sees_its_own_writes(self, s):
        @td.function
        def step(s):
            before = s["v"]
            s["v"] = before + 1
            del s["gone"]
            s.accumulate("sum", s["v"])
            s.accumulate("sum", s.setdefault("v", 100))
            assert ("gone" in s, list(s)) == (False, ["v", "sum"])
            return before, s["v"], s.run("negative", s["sum"])

        s.update(v=1, gone=0)
        assert [int(x) for x in step(s)] == [1, 2, -4]
        assert list(s) == ["v", "sum"]

    def test_del_lets_the_body_change_a_dtype(self, s):
        @td.function
        def narrow(s):
            s["v"] = td.astype(s.pop("v"), td.int8)

        s["v"] = 2.5
        narrow(s)
        assert (s["v"].dtype, int(s["v"])) == (td.int8, 2)

    def test_a_function_that_calls_another_is_still_one_step(self, s, cost):
        twice = td.function(lambda s, x: accumulate(s, x) + accumulate(s, x))
        s["total"] = 0
        with cost(s) as spent:
            assert int(twice(s, 5)) == 15
        assert (spent.round_trips, spent.runs) == (1, 1)

    def test_a_method_keeps_its_instances_apart(self, session):
        class Scaler:
            def __init__(self, factor):
                self.factor = factor

            @td.function
            def scale(self, x):
                return x * self.factor

        assert (int(Scaler(2).scale(5)), int(Scaler(3).scale(5))) == (10, 15)

    def test_it_keeps_its_name_and_docstring(self):
        assert (accumulate.__name__, accumulate.__doc__) == ("accumulate", "Adds to the total.")

    def test_threads_that_share_a_session_take_turns(self, s, in_threads):
        s["total"] = 0
        seen = in_threads(lambda _: [int(accumulate(s, 1)) for _ in range(50)], range(4))
        assert sorted(total for totals in seen for total in totals) == [*range(1, 201)]


class TestArguments:
    def test_containers_keep_their_structure(self, s):
        Pair = collections.namedtuple("Pair", "left right")

        @td.function
        def rearrange(tree, *, extra):
            pair = tree["pair"]
            return {"items": [pair.right[0] + extra, (tree["n"], None, "text")], "pair": pair}

        result = rearrange({"pair": Pair(f32(1), [td.asarray(2)]), "n": 3}, extra=10)
        total, (n, nothing, text) = result["items"]
        assert (int(total), int(n), nothing, text) == (12, 3, None, "text")
        assert result["pair"].left.tolist() == [1]

    @pytest.mark.parametrize(
        ("dtype", "number", "expected"),
        [
            (td.float32, 0.5, td.float32),
            (td.bfloat16, 3, td.bfloat16),
            (td.int8, 3, td.int8),
            (td.int8, True, td.int8),
            (td.int8, 0.5, td.float64),
            (td.float32, 1j, td.complex64),
            (td.float32, np.float64(0.5), td.float64),
        ],
    )
    def test_python_numbers_promote_as_python_scalars_do(self, session, dtype, number, expected):
        product = td.function(lambda x, n: x * (n * 2))(np.ones((), dtype), number)
        assert (product.dtype, product.item()) == (expected, number * 2)

    def test_a_python_integer_that_the_dtype_cannot_hold_is_refused(self, s):
        s["total"] = np.uint8(1)
        with pytest.raises(td.InvalidArgumentError, match="300 is out of range for uint8"):
            accumulate(s, 300)
        assert int(s["total"]) == 1

    def test_a_python_number_takes_the_dtype_of_the_variable_it_is_assigned_to(self, s):
        s["rate"] = np.float32(1)
        td.function(lambda s, rate: s.update(rate=rate))(s, 0.5)
        assert (s["rate"].dtype, float(s["rate"])) == (td.float32, 0.5)

    def test_changing_an_argument_inside_changes_nothing_outside(self, s):
        @td.function
        def bump(x):
            x += 1
            x[0] = 0
            return x

        array, tensor = f32(1, 2), td.asarray(f32(1, 2))
        assert bump(array).tolist() == bump(tensor).tolist() == [0, 3]
        assert array.tolist() == tensor.tolist() == [1, 2]

    def test_lazy_arguments_run_in_the_same_round_trip(self, s, cost):
        s["total"] = f32(1, 2)
        held = s["total"] * 2
        with cost(s) as spent:
            assert float(accumulate(s, held + s["total"])) == 12
        assert (spent.round_trips, spent.runs, spent.handles) == (1, 1, 1)
        assert held.is_materialized
        assert held.tolist() == [2, 4]

    def test_a_lazy_argument_survives_a_call_that_fails(self, s):
        pick = td.function(lambda x, index: x[index])
        s["v"] = f32(1, 2)
        doubled = s["v"] * 2
        with pytest.raises(IndexError):
            pick(doubled, 2)
        assert float(pick(doubled, 1)) == 4

    def test_numbers_beside_a_lazy_argument_are_still_inputs(self, strict_session, cost):
        scale = td.function(lambda x, factor: td.sinh(x) * factor)
        strict_session["v"] = np.zeros(13)
        scale(strict_session["v"], 1.0)
        with cost(strict_session) as spent:
            scale(strict_session["v"], 2.0)
        assert (spent.compiled_runs, spent.compiles) == (1, 0)

    def test_other_objects_must_be_static(self, session):
        with pytest.raises(td.InvalidArgumentError, match="set, unless as a static"):
            td.function(lambda x: x)({1})
        with pytest.raises(td.InvalidArgumentError, match="no parameter 'm'"):
            td.function(lambda n: n, static=["m"])


class TestSignatures:
    def test_new_values_reuse_the_trace_and_new_types_do_not(self, session):
        scale = counting(lambda x, factor: x * factor)
        assert [scale(f32(n), n).item() for n in (0, 1, 2)] == [0, 1, 4]
        assert scale(x=td.asarray(f32(3)), factor=3).item() == 9
        assert scale.traces == 1
        scale(f32(1, 2), 1)
        scale(np.ones(1), 1)
        scale(f32(1), 1.0)
        scale(f32(1), 1)
        assert scale.traces == 4

    def test_static_arguments_strings_and_none_are_constants(self, s):
        def body(x, n, how="sum", bias=None):
            return getattr(td, how)(x[:n]) + (0 if bias is None else bias)

        reduce, x = counting(body, static=["n"]), f32(1, 2, 3)
        results = [reduce(x, 2), reduce(x, n=2), reduce(x, 3), reduce(x, 3, "max", None)]
        assert [float(r) for r in [*results, reduce(x, 3, "max", 10)]] == [3, 3, 6, 3, 13]
        assert reduce.traces == 4

    def test_static_values_that_python_calls_equal_are_distinct(self, session):
        show = td.function(lambda value: repr(value), static=["value"])
        values = [1, 1.0, True, 0.0, -0.0, (1,), [1], {"a": 1}, {"a": 1.0}]
        assert [show(value) for value in values] == [*map(repr, values)]

    def test_a_static_array_compares_by_content(self, session):
        total = counting(lambda weights: td.asarray(weights.sum()), static=["weights"])
        weights = f32(1, 2)
        assert float(total(weights)) == float(total(weights.copy())) == 3
        weights[0] = 5
        assert (float(total(weights)), total.traces) == (7, 2)

    def test_sessions_with_like_variables_share_a_trace(self, client, s):
        read = counting(lambda s: s["v"] + 1)
        s["v"] = 1
        with client.session() as other:
            other.update(unrelated=0, v=10)
            assert (int(read(s)), int(read(other)), read.traces) == (2, 11, 1)

    def test_a_session_used_by_name_is_not_mistaken_for_another(self, client, session):
        read = td.function(lambda: session["v"] + 1)
        session["v"] = 1
        assert int(read()) == 2
        with client.session() as other:
            other["v"] = 10
            with pytest.raises(td.InvalidArgumentError, match="runs in one session"):
                read()

    def test_in_is_part_of_the_signature(self, mine, theirs):
        @counting
        def count(s):
            s["n"] = s["n"] + 1 if "n" in s else 0
            return s["n"]

        assert [int(count(mine)) for _ in range(3)] == [0, 1, 2]
        del theirs["n"]
        assert (int(count(mine)), count.traces) == (0, 2)

    def test_iteration_is_part_of_the_signature(self, mine, theirs):
        total = td.function(lambda s: sum(s.values()))
        mine.update(a=1, b=2)
        assert int(total(mine)) == 3
        theirs["c"] = 4
        assert int(total(mine)) == 7

    def test_a_call_traces_again_when_another_client_changes_a_type(self, mine, theirs):
        mine["total"] = f32(0)
        accumulate(mine, 1)
        theirs["total"] = f32(10, 20)
        assert float(accumulate(mine, 1)) == 32
        assert theirs["total"].tolist() == [11, 21]

    def test_a_first_call_sees_what_another_client_has_set(self, mine, theirs):
        @td.function
        def second(s):
            _, item = s["v"]
            return item

        mine["v"] = f32(0)
        theirs["v"] = f32(1, 2)
        assert float(second(mine)) == 2
        theirs["total"] = 5
        assert int(accumulate(mine, 1)) == 6

    def test_clients_that_keep_growing_a_variable_lose_nothing(self, client, name, in_threads):
        @td.function
        def append(s, x):
            s["log"] = td.concat([s["log"], x])

        def work(number):
            with td.connect(client.address) as own, own.session(name, compile="never") as s:
                s.setdefault("log", np.zeros(0, np.int64))
                for _ in range(10):
                    append(s, np.array([number]))

        in_threads(work, range(3))
        with client.session(name) as s:
            assert np.bincount(s["log"].numpy()).tolist() == [10, 10, 10]


class TestRefusals:
    @pytest.mark.parametrize(
        "body",
        [
            lambda s, x, t: x + t,
            lambda s, x, t: t,
            lambda s, x, t: t * 2,
            lambda s, x, t: s.update(w=t),
            lambda s, x, t: x * float(t),
        ],
        ids=["operand", "result", "expression", "assigned", "fetched"],
    )
    @pytest.mark.parametrize("is_fetched", [False, True])
    def test_capturing_a_sessions_tensor_raises(self, session, body, is_fetched):
        session["v"] = 1.0
        captured = session["v"]
        if is_fetched:
            captured.numpy()
        with pytest.raises(td.InvalidArgumentError, match=r"td\.function"):
            td.function(lambda s, x: body(s, x, captured))(session, 1.0)

    def test_host_data_may_be_captured(self, s):
        array, tensor = f32(1, 2), td.ones(2, dtype=td.float32) * 3
        assert td.function(lambda x: x + array + tensor)(1).tolist() == [5, 6]

    @pytest.mark.parametrize(
        "fetch", [float, bool, np.asarray, td.sync, td.Tensor.numpy, td.Tensor.concrete]
    )
    def test_fetching_a_value_inside_raises_and_writes_nothing(self, session, fetch):
        @td.function
        def step(s):
            s["v"] += 1
            fetch(s["v"])

        session["v"] = 1
        with pytest.raises(td.InvalidArgumentError, match="cannot be fetched"):
            step(session)
        assert int(session["v"]) == 1

    def test_a_tensor_cannot_escape_its_trace(self, session):
        escaped = []
        td.function(lambda x: escaped.append(x + 1))(1)
        with pytest.raises(td.InvalidArgumentError, match="escape"):
            session["v"] = escaped[0]

    def test_an_unset_variable_raises(self, session):
        with pytest.raises(td.UninitializedVariableError, match="'total'"):
            accumulate(session, 1)

    @pytest.mark.parametrize(
        ("x", "line"),
        [(f32(1, 2, 3), 'product = s["w"] @ x'), (np.ones(2), 's["w"] = product')],
        ids=["shape", "dtype"],
    )
    def test_a_mistake_raises_at_the_line_that_makes_it(self, session, x, line):
        @td.function
        def step(s, x):
            product = s["w"] @ x
            s["w"] = product

        session["w"] = f32(1, 2)
        with pytest.raises(td.InvalidArgumentError) as caught:
            step(session, x)
        assert [f.line for f in traceback.extract_tb(caught.tb) if f.name == "step"] == [line]
