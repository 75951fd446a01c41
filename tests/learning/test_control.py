import numpy as np
import pytest

import tensord as td

TABLE = np.array([10, 20, 30])


def test_cond_runs_the_branch_that_the_predicate_picks(s):
    @td.function
    def pick(s, flag, x):
        return td.cond(flag, lambda y: {"a": y + s["w"], "b": 1}, lambda y: {"b": y, "a": -y}, x)

    s["w"] = np.float32(10)
    yes, no = pick(s, True, np.float32(2)), pick(s, 0, np.float32(2))
    assert [t.item() for t in (yes["a"], yes["b"], no["a"], no["b"])] == [12, 1, -2, 2]
    assert yes["b"].dtype == td.float32


def test_scan_carries_and_stacks_trees(s):
    xs = {"a": np.float32([1, 2, 3]), "b": np.arange(6).reshape(3, 2)}
    (total, count), ys = td.scan(
        lambda c, x: ([c[0] + x["a"] * c[1], c[1] + 1], (c[0], x["b"][::-1])), (0, 1), xs
    )
    assert (total.dtype, count.dtype) == (td.float32, td.int64)
    assert (total.item(), count.item()) == (14, 4)
    assert [y.tolist() for y in ys] == [[0, 1, 5], [[1, 0], [3, 2], [5, 4]]]
    assert s.stats().compiled_runs + s.stats().interpreted_runs == 1


def test_a_scan_of_no_steps_gives_its_start_and_cannot_fail(s):
    carry, ys = td.scan(lambda i, _: (i + 1, td.asarray(TABLE)[i]), 7, length=0)
    assert (carry.item(), ys.numpy().shape) == (7, (0,))


def test_while_loop_stops_at_its_condition_or_its_limit(s):
    @td.function
    def collatz(n):
        def step(c):
            return td.cond(c[0] % 2, lambda: 3 * c[0] + 1, lambda: c[0] // 2), c[1] + 1

        return td.while_loop(lambda c: c[0] != 1, step, (n, 0), max_steps=100)[1]

    assert [collatz(n).item() for n in (1, 6, 27)] == [0, 8, 100]


def test_inner_loops_close_over_outer_ones_and_over_lazy_tensors(s):
    s["w"] = np.array(2)
    doubled = s["w"] * 2

    def row(_, i):
        return None, td.scan(lambda _, j: (None, i * doubled + j * s["w"]), None, np.arange(2))[1]

    _, grid = td.scan(row, None, np.arange(3))
    s["w"] = 100
    assert grid.tolist() == [[0, 2], [4, 6], [8, 10]]


def test_strings_and_variants_go_through_loops(s):
    start = td.TensorList([np.ones(1), np.zeros(2)])
    items, words = td.scan(lambda c, w: (td.add_n([c, c]), w), start, td.asarray([b"a", b"bc"]))
    assert [item.tolist() for item in items.numpy()] == [[4], [0, 0]]
    assert words.tolist() == [b"a", b"bc"]


def test_a_function_that_a_body_calls_becomes_part_of_it(s):
    double = td.function(lambda x: 2 * x)
    carry, _ = td.scan(lambda c, _: (s.run("add", double(c), td.ones_like(c)), None), 1, length=3)
    assert carry.item() == 15


def test_bodies_that_differ_do_not_share_an_executable(strict_session):
    def twice(f):
        return td.function(lambda x: td.scan(lambda c, _: (f(c), None), x, length=2)[0])(5).item()

    assert [twice(lambda c: c + 2), twice(lambda c: c + 3), twice(lambda c: c * 3)] == [9, 11, 45]


# Failures


@pytest.mark.parametrize("lazy", [True, False])
def test_a_branch_that_is_not_taken_cannot_fail(s, lazy):
    s.update(table=TABLE, i=5)
    with td.options(lazy=lazy):
        found = td.cond(s["i"] < 3, lambda: s["table"][s["i"]], lambda: -1)
        assert found.is_materialized != lazy
    assert found.item() == -1


def in_a_branch(table, i):
    return td.cond(i >= 0, lambda: table[i], lambda: 0)


def in_a_scan(table, i):
    return td.scan(lambda _, j: (table[i + j], None), 0, np.arange(3))[0]


def in_a_loop_s_body(table, i):
    return td.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, table[i + c[0]]), (0, 0), 9)[1]


def in_a_loop_s_condition(table, i):
    return table[td.while_loop(lambda j: table[j] < 30, lambda j: j + 1, i, 9) % 3]


def deep_inside(table, i):
    return td.scan(lambda _, j: (in_a_branch(table, i + j), None), 0, np.arange(3))[0]


@pytest.mark.parametrize(
    "look_up", [in_a_branch, in_a_scan, in_a_loop_s_body, in_a_loop_s_condition, deep_inside]
)
def test_the_first_bad_index_fails_the_step_and_nothing_is_written(s, look_up):
    @td.function
    def step(s, i):
        s["table"] = s["table"].at[0].add(1)
        s["calls"] += 1
        s["found"] = s["found"].at[1].set(look_up(s["table"], i))

    s.update(table=TABLE, calls=0, found=np.zeros(2, np.int64))
    with pytest.raises(IndexError, match="index 4 is out of bounds for axis 0 with size 3"):
        step(s, 4)
    assert [s[name].tolist() for name in s] == [[10, 20, 30], 0, [0, 0]]
    step(s, 0)
    assert s["found"].tolist() == [0, 11 if look_up is in_a_branch else 30]


