"""A session as a mapping: what is stored, when it is read, and who sees it."""

import asyncio
import time

import numpy as np
import pytest

import tensord as td

MIB = 1 << 20
DTYPES = [
    *(td.bool, td.int8, td.int16, td.int32, td.int64, td.uint8, td.uint16, td.uint32, td.uint64),
    *(td.float16, td.bfloat16, td.float32, td.float64, td.complex64, td.complex128),
]


def f32(*values):
    return np.array(values, np.float32)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@td.function
def identity(x):
    return x


def by_variable(s, x):
    s["x"] = x
    return s.pop("x").numpy()


def by_interpreter(s, x):
    interpreter = td.Interpreter(s)
    interpreter.add_tensors(2)
    interpreter.set_tensor_type(0, x.dtype, x.shape)
    interpreter.set_inputs([0])
    interpreter.set_outputs([1])
    interpreter.add_node("flip", [0], [1], axis=())
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    return interpreter.get_tensor(1)


ROUTES = {
    "variable": by_variable,
    "function": lambda s, x: identity(x).numpy(),
    "submit": lambda s, x: identity.submit(x).result().numpy(),
    "run": lambda s, x: s.run("where", True, x, x).numpy(),
    "lazy": lambda s, x: td.asarray(x)[None][0, ...].numpy(),
    "variant": lambda s, x: by_variable(s, {"list": td.TensorList([x])})["list"][0],
    "interpreter": by_interpreter,
}


@pytest.fixture(params=ROUTES)
def echo(s, request):
    """Sends an array to the server and back, by each of the calls that take one."""
    return lambda x: ROUTES[request.param](s, x)


