"""Lazy tensors: when they run, what a step keeps, and which constants become inputs."""

import asyncio
import contextlib
import copy
import gc

import numpy as np
import pytest

import tensord as td


def scalars(*values):
    return [td.asarray(value, dtype=td.float32) for value in values]


def ops(graph):
    return [node.op for node in graph.nodes if node.op != "constant"]


def constants(graph):
    return [dict(n.attributes)["value"].array().tolist() for n in graph.nodes if n.op == "constant"]


class TestWhenOpsRun:
    def test_nothing_runs_until_a_read_and_then_in_one_round_trip(self, s, cost):
        with cost(s) as recording:
            a, b, c = scalars(10, 2, 3)
            result = a + b * c
            assert (result.shape, result.dtype, result.is_materialized) == ((), td.float32, False)
            assert repr(result) == "Tensor(float32[], lazy)"
        with cost(s) as reading:
            assert float(result) == float(result) == 16
        assert (recording.round_trips, reading.round_trips, reading.runs) == (0, 1, 1)
        assert result.is_materialized

    def test_a_thousand_chained_ops_take_one_round_trip(self, s, cost):
        with cost(s) as spent:
            x, one = scalars(0, 1)
            for _ in range(1000):
                x = x + one
            assert float(x) == 1000
        assert (spent.round_trips, spent.handles) == (1, 0)

    def test_a_very_long_chain_is_cut_and_run_by_itself(self, s):
        s["one"] = 1
        x, one = td.asarray(0), s["one"]
        for _ in range(100_000):
            x = x + one
        assert 1 < s.stats().runs < 100
        assert int(x) == 100_000
        assert s.stats().handles <= 1

    def test_a_very_long_chain_can_be_built_and_dropped_with_no_session(self, client):
        x = td.asarray(0)
        for _ in range(100_000):
            x = -x
        assert len(ops(td.trace(x))) == 100_000
        del x

    def test_every_way_to_fetch_gives_the_value(self, s):
        def three():
            return td.asarray(1) + 2

        async def awaited():
            return await three()

        fetched = [three().numpy(), np.asarray(three()), asyncio.run(awaited())]
        assert [(type(x), x.shape, x.item()) for x in fetched] == [(np.ndarray, (), 3)] * 3
        assert (float(three()), int(three()), bool(three()), "abcd"[three()]) == (3, 3, True, "d")
        assert f"{three():.1f} {three()}" == "3.0 Tensor(int64[], lazy)"

    def test_only_a_single_element_has_a_truth_value(self, session):
        with pytest.raises(ValueError, match="not a single element"):
            bool(td.ones(2))

    def test_a_mistake_raises_at_its_line_with_no_call(self, session, cost):
        with cost(session) as spent:
            a, b = td.ones((2, 3), dtype=td.float32), td.ones((4, 5), dtype=td.float32)
            with pytest.raises(td.InvalidArgumentError, match=r"float32\[2, 3\].*float32\[4, 5\]"):
                a @ b
        assert spent.round_trips == 0

    def test_a_tensor_that_fails_does_not_fail_others(self, s):
        x = td.arange(3) * 2
        bad = x[np.array([3])]
        assert x.tolist() == [0, 2, 4]
        with pytest.raises(IndexError):
            bad.numpy()

    def test_sync_computes_in_one_step_and_keeps_the_values_on_the_server(self, s, cost):
        x, y, other = td.ones(100_000) * 2, td.ones(3) * 3, td.ones(3) * 4
        with cost(s) as spent:
            td.sync(x, y)
            td.sync(x, y)
        assert (x.is_materialized, y.is_materialized, other.is_materialized) == (True, True, False)
        assert (spent.round_trips, spent.handles) == (1, 2)
        assert spent.bytes_received < 100
        assert float(x[0] + y[0]) == 5

    def test_sync_defaults_to_all_that_are_live(self, s):
        gc.collect()  # Other tests' tensors must not count as live.
        s["v"] = 1
        live = [s["v"], s["v"] + 1, td.asarray(1) + 2]
        td.sync()
        assert [t.is_materialized for t in live] == [True] * 3
        assert [int(t) for t in live] == [1, 2, 3]

    def test_sync_passes_over_a_session_whose_client_has_closed(self, client, session):
        gc.collect()
        with td.connect(client.address) as closed:
            abandoned = closed.session(ttl=0)
            abandoned["v"] = 1
            stranded = abandoned["v"] + 1
        live = td.asarray(1) + 2
        td.sync()
        assert (live.is_materialized, stranded.is_materialized) == (True, False)


