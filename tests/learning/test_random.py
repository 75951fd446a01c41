"""The expected values are `jax.random`'s."""

import jax
import numpy as np
import pytest

import tensord as td
from tensord import random

SEED = 2**40 + 12345
LOGITS = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)


@pytest.fixture(autouse=True)
def _with_64_bits():
    with jax.enable_x64():
        yield


def fetched(draws):
    return td.Optional(*draws).numpy()


def assert_as_in_jax(draws, **tolerance):
    """`draws` takes a module of random functions and a key."""
    expected = draws(jax.random, jax.random.PRNGKey(SEED))
    for ours, theirs in zip(fetched(draws(random, random.key(SEED))), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if tolerance:
            np.testing.assert_allclose(ours, theirs, **tolerance)
        else:
            assert ours.tobytes() == np.asarray(theirs).tobytes()


def test_keys_are_jax_s(s):
    assert_as_in_jax(lambda r, key: [key, r.split(key), r.split(key, (2, 3)), r.fold_in(key, 7)])
    computed = td.function(random.key)
    for seed in (SEED, -1):
        assert computed(seed).tolist() == jax.random.PRNGKey(seed).tolist()
        assert random.key(seed).tolist() == jax.random.PRNGKey(seed).tolist()


def test_uniform_floats_are_jax_s(s):
    floats = td.float16, td.bfloat16, td.float32, td.float64
    assert_as_in_jax(lambda r, key: [r.uniform(key), *(r.uniform(key, (9, 7), d) for d in floats)])


def test_scaled_and_normal_floats_are_jax_s_but_for_rounding(s):
    def draws(r, key):
        scaled = r.uniform(key, (50, 2), td.float32, np.array([-3, 0.1]), 7.3)
        return [scaled, r.normal(key), r.normal(key, (500,), td.float32)]

    assert_as_in_jax(draws, rtol=1e-5, atol=1e-6)


def test_integers_are_jax_s(s):
    cases = [
        (0, 10, td.int64),
        (-(2**62), 2**62 + 5, td.int64),
        (np.array([-5, 9]), 7, td.int32),
        (0, 2**32, td.uint32),
        (3, 256, td.uint8),
        (-1000, 1000, td.int8),
    ]

    def draws(r, key):
        draw = r.integers if r is random else r.randint
        return [draw(key, (20, 2), *case) for case in cases]

    assert_as_in_jax(draws)


def test_categories_and_permutations_are_jax_s(s):
    def draws(r, key):
        return [
            r.categorical(key, LOGITS),
            r.categorical(key, LOGITS, 0, (4, 5)),
            r.permutation(key, 2000),
            r.permutation(key, LOGITS, axis=1),
        ]

    assert_as_in_jax(draws)


def test_both_tiers_draw_the_same_bits(client):
    def draws(mode):
        key, count = random.key(3), 20_000
        floats = td.bfloat16, td.float16, td.float32, td.float64
        with client.session(compile=mode):
            scaled = [random.uniform(key, count, dtype, -0.3, 1.9) for dtype in floats]
            normal = [random.normal(key, count, dtype) for dtype in floats[:3]]
            return [draw.tobytes() for draw in fetched(scaled + normal)]

    assert draws("never") == draws("strict")


def test_an_impossible_category_is_never_drawn(session):
    draws = random.categorical(random.key(0), np.array([0, -np.inf, np.log(3)]), shape=4000)
    assert np.bincount(draws.numpy()) == pytest.approx([1000, 0, 3000], rel=0.06)


def test_a_fork_inherits_a_key_and_draws_what_its_parent_would(client, s):
    @td.function
    def draw(s):
        s["key"], key = random.split(s["key"])
        return random.uniform(key)

    s["key"] = random.key(1)
    first = draw(s).item()
    with client.session(parent=s) as fork:
        assert draw(fork).item() == draw(s).item() != first


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: random.key(0.5), "key: expected an integer scalar"),
        (lambda key: random.normal(random.split(key)), r"normal: a key is uint32\[2\], not"),
        (lambda key: random.uniform(key, 2, td.int32), "uniform: not defined for int32"),
        (lambda key: random.uniform(key, (), None, np.zeros(2)), r"to the shape \[\]"),
        (lambda key: random.uniform(key, (-1, -1)), "non-negative"),
        (lambda key: random.integers(key, 2, 0, 1.5), "must be integers"),
        (lambda key: random.categorical(key, LOGITS, shape=4), "cannot broadcast"),
    ],
)
def test_a_mistake_raises_at_the_call(call, message):
    with pytest.raises(td.InvalidArgumentError, match=message):
        call(random.key(0))