class TestValuesComeBackExactly:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_every_dtype(self, session, dtype):
        x = np.array([[0, 1, 2], [3, 0, 100]]).astype(dtype)
        assert_identical(by_variable(session, x), x)

    def test_scalars_and_empty_tensors_keep_their_shapes(self, echo):
        for shape in [(), (1,), (0,), (2, 0), (1, 12, 0, 64)]:
            x = np.ones(shape, np.int16)
            assert_identical(echo(x), x)

    @pytest.mark.parametrize("dtype", [td.float16, td.bfloat16], ids=str)
    def test_every_bit_pattern_of_the_narrow_floats(self, echo, dtype):
        x = np.arange(65_536, dtype=np.uint16).view(dtype)
        assert_identical(echo(x), x)

    def test_awkward_strings(self, echo):
        strings = [b"", b"ends in NUL\0", b"\0", b"\xff\xfe not UTF-8"]
        assert echo(np.array(strings, object)).tolist() == strings

    def test_text_is_stored_as_utf8(self, s):
        s["text"] = ["naïve", "a\0"]
        assert s["text"].dtype == td.string
        assert s["text"].tolist() == ["naïve".encode(), b"a\0"]

    @pytest.mark.parametrize("rows", [4, 40_000])
    def test_the_layout_of_an_array_makes_no_difference(self, echo, rows):
        plain = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
        read_only = plain.copy()
        read_only.flags.writeable = False
        strided, backwards = np.repeat(plain, 2, axis=1)[:, ::2], plain[::-1].copy()[::-1]
        for x in (plain.astype(">f4"), np.asfortranarray(plain), strided, backwards, read_only):
            assert_identical(echo(x), plain)

    @pytest.mark.parametrize("size", [5 * MIB, pytest.param(64 * MIB, marks=pytest.mark.slow)])
    def test_large_tensors_need_no_setting(self, echo, size):
        x = np.arange(size // 4, dtype=np.int32)
        assert np.array_equal(echo(x), x)

    def test_64_mib_accumulate_and_patch(self, s):
        x = np.arange(16 * MIB, dtype=np.int32)
        s.accumulate("x", x)
        s["x"] = s["x"].at[:].add(x)
        assert np.array_equal(s["x"].numpy(), 2 * x)


class TestAssignment:
    def test_the_shape_may_change(self, s):
        s["v"] = f32(1, 2)
        s["v"] = np.ones((3, 1), np.float32)
        assert_identical(s["v"].numpy(), np.ones((3, 1), np.float32))

    def test_the_dtype_changes_only_after_del(self, s):
        s["v"] = f32(1, 2)
        with pytest.raises(td.InvalidArgumentError, match=r"'v' is float32.*float64.*del it"):
            s["v"] = np.zeros(2)
        assert s["v"].tolist() == [1, 2]
        del s["v"]
        s["v"] = np.zeros(2)
        assert s["v"].dtype == td.float64

    @pytest.mark.parametrize(
        ("dtype", "value"),
        [(td.float32, 3), (td.bfloat16, [0.5, 2]), (td.uint8, [[1], [255]]), (td.complex64, 1.5)],
    )
    def test_python_numbers_take_the_variables_dtype(self, session, dtype, value):
        session["v"] = np.zeros(1, dtype)
        session["v"] = value
        assert_identical(session["v"].numpy(), np.array(value, dtype))

    @pytest.mark.parametrize("value", [0.5, [1, 2.0], 300, -1, np.int64(1), "1"], ids=repr)
    def test_a_value_that_does_not_fit_the_dtype_is_refused(self, session, value):
        session["v"] = np.uint8(7)
        with pytest.raises(td.InvalidArgumentError):
            session["v"] = value
        assert int(session["v"]) == 7

    def test_python_numbers_take_a_dtype_that_another_client_chose(self, mine, theirs):
        theirs["v"] = np.float32(1)
        mine["v"] = 2
        assert_identical(theirs["v"].numpy(), np.array(2, np.float32))
        del theirs["v"]
        theirs["v"] = np.int8(1)
        mine["v"] = 3
        assert_identical(theirs["v"].numpy(), np.array(3, np.int8))

    def test_a_dict_is_stored_and_read_as_a_dict(self, s):
        s["layer"] = {"w": f32(1, 2), "inner": {"b": 3}}
        layer = s["layer"]
        assert isinstance(layer, dict)
        assert list(layer) == ["w", "inner"]
        assert (layer["w"] * layer["inner"]["b"]).tolist() == [3, 6]

    def test_ids_and_names_that_look_alike_are_distinct(self, session):
        names = [7, "7", "#7", "##7", -7, "a/b é"]
        session.update({name: position for position, name in enumerate(names)})
        assert list(session) == names
        assert [int(session[name]) for name in names] == [0, 1, 2, 3, 4, 5]
        assert int(session[np.int32(7)]) == 0

    @pytest.mark.parametrize("key", ["", 1.5, None, True, ("a",)], ids=repr)
    def test_other_names_are_refused(self, session, key):
        with pytest.raises(td.InvalidArgumentError, match="name"):
            session[key] = 1

    def test_an_assignment_is_one_round_trip_and_no_run(self, s, cost):
        with cost(s) as spent:
            s["v"] = f32(1, 2, 3)
        assert (spent.round_trips, spent.runs, spent.variable_bytes) == (1, 0, 12)


class TestReading:
    def test_an_unset_variable_is_a_key_error(self, session):
        with pytest.raises(td.UninitializedVariableError, match="'missing' is unset") as caught:
            session["missing"]
        assert isinstance(caught.value, KeyError)
        assert isinstance(caught.value, td.Error)
        assert caught.value.code.name == "NOT_FOUND"

    def test_the_read_happens_when_it_is_first_needed(self, mine, theirs):
        mine["v"] = 1
        read = mine["v"]
        theirs["v"] = 2
        assert int(read) == 2
        theirs["v"] = 3
        assert int(read) == 2

    @pytest.mark.parametrize(
        "write",
        [
            lambda s: s.update(v=f32(9)),
            lambda s: s.update(v=s["v"] * 9),
            lambda s: s.update(v=s["v"].at[0].set(9)),
            lambda s: s.accumulate("v", f32(9, 9)),
            lambda s: s.pop("v"),
            lambda s: s.clear(),
            td.function(lambda s: s.update(v=s["v"] * 9)),
            td.function(lambda s: s.update(v=s["v"] * 9)).submit,
        ],
        ids=["assign", "compute", "patch", "accumulate", "pop", "clear", "function", "submit"],
    )
    def test_a_held_tensor_keeps_its_value(self, s, write):
        s["v"] = f32(1, 2)
        read, derived = s["v"], s["v"] + 1
        write(s)
        assert (read.tolist(), derived.tolist()) == ([1, 2], [2, 3])

    def test_a_tensor_that_was_assigned_keeps_its_value(self, s):
        s["n"] = 1
        s["n"] = following = s["n"] + 1
        s["n"] += 10
        assert (int(following), int(s["n"])) == (2, 12)

    def test_two_variables_swap(self, s):
        s.update(a=1, b=2)
        s["a"], s["b"] = s["b"], s["a"]
        assert (int(s["a"]), int(s["b"])) == (2, 1)

    def test_a_fetched_array_is_the_callers_to_change(self, s):
        for size in (2, MIB):
            s["v"] = np.ones(size, np.float32)
            read = s["v"]
            read.numpy()[:] = 0
            assert read.numpy().all()
            assert s["v"].numpy().all()

    def test_item_assignment_shows_the_at_form(self, session):
        session["v"] = np.zeros((2, 2))
        with pytest.raises(td.InvalidArgumentError, match=r"s\['v'\]\.at\[index\]\.set"):
            session["v"][0] = 1
        with pytest.raises(td.InvalidArgumentError, match=r"\.at\["):
            session["v"][0][1] += 1
        assert not session["v"].numpy().any()


class TestMapping:
    def test_it_acts_as_a_dict(self, session):
        session.update({"a": 1}, b=2)
        session.update([("c", 3)])
        session.update()
        assert (list(session), len(session)) == (["a", "b", "c"], 3)
        assert {name: int(value) for name, value in session.items()} == {"a": 1, "b": 2, "c": 3}
        assert ("a" in session, "z" in session) == (True, False)
        assert session.get("z") is None
        assert int(session.pop("b")) == 2
        with pytest.raises(td.UninitializedVariableError):
            del session["b"]
        session.clear()
        assert list(session) == []

    def test_it_is_always_true_and_compares_by_identity(self, client, session):
        with client.session() as other:
            assert session
            assert session != other
            assert session != {}
            assert len({session, session, other}) == 2

    def test_it_sees_what_other_clients_set_and_delete(self, mine, theirs):
        theirs["v"] = 1
        assert "v" in mine
        assert list(mine) == ["v"]
        del theirs["v"]
        with pytest.raises(td.UninitializedVariableError):
            mine["v"].numpy()
        assert "v" not in mine

    def test_setdefault_keeps_what_is_there(self, s):
        assert int(s.setdefault("v", 1)) == 1
        assert int(s.setdefault("v", 2)) == 1

    def test_racing_setdefaults_agree_on_one_winner(self, join, in_threads):
        def race(entrant):
            number, session = entrant
            return [int(session.setdefault(key, number)) for key in range(20)]

        first, *rest = in_threads(race, [(number, join()) for number in range(3)])
        assert rest == [first, first]

    def test_an_update_with_one_bad_value_writes_nothing(self, s):
        s.update(a=1, b=f32(1))
        with pytest.raises(td.InvalidArgumentError):
            s.update(a=2, new=3, b=np.zeros(1))
        assert (list(s), int(s["a"])) == (["a", "b"], 1)

    def test_run_computes_one_op_at_once(self, s, cost):
        s["a"] = np.array([[1, 2], [3, 4]], np.float32)
        with cost(s) as spent:
            product = s.run("matmul", s["a"], f32(1, 1))
            assert product.is_materialized
            assert product.tolist() == [3, 7]
        assert (spent.round_trips, spent.runs) == (1, 1)
        assert s.run("sum", s["a"], axis=0, keepdims=True).tolist() == [[4, 6]]
        assert s.run("add", 1, 2).device is s

    def test_run_names_what_is_wrong(self, session):
        with pytest.raises(td.InvalidArgumentError, match="unknown op 'frobnicate'"):
            session.run("frobnicate", 1)
        with pytest.raises(td.InvalidArgumentError, match=r"sum.*'axes'"):
            session.run("sum", f32(1), axes=0)

    def test_asking_for_stats_does_not_count(self, s):
        assert s.stats() == s.stats()

    def test_stats_count_runs_by_tier(self, mine, mode):
        mine["v"] = f32(1)
        mine["v"] += 1
        stats = mine.stats()
        by_tier = {"never": stats.interpreted_runs, "strict": stats.compiled_runs}
        assert (stats.runs, by_tier.pop(mode), *by_tier.values()) == (1, 1, 0)


class TestStaleTypes:
    def test_a_plain_read_gives_the_new_value(self, mine, theirs):
        mine["v"] = f32(1)
        theirs["v"] = f32(2, 3)
        read = mine["v"]
        assert read.tolist() == [2, 3]
        assert read.shape == mine["v"].shape == (2,)
        with pytest.raises(td.InvalidArgumentError, match=r"\.at\["):
            read[0] = 0

    def test_a_lazy_expression_fails_and_a_new_one_works(self, mine, theirs):
        mine["v"] = f32(1)
        theirs["v"] = f32(2, 3)
        with pytest.raises(td.FailedPreconditionError, match=r"'v' was float32\[1\].*float32\[2\]"):
            mine["v"] += 1
        mine["v"] += 1
        assert theirs["v"].tolist() == [3, 4]

    def test_accumulate_follows_a_new_shape(self, mine, theirs):
        mine["v"] = f32(1)
        theirs["v"] = f32(2, 3)
        mine.accumulate("v", f32(1, 1))
        assert theirs["v"].tolist() == [3, 4]


class TestSharing:
    def test_another_sessions_variable_is_shared_not_copied(self, client, s, cost):
        with client.session() as weights:
            weights.update(w=np.ones(MIB, np.float32), b={"x": np.ones(MIB, np.float32)})
            before = client.stats().variable_bytes
            with cost(s) as spent:
                s.update(weights)
                s["again"] = weights["w"]
            assert spent.bytes_sent + spent.bytes_received < 1000
            assert client.stats().variable_bytes == before
            weights["w"] = weights["w"].at[0].set(5)
        assert s["w"][:2].tolist() == s["again"][:2].tolist() == [1, 1]

    @pytest.mark.parametrize("same_client", [True, False])
    def test_a_rollout_is_atomic(self, client, mine, theirs, in_threads, same_client):
        mine.update(a=0, b=0)
        user = (mine.client if same_client else client).session()

        def train():
            for version in range(100):
                theirs.update(a=version, b=version)

        def roll_out():
            for _ in range(30):
                user.update(mine)
                assert int(user["a"]) == int(user["b"])

        with user:
            in_threads(lambda work: work(), [train, roll_out])

    def test_mixing_two_sessions_tensors_raises(self, client, session):
        session["v"] = 1
        with client.session() as other:
            other["v"] = 2
            with pytest.raises(td.InvalidArgumentError, match="cannot mix"):
                session["v"] + other["v"]

    def test_a_fork_never_sees_later_writes_and_outlives_its_parent(self, client, mode):
        with client.session(compile=mode) as parent:
            parent.update(v=f32(1, 2), n=1)
            fork = client.session(parent=parent, compile=mode)
            parent["v"] = parent["v"].at[0].set(9)
            fork["n"] += 1
            assert (parent["v"].tolist(), int(parent["n"])) == ([9, 2], 1)
        with fork:
            assert (fork["v"].tolist(), int(fork["n"])) == ([1, 2], 2)

    def test_reopening_with_another_parent_raises(self, client, session, name):
        client.session(name, parent=session).close()
        client.session(name, parent=session).close()
        with client.session() as other, pytest.raises(td.FailedPreconditionError, match="fork"):
            client.session(name, parent=other)


class TestLifetimes:
    def test_closing_frees_a_scratch_session(self, client):
        with client.session() as s:
            s["v"] = 1
            assert s.id in [info.id for info in client.sessions()]
        assert s.id not in [info.id for info in client.sessions()]
        with pytest.raises(td.NotFoundError, match="closed"):
            s["v"].numpy()

    def test_a_named_session_stays_until_it_is_deleted(self, client, name):
        with client.session(name) as s:
            s["v"] = 1
        with client.session(name, create=False) as s:
            assert int(s["v"]) == 1
        client.delete_session(name)
        with pytest.raises(td.NotFoundError, match="deleted"):
            client.session(name, create=False)

    def test_a_scratch_session_outlasts_its_ttl_only_while_its_client_lives(self, client):
        with td.connect(client.address) as owner:
            s = owner.session(ttl=0.05)
            time.sleep(0.2)
            s["v"] = 1
        while s.id in [info.id for info in client.sessions()]:
            time.sleep(0.02)

    def test_with_sets_the_current_session_and_restores_the_outer_one(self, client, session):
        with client.session() as inner:
            assert td.asarray(1).device is inner
        assert td.asarray(1).device is session


class TestConcurrency:
    def test_increments_from_several_clients_are_atomic(self, mine, join, in_threads):
        mine["n"] = 0

        def count(session):
            for _ in range(50):
                session["n"] += 1

        in_threads(count, [join() for _ in range(4)])
        assert int(mine["n"]) == 200

    def test_increments_from_threads_that_share_a_session_are_atomic(self, s, in_threads):
        s["n"] = 0

        def count(_):
            for _ in range(100):
                s["n"] += 1

        in_threads(count, range(4))
        assert int(s["n"]) == 400

    def test_a_statement_stays_atomic_when_another_thread_writes_midway(self, s, in_threads):
        def one_after_a_write():
            in_threads(lambda _: s.accumulate("n", 10), [0])
            return 1

        s["n"] = 0
        s["n"] += one_after_a_write()
        assert int(s["n"]) == 11

    def test_a_held_tensor_keeps_its_value_when_another_thread_writes(self, client, s, in_threads):
        s["n"] = 1
        read, used, derived, lent, passed = s["n"], s["n"], s["n"] * 2, s["n"], s["n"]
        in_threads(lambda _: s.update(n=100), [0])
        s["a"] = used + 1
        s["b"] = derived + 1
        assert (int(read), int(s["a"]), int(s["b"]), int(identity(passed))) == (1, 2, 3, 1)
        with client.session() as other:
            other["n"] = lent
            assert int(other["n"]) == 1

    def test_threads_that_share_a_client_keep_their_own_sessions(self, client, mode, in_threads):
        def work(step):
            with client.session(compile=mode) as s:
                s["total"] = 0
                for _ in range(30):
                    s["total"] += td.asarray(step)
                return int(s["total"])

        assert in_threads(work, range(6)) == [30 * step for step in range(6)]

    def test_tasks_keep_their_own_current_sessions(self, client, mode):
        async def work(number):
            async with client.session(compile=mode) as s:
                s["v"] = number
                await asyncio.sleep(0)
                assert td.asarray(0).device is s
                return s.id, (await (s["v"] * 2)).item()

        async def main():
            return dict(await asyncio.gather(*map(work, range(4))))

        results = asyncio.run(main())
        assert list(results.values()) == [0, 2, 4, 6]
        assert results.keys().isdisjoint(info.id for info in client.sessions())


def test_an_lstm_in_single_steps_matches_one_run_whatever_the_size_of_its_state(s, cost):
    def cell(xp, w, h, c, x):
        i, f, g, o = xp.unstack(xp.reshape(xp.concat([x, h]) @ w, (4, -1)))
        c = c / (1 + xp.exp(-f)) + xp.tanh(g) / (1 + xp.exp(-i))
        return xp.tanh(c) / (1 + xp.exp(-o)), c

    @td.function
    def step(s, x):
        s["h"], s["c"] = cell(td, s["w"], s["h"], s["c"], x)
        return s["h"][0]

    rng = np.random.default_rng(0)
    xs, traffic = rng.normal(size=(100, 3)), []
    for width in (4, 256):
        w, h, c = rng.normal(size=(3 + width, 4 * width)) / width, *np.zeros((2, width))
        s.update(w=w, h=h, c=c)
        step(s, xs[0])
        with cost(s) as spent:
            for x in xs[1:]:
                step(s, x)
        traffic.append(spent.bytes_sent + spent.bytes_received)
        for x in xs:
            h, c = cell(np, w, h, c, x)
        np.testing.assert_allclose(s["h"].numpy(), h, atol=1e-12)
        assert spent.round_trips == spent.runs == 99
    # Only the sequence numbers and the program's id grow, by at most a byte each.
    assert abs(traffic[1] - traffic[0]) <= 4 * 99


def test_one_long_string_among_many_short_ones_takes_only_its_own_size(session):
    strings = [b"a" * 10**7, *[b"b"] * 100_000]
    session["words"] = strings
    assert session["words"].tolist() == strings


def test_strings_that_are_only_moved_do_not_keep_a_step_from_compiling(strict_session):
    @td.function
    def train(s):
        s["p"] = {**s["p"], "w": s["p"]["w"] - td.grad(lambda w: w * w)(s["p"]["w"])}
        s["status"] = "trained"

    strict_session.update(p={"name": "tiny", "w": 3.0}, status="new")
    train(strict_session)
    assert strict_session["p"].numpy() == {"name": b"tiny", "w": -3}
    assert strict_session["status"].item() == b"trained"
    assert strict_session.stats().compiled_runs == 1
