"""What is inside a body counts against the server's limits as anything else does."""

import numpy as np
import pytest

import tensord as td
from tensord.ir.graph import Program


def test_the_memory_inside_a_branch_is_admitted_first(s):
    found = td.cond(False, lambda: td.sum(td.sort(td.ones((2**31, 2**28)))), lambda: 0.0)
    with pytest.raises(td.ResourceExhaustedError, match="of memory"):
        found.numpy()


def test_a_gradient_is_admitted_with_all_that_its_loop_must_keep(strict_session):
    def f(x):
        return td.sum(td.scan(lambda c, _: (td.sin(c), None), x, length=2**31 - 1)[0])

    with pytest.raises(td.ResourceExhaustedError, match="of memory"):
        td.grad(f)(td.ones(2**26)).numpy()
    assert strict_session.stats().compiles == 0


def test_a_convolution_is_admitted_with_its_padding(strict_session):
    result = td.nn.conv(np.ones((1,) * 5), np.ones((1,) * 5), stride=2**24, padding=2**24)
    with pytest.raises(td.ResourceExhaustedError, match="of memory"):
        result.numpy()


def test_nested_gradients_count_as_what_they_expand_to(strict_session):
    f = td.sin
    for _ in range(8):
        f = td.grad(lambda x, f=f: f(td.cos(td.exp(x))))
    with pytest.raises(td.FailedPreconditionError, match="nodes are above the limit"):
        f(1.0).numpy()
    with pytest.raises(td.InvalidArgumentError, match="nested more than 8 deep"):
        td.grad(f)(1.0)


def test_a_program_weighs_as_much_as_its_bodies():
    def weight(count):
        result = td.cond(True, lambda x: sum([x] * count, x), td.abs, np.ones(2))
        return Program(td.trace(result), {}, {}).weight

    assert weight(1001) - weight(1) == 1000


def test_a_long_loop_holds_up_nobody_though_its_earlier_calls_were_short(client, s):
    @td.function
    def spin(count):
        def step(c):
            return c[0] + 1, td.sin(c[1])

        steps, x = td.while_loop(lambda c: c[0] < count, step, (0, td.ones(10_000)), 10**9)
        return steps * td.all(x > 0)

    assert [spin(0).item() for _ in range(5)] == [0] * 5
    long = spin.submit(4000)
    # The calls share a stream, so the server has started the loop before it gets to the others.
    with client.session() as other:
        other["x"] = 1
        assert other["x"].item() == 1
        assert not long.done()
    assert long.result().item() == 4000