def test_a_condition_is_not_asked_after_the_last_step_allowed(s):
    table = td.asarray(TABLE)
    assert td.while_loop(lambda i: table[i] > 0, lambda i: i + 1, 0, max_steps=3).item() == 3


def test_each_check_in_a_loop_has_its_own_message(s):
    @td.function
    def run(i, power):
        return td.scan(lambda c, _: (td.asarray(TABLE)[c] ** (c + power), None), i, length=1)[0]

    with pytest.raises(td.InvalidArgumentError, match="negative power -2"):
        run(np.int64(0), -2)
    with pytest.raises(td.InvalidArgumentError, match="index -4 is out of bounds"):
        run(np.int64(-4), -2)


# Patches in loops


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_a_carried_cache_is_not_copied_at_each_step(s, loop):
    # With a copy at each step this would move 600 GB, and miss the client's deadline.
    steps, width = 5000, 6000

    def step(carry):
        cache, i = carry
        cache = cache.at[i, :2].set(cache[...][i - 1, 0] + 1)
        return cache, i + td.astype(cache[i, 1] > 0, td.int64)

    start = td.zeros((steps, width), dtype=td.float32), 0
    if loop == "scan":
        (cache, _), _ = td.scan(lambda c, _: (step(c), None), start, length=steps)
    else:
        cache, _ = td.while_loop(lambda c: c[1] < steps, step, start, 2 * steps)
    assert cache[-1, :3].tolist() == [steps, steps, 0]


def test_patching_a_carry_changes_nothing_that_was_taken_from_it(s):
    def step(carry, i):
        cache, view, twin = carry
        before = td.cond(True, lambda: cache, lambda: -cache)[:1]
        cache = cache.at[0].add(i)
        return (cache, cache[:1], cache), td.concat([before, view, twin, cache])

    s["start"] = np.zeros(1, np.int64)
    _, seen = td.scan(step, (s["start"],) * 3, np.arange(1, 4))
    assert seen.tolist() == [[0, 0, 0, 1], [1, 1, 1, 3], [3, 3, 3, 6]]
    assert s["start"].tolist() == [0]


def test_a_loop_s_result_is_not_changed_by_a_later_patch_of_its_start(s):
    @td.function
    def step(s):
        old = td.while_loop(lambda _: False, lambda c: c + 1, s["v"], 1)
        s["v"] = s["v"].at[0].set(5)
        return old + 0

    s["v"] = np.zeros(2)
    assert (step(s).tolist(), s["v"].tolist()) == ([0, 0], [5, 0])


# Mistakes


@pytest.mark.parametrize(
    "write",
    [
        lambda s: s.__setitem__("w", 2),
        lambda s: s.update(w=2),
        lambda s: s.accumulate("w", 2),
        lambda s: s.setdefault("new", 2),
        lambda s: s.pop("w"),
        lambda s: s.clear(),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, td.function], ids=["lazy", "function"])
def test_a_body_cannot_write_a_variable(session, write, wrap):
    session["w"] = 1
    with pytest.raises(td.InvalidArgumentError, match="cannot be written inside"):
        wrap(lambda s: td.cond(True, lambda: write(s), lambda: None))(session)
    assert {name: value.item() for name, value in session.items()} == {"w": 1}


def test_a_tensor_cannot_escape_from_a_body(session):
    session["w"] = 1.0
    leaked = []
    td.scan(lambda c, _: (c, leaked.append(c + 1)), np.zeros(()), length=1)
    for use in (lambda x: x, lambda x: x + session["w"], lambda x: td.grad(lambda y: x * y)(1.0)):
        with pytest.raises(td.InvalidArgumentError, match="escape"):
            use(leaked[0]).numpy()


def test_a_body_cannot_mix_two_sessions(client, session):
    with client.session() as other:
        other["w"] = session["w"] = 1.0
        with pytest.raises(td.InvalidArgumentError, match="cannot mix tensors"):
            td.scan(lambda c, _: (c + other["w"], None), session["w"], length=1)


def keep(carry, _):
    return carry, None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.cond(np.ones(2), int, int), r"predicate must be \(bool\[\]\), not \(bool\[2"),
        (lambda: td.cond(1, td.abs, td.sum, np.ones(2)), r"must be \(float64\[2\]\), not \(float"),
        (lambda: td.cond(1, lambda: (1, 2), lambda: 1), "expected a sequence of 2, not a tensor"),
        (lambda: td.scan(keep, 0), "needs xs with a first axis, or a length"),
        (lambda: td.scan(keep, 0, (np.ones(2), np.ones(3))), r"2 steps along float64\[3\]"),
        (lambda: td.scan(keep, 0, length=-1), "length must be from 0"),
        (lambda: td.scan(lambda c, x: c, 0, length=1), r"must return \(carry, y\)"),
        (lambda: td.scan(lambda c, x: (c / 2, x), np.int8(1), length=1), r"carry must be \(int8"),
        (lambda: td.scan(lambda c, x: ({"b": 1}, x), {"a": 1}, length=1), "a dict of 'a', not"),
        (lambda: td.while_loop(td.abs, td.abs, np.ones(2), 1), "the condition must be"),
        (lambda: td.while_loop(bool, td.abs, 1, 1), "cannot be fetched"),
        (lambda: td.while_loop(td.abs, td.abs, 1, 2**40), "max_steps must be from 0"),
    ],
)
def test_a_mistake_raises_at_the_call(call, message):
    with pytest.raises(td.InvalidArgumentError, match=message):
        call()