class TestLiveness:
    def test_a_read_materializes_the_held_tensors_that_it_passes_through(self, s):
        a, b, c = scalars(10, 2, 3)
        x = a + b + c
        y = x * c
        z = y / (x - c)
        assert len(td.trace(y).outputs) == 2
        assert float(y) == 45
        assert (x.is_materialized, z.is_materialized) == (True, False)
        graph = td.trace(z)
        assert (len(graph.inputs), ops(graph), len(graph.outputs)) == (2, ["subtract", "divide"], 1)
        assert (float(z), float(x)) == (3.75, 15)

    def test_intermediates_that_nobody_holds_are_no_outputs(self, s):
        a, b, c = scalars(10, 2, 3)
        x = a + b
        y = x * c
        del x
        assert len(td.trace(y).outputs) == 1
        assert (float(y), s.stats().handles) == (36, 0)

    def test_a_trace_is_readable_and_runs_nothing(self, session, cost):
        session["v"] = np.ones(3, np.float32)
        with cost(session) as spent:
            text = str(td.trace(session["v"] * 2))
        assert spent.round_trips == 0
        assert text.splitlines() == [
            "graph(%0: float32[3]):",
            "  %1: float32[] = constant(value=2.0)",
            "  %2: float32[3] = multiply(%0, %1)",
            "  return %2",
        ]

    def test_a_large_array_is_sent_once(self, s, cost):
        x = td.asarray(np.ones(100_000))
        with cost(s) as spent:
            assert (float(td.sum(x)), float(td.max(x))) == (100_000, 1)
        assert 800_000 < spent.bytes_sent < 801_000


@pytest.mark.usefixtures("no_collector")
class TestHandles:
    def test_dropping_a_tensor_frees_it_with_the_next_message(self, mine, theirs):
        mine["v"] = 1
        x = mine["v"] + 1
        td.sync(x)
        twin = copy.copy(x)
        del x
        mine["w"] = 1
        assert theirs.stats().handles == 1
        del twin
        mine["w"] = 2
        assert theirs.stats().handles == 0

    def test_a_computed_tensor_lets_go_of_its_operands(self, s):
        x = td.ones(3)
        for _ in range(10):
            x = x * 2
            td.sync(x)
        assert s.stats().handles == 1

    def test_a_value_kept_for_a_held_read_goes_with_it(self, s):
        s["v"] = 1
        held = s["v"]
        s["v"] += 1
        assert s.stats().handles == 1
        del held
        assert s.stats().handles == 0

    @pytest.mark.parametrize(
        "fail",
        [
            lambda s, x: x[np.array([9])].numpy(),
            lambda s, x: x @ td.ones(2),
            lambda s, x: s.update(v=x),
            lambda s, x: s.accumulate("v", x),
            lambda s, x: s.run("add", x),
            lambda s, x: td.function(lambda x, i: x[i])(x, 9),
            lambda s, x: td.function(lambda x, i: x[i])(x + s["v"], 9),
            lambda s, x: td.function(lambda x, i: x[i]).submit(x, 9).result(),
            lambda s, x: td.function(lambda x: x @ td.ones(2))(x),
        ],
        ids=["read", "op", "write", "accumulate", "run", "call", "lazy call", "submit", "trace"],
    )
    def test_a_caught_error_keeps_nothing_alive(self, session, fail):
        session["v"] = 1
        x = td.ones(3)
        td.sync(x)
        with contextlib.suppress(td.InvalidArgumentError):
            fail(session, x)
            pytest.fail("it did not fail")
        del x
        session["v"] = 2
        assert session.stats().handles == 0

    def test_a_step_that_was_traced_again_keeps_nothing_alive(self, mine, theirs):
        mine["g"] = td.TensorList([1, td.UNSET])
        theirs.accumulate("g", td.TensorList([1, 1]))
        mine.accumulate("g", td.TensorList([1, 1]))
        assert mine.stats().handles == 0


