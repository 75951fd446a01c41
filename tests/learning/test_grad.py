from typing import NamedTuple

import numpy as np
import pytest

import tensord as td


class Line(NamedTuple):
    slope: td.Tensor
    offset: td.Tensor


def energy(x):
    return td.sum(x * x)


def test_a_gradient_has_the_form_of_the_argument(strict_session):
    def f(p, x, *, power):
        return td.sum(p["line"].slope * x + p["line"].offset) + p["rest"][0] ** power

    at = {"line": Line(np.ones(2, np.float32), np.float32(1)), "rest": [3.0, np.ones(2)]}
    value, slope = td.value_and_grad(f)(at, np.float32([4, 5]), power=2)
    assert value.item() == 20
    assert (slope["line"].slope.tolist(), slope["line"].offset.item()) == ([4, 5], 2)
    assert slope["line"].slope.dtype == td.float32
    assert [g.tolist() for g in slope["rest"]] == [6, [0, 0]]


def test_auxiliary_results_come_along(strict_session):
    def f(x):
        return energy(x), {"best": td.argmax(x), "none": None}

    slope, aux = td.grad(f, has_aux=True)(np.array([1.0, 3.0]))
    assert (slope.tolist(), aux["best"].item(), aux["none"]) == ([2, 6], 1, None)


def test_gradients_nest_and_keep_their_variables_apart(strict_session):
    third = td.grad(td.grad(td.grad(td.log2)))(2.0)
    mixed = td.grad(lambda x: x * td.grad(lambda y: x * y * y)(x))(3.0)
    looped = td.grad(td.grad(lambda x: td.while_loop(lambda y: y < 10, lambda y: y * x, x, 9)))(2.0)
    assert td.stack([third, mixed, looped]).tolist() == pytest.approx([0.25 / np.log(2), 54, 48])


def test_stop_gradient_keeps_the_value_and_drops_the_slope(strict_session):
    value, slope = td.value_and_grad(lambda x: x * td.stop_gradient({"x": x})["x"])(3.0)
    assert (value.item(), slope.item()) == (9, 3)


def test_lazy_gradients_of_a_dict_variable_are_computed_once(strict_session):
    s = strict_session
    s["p"] = {"a": np.array([1.0, 2.0]), "b": np.array(3.0)}
    loss, slope = td.value_and_grad(lambda p: energy(p["a"]) * p["b"])(s["p"])
    scaled = slope["b"] * 2
    del slope["b"]
    assert loss.item() == 15
    assert slope["a"].is_materialized
    assert [node.op for node in td.trace(scaled).nodes] == ["constant", "multiply"]
    assert (slope["a"].tolist(), scaled.item()) == ([6, 12], 10)


def test_a_function_learns_in_one_transaction_and_compiles_on_its_first_call(client):
    @td.function
    def step(s, x):
        s["w"] -= 0.25 * td.grad(lambda w: energy(w - x * s["scale"]))(s["w"])

    with client.session(compile="auto") as s:
        s.update(w=np.zeros(2, np.float32), scale=np.float32(2))
        for _ in range(3):
            step(s, np.float32([4, 8]))
        assert s["w"].tolist() == [7, 14]
        assert (s.stats().compiled_runs, s.stats().interpreted_runs) == (3, 0)


def test_a_number_that_changes_in_a_lazy_gradient_stops_causing_compiles(strict_session):
    found = [td.grad(lambda x, k=k: k * td.cosh(x) * x)(np.zeros(())).item() for k in range(2, 8)]
    assert found == [2, 3, 4, 5, 6, 7]
    assert strict_session.stats().compiles == 2


def test_never_refuses_a_gradient_even_in_a_branch(session):
    with pytest.raises(td.FailedPreconditionError, match="a step with grad must be compiled"):
        td.cond(False, td.grad(energy), td.sin, np.ones(2)).numpy()


def test_a_gradient_cannot_share_a_step_with_strings(strict_session):
    slope = td.grad(energy)(td.astype(td.asarray([b"a"]) == b"a", td.float32))
    with pytest.raises(td.FailedPreconditionError, match="strings cannot be"):
        slope.numpy()


@pytest.mark.parametrize(
    "index",
    [
        lambda w, i: i,
        lambda w, i: i + td.argmin(w),
        lambda w, i: td.cond(True, lambda: i, lambda: 0),
    ],
    ids=["given", "computed inside", "from a branch"],
)
def test_a_bad_index_under_a_gradient_fails_the_step_and_writes_nothing(strict_session, index):
    @td.function
    def step(s, i):
        slope = td.grad(td.grad(lambda k: energy((k * s["w"])[index(k * s["w"], i)])))(1.0)
        s["w"] += slope

    strict_session["w"] = np.array([1.0, 2.0])
    with pytest.raises(td.InvalidArgumentError, match="index 2 is out of bounds"):
        step(strict_session, 2)
    step(strict_session, 1)
    assert strict_session["w"].tolist() == [9, 10]


def test_a_differentiated_loop_fails_only_in_the_steps_that_it_takes(strict_session):
    @td.function
    def slope(x, count):
        def product(x):
            return td.while_loop(
                lambda c: c[0] < count, lambda c: (c[0] + 1, c[1] * x[c[0]]), (0, 1.0), 9
            )[1]

        return td.grad(product)(x)

    assert slope(np.array([2.0, 3.0, 5.0]), 3).tolist() == [15, 10, 6]
    with pytest.raises(td.InvalidArgumentError, match="index 3 is out of bounds"):
        slope(np.array([2.0, 3.0, 5.0]), 6)


def test_an_op_without_a_derivative_is_named(strict_session):
    slope = td.grad(lambda x: td.sum(x.at[[0, 0]].multiply(x)))(np.ones(2))
    with pytest.raises(td.FailedPreconditionError, match="scatter_mul gradients"):
        slope.numpy()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.grad(td.sin)(np.ones(2)), r"must return a float scalar, not float64\[2\]"),
        (lambda: td.grad(td.argmax)(np.ones(2)), r"must return a float scalar, not int64\[\]"),
        (lambda: td.grad(td.sin)(1), r"cannot differentiate with respect to int64\[\]"),
        (lambda: td.grad(lambda x: (x, x))(1.0), "pass has_aux=True"),
        (lambda: td.grad(td.sin, has_aux=True)(1.0), r"must return \(value, aux\)"),
        (lambda: td.grad(lambda x: x if x > 0 else -x)(1.0), "cannot be fetched"),
    ],
)
def test_a_mistake_raises_at_the_call(call, message):
    with pytest.raises(td.InvalidArgumentError, match=message):
        call()