class TestConcrete:
    VALUES = (
        pytest.param(lambda: td.asarray([1.0, 2.0]) * 2, [2, 4], id="numbers"),
        pytest.param(lambda: td.asarray(2.0), 2, id="scalar"),
        pytest.param(lambda: td.asarray([b"a", b"b\0"])[::-1], [b"b\0", b"a"], id="strings"),
        pytest.param(
            lambda: td.TensorList([td.asarray(1) + 1, td.UNSET]), [2, td.UNSET], id="list"
        ),
        pytest.param(lambda: td.Optional(td.asarray(1) + 1), (2,), id="optional"),
    )

    @pytest.mark.parametrize(("make", "expected"), VALUES)
    @pytest.mark.parametrize(("method", "inputs"), [("concrete", 0), ("concrete_input", 1)])
    def test_later_traces_embed_it_or_take_it_as_an_input(self, s, make, expected, method, inputs):
        original = make()
        returned = getattr(original, method)()
        for value in (returned, original):
            graph = td.trace(value)
            assert value.is_materialized
            assert (len(graph.inputs), len(constants(graph)), ops(graph)) == (
                inputs,
                1 - inputs,
                [],
            )
            assert (value.tolist() if isinstance(value, td.Tensor) else value.numpy()) == expected

    def test_a_concrete_tensor_is_never_promoted(self, s):
        for value in (1.0, 2.0, 3.0):
            s["v"] = value
            result = s["v"].concrete() * 2
            assert (td.trace(result).inputs, float(result)) == ((), value * 2)

    def test_a_concrete_tensor_stays_one_after_sync(self, session):
        x = td.asarray(1.0).concrete()
        td.sync(x)
        assert td.trace(-x).inputs == ()


class TestPromotion:
    def test_only_the_constant_that_changes_becomes_an_input_and_it_stays_one(self, s):
        def product(a, b):
            result = td.multiply(*scalars(a, b))
            graph = td.trace(result)
            return len(graph.inputs), constants(graph), float(result)

        assert product(1, 2) == product(1, 2) == (0, [1, 2], 2)
        assert product(1, 3) == (1, [1], 3)
        assert product(1, 2) == (1, [1], 2)
        assert product(5, 2) == (2, [], 10)

    def test_python_scalars_are_embedded(self, s):
        s["v"] = np.ones(2, np.float32)
        graph = td.trace(s["v"] * 2 + 0.5)
        assert (len(graph.inputs), constants(graph)) == (1, [2, 0.5])

    def test_constants_compare_by_their_bytes(self, s):
        s["v"] = 1.0
        assert [len(td.trace(s["v"] + np.nan).inputs) for _ in range(2)] == [1, 1]
        assert [float(1 / (s["v"] * zero)) for zero in (0.0, -0.0)] == [np.inf, -np.inf]
        graph = td.trace(1 / (s["v"] * 0.0))
        assert len(graph.inputs) == 2

    def test_constants_that_decide_shapes_are_never_promoted(self, s):
        s["v"] = np.arange(6)
        for n in (1, 2, 3):
            result = td.reshape(s["v"], (n, -1))[:, :2] + td.zeros((n, 1), dtype=td.int64)
            assert len(td.trace(result).inputs) == 1
            assert result.tolist() == np.arange(6).reshape(n, -1)[:, :2].tolist()

    def test_with_it_off_none_are(self, s):
        with td.options(promote_constants=False):
            for b in (2, 3, 4):
                result = td.multiply(*scalars(1, b))
                assert (constants(td.trace(result)), float(result)) == ([1, b], b)

    def test_a_changing_learning_rate_compiles_at_most_twice(self, strict_session):
        s, target = strict_session, np.linspace(-1, 1, 7)
        s["w"] = expected = np.zeros(7)
        for rate in [*np.linspace(0, 0.01, 199).tolist(), 1]:
            s["w"] -= rate * (td.tanh(s["w"]) - target)
            expected = expected - rate * (np.tanh(expected) - target)
        stats = s.stats()
        assert stats.compiled_runs == 200
        assert stats.compiles <= 2
        np.testing.assert_allclose(s["w"].numpy(), expected, atol=1e-12)


class TestValues:
    @pytest.mark.parametrize("size", [3, 100_000])
    def test_changing_an_array_after_use_changes_no_result(self, s, size):
        array, index = np.ones(size), np.array([0])
        s["v"] = array
        tensors = [
            s["v"],
            td.asarray(array),
            td.zeros(size) + array,
            array * td.ones(size),
            td.zeros(size).at[:].set(array),
            td.TensorList([array])[0],
            (td.arange(size) + 1.0)[index],
        ]
        array[:], index[:] = 0, 1
        assert [bool(td.all(t == 1)) for t in tensors] == [True] * len(tensors)

    def test_there_are_no_views(self, s):
        t = td.asarray([1, 2, 3], dtype=td.int8)
        part, before = t[:2], t * 1
        t[0] = 9
        t += np.array([1, 1, 1], np.int64)
        part[1] = 0
        assert (t.dtype, t.tolist()) == (td.int8, [10, 3, 4])
        assert (part.tolist(), before.tolist()) == ([1, 0], [1, 2, 3])

    def test_an_in_place_op_refuses_another_kind_or_shape(self, session):
        t = td.asarray([1, 2])
        with pytest.raises(td.InvalidArgumentError, match="float64 into a tensor of int64"):
            t += 0.5
        with pytest.raises(td.InvalidArgumentError, match="does not fit"):
            t += np.ones((2, 2), np.int64)
        assert t.tolist() == [1, 2]

    def test_item_assignment_refuses_integers_that_the_dtype_cannot_hold(self, session):
        t = td.zeros(2, dtype=td.uint8)
        with pytest.raises(td.InvalidArgumentError, match="out of range for uint8"):
            t[:] = [1, 300]

    def test_arrays_and_numbers_mix_in_on_either_side(self, s):
        t, array = td.asarray([1, 2], dtype=td.float32), np.array([4, 8], np.float32)
        results = [t - array, array - t, 2 / t, np.float32(3) * t, array @ t, array > t]
        assert [(type(r), r.is_materialized) for r in results] == [(td.Tensor, False)] * 6
        assert [r.tolist() for r in results] == [[-3, -6], [3, 6], [2, 1], [3, 6], 20, [True] * 2]

    def test_host_data_joins_the_session_that_it_meets(self, client):
        t = td.asarray([1, 2]) * 2
        assert t.device is None
        with pytest.raises(td.FailedPreconditionError, match="no session"):
            t.numpy()
        with contextlib.closing(client.session()) as s:
            s["v"] = 1
            assert (t + s["v"]).tolist() == [3, 5]
            assert t.device is s


class TestOptions:
    def test_lazy_false_computes_each_op_at_once(self, s, cost):
        a, b, c = scalars(10, 2, 3)
        with td.options(lazy=False), cost(s) as spent:
            result = a + b * c
        assert (result.is_materialized, spent.runs, float(result)) == (True, 2, 16)
        assert not (a + b).is_materialized

    def test_lazy_false_leaves_a_function_one_step(self, s, cost):
        with td.options(lazy=False), cost(s) as spent:
            assert int(td.function(lambda x: x * 2 + td.ones(()) * 3)(1)) == 5
        assert spent.round_trips == 1

    def test_nested_options_change_only_what_they_name(self, session):
        with td.options(lazy=False), td.options(promote_constants=False):
            assert (td.asarray(1) + 1).is_materialized

    def test_options_do_not_reach_another_thread(self, session, in_threads):
        session["v"] = 1
        with td.options(lazy=False):
            assert in_threads(lambda _: (session["v"] + 1).is_materialized, [0]) == [False]

    def test_options_do_not_reach_another_task(self, session):
        async def record(lazy, barrier):
            with td.options(lazy=lazy):
                await barrier.wait()
                is_materialized = (td.asarray(1) + 1).is_materialized
                await barrier.wait()
            return is_materialized

        async def main():
            barrier = asyncio.Barrier(2)
            return await asyncio.gather(record(False, barrier), record(True, barrier))

        assert asyncio.run(main()) == [True, False]
