"""`f.submit`: calls that don't wait."""

import asyncio
import concurrent.futures
import queue

import numpy as np
import pytest

import tensord as td


@td.function
def push(s, digit):
    s["number"] = s["number"] * 10 % 1_000_003 + digit
    return s["number"]


@td.function
def add_at(s, index):
    s["v"] = s["v"].at[index].add(1)


@td.function
def stall(s):
    """Keeps the session busy for far longer than it takes to submit a few calls."""
    x = s["ballast"]
    for _ in range(8):
        x = td.tanh(x @ x)
    return td.sum(x)


def expected_numbers(digits):
    number = 0
    return [number := number * 10 % 1_000_003 + digit for digit in digits]


def test_calls_keep_their_order(s):
    s["number"] = 0
    futures = [push.submit(s, digit) for digit in range(3000)]
    assert [int(future.result()) for future in futures] == expected_numbers(range(3000))


def test_blocking_calls_and_reads_queue_behind_submitted_ones(s):
    s["number"] = 0
    push.submit(s, 1)
    between = s["number"]
    push.submit(s, 2)
    assert int(push(s, 3)) == 123
    assert int(between) == 1


def test_it_returns_before_the_call_has_run(s):
    s["ballast"] = td.ones((800, 800))
    future = stall.submit(s)
    assert not future.done()
    assert not future.cancel()
    assert float(future.result()) == 800 * 800


@pytest.mark.parametrize("size", [3, 1 << 18])
@pytest.mark.parametrize("beside_a_lazy_one", [False, True])
def test_it_copies_its_arguments(s, size, beside_a_lazy_one):
    total = td.function(lambda x, zero: td.sum(x) + zero)
    s["zero"], buffer, futures = 0, np.zeros(size, np.int64), []
    for fill in range(10):
        buffer[:] = fill
        futures.append(total.submit(buffer, s["zero"] if beside_a_lazy_one else 0))
    buffer[:] = -1
    assert [int(future.result()) for future in futures] == [fill * size for fill in range(10)]


def test_a_lazy_argument_goes_in_the_same_message_and_keeps_its_value(s, cost):
    s["number"] = 1
    digit = s["number"] + 1
    with cost(s) as spent:
        assert int(push.submit(s, digit).result()) == 12
    assert spent.round_trips == 1
    assert int(digit) == 2


def test_a_call_is_traced_for_the_types_that_those_before_it_leave(s):
    @td.function
    def grow(s, x):
        s["log"] = td.concat([s["log"], x]) if "log" in s else x

    for n in range(4):
        grow.submit(s, np.array([n]))
    assert s["log"].tolist() == [0, 1, 2, 3]


def test_a_mistake_in_shapes_raises_at_once(session):
    session["number"] = np.zeros(2, np.int64)
    with pytest.raises(td.InvalidArgumentError, match="broadcast"):
        push.submit(session, np.zeros(3, np.int64))


def test_a_call_that_fails_on_its_values_fails_alone(s):
    s["v"] = [0, 0]
    first, bad, last = [add_at.submit(s, index) for index in (0, 2, 1)]
    with pytest.raises(td.InvalidArgumentError, match="index 2 is out of bounds"):
        bad.result()
    assert isinstance(bad.exception(), td.InvalidArgumentError)
    assert first.result() is last.result() is None
    assert s["v"].tolist() == [1, 1]


def test_a_stale_call_fails_with_those_behind_it(mine, theirs):
    mine.update(v=[0, 0], number=0, ballast=td.ones((800, 800)))
    theirs["v"] = [0, 0, 0]
    ahead, stale, behind = stall.submit(mine), add_at.submit(mine, 0), push.submit(mine, 1)
    assert ahead.exception() is None
    with pytest.raises(td.FailedPreconditionError, match=r"'v' was int64\[2\].*int64\[3\]"):
        stale.result()
    with pytest.raises(td.FailedPreconditionError, match="behind a call that failed"):
        behind.result()
    assert (theirs["v"].tolist(), int(theirs["number"])) == ([0, 0, 0], 0)

    add_at.submit(mine, 2).result()
    assert theirs["v"].tolist() == [0, 0, 1]


@pytest.mark.usefixtures("no_collector")
def test_only_a_failure_that_nobody_reads_is_logged(session, caplog):
    session["v"] = [0]
    add_at.submit(session, 5).exception()
    add_at.submit(session, 7)
    for _ in range(2):  # The thread that reads replies lets go of one when it reads the next.
        add_at.submit(session, 0).result()
    (record,) = caplog.records
    assert record.name == "tensord"
    assert "index 7 is out of bounds" in record.getMessage()


@pytest.mark.usefixtures("no_collector")
def test_reading_a_failure_keeps_nothing_alive(session):
    def attempt():
        held = session["v"] + 1
        td.sync(held)
        future = add_at.submit(session, 5)
        with pytest.raises(IndexError):
            future.result()

    session["v"] = [0]
    attempt()
    assert session.stats().handles == 0


def test_closing_waits_for_submitted_calls(client, name):
    with td.connect(client.address) as own:
        s = own.session(name, compile="never")
        s["v"] = [0]
        futures = [add_at.submit(s, 0) for _ in range(200)]
    assert [future.exception(0) for future in futures] == [None] * 200
    with client.session(name) as s:
        assert s["v"].tolist() == [200]


def test_futures_work_with_the_standard_library(session):
    session["number"] = 0
    futures = [push.submit(session, digit) for digit in (1, 2, 3)]
    finished = concurrent.futures.as_completed(futures)
    assert sorted(int(future.result()) for future in finished) == [1, 12, 123]


def test_a_callback_may_make_calls(session):
    session["number"], results = 0, queue.SimpleQueue()
    push.submit(session, 1).add_done_callback(lambda _: results.put(int(push(session, 2))))
    assert results.get(timeout=60) == 12


def test_a_callback_that_raises_is_logged(session, caplog):
    session["number"], finished = 0, queue.SimpleQueue()
    future = push.submit(session, 1)
    future.result()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(finished.put)
    finished.get(timeout=60)
    assert "ZeroDivisionError" in caplog.text


def test_threads_may_submit_to_one_session(s, in_threads):
    s["v"] = [0, 0, 0, 0]
    in_threads(lambda index: [add_at.submit(s, index) for _ in range(200)], range(4))
    assert s["v"].tolist() == [200] * 4


def test_submitting_inside_a_function_raises(session):
    with pytest.raises(td.InvalidArgumentError, match="cannot submit"):
        td.function(lambda s: push.submit(s, 1))(session)


class TestAsyncio:
    def test_futures_and_tensors_can_be_awaited_together(self, s):
        async def main():
            s["number"] = 0
            first, second = await asyncio.gather(push.submit(s, 1), push.submit(s, 2))
            return await asyncio.gather(first, second, s["number"] + 1, td.asarray(2) * 2)

        assert asyncio.run(main()) == [1, 12, 13, 4]

    def test_awaiting_a_failure_raises_it(self, s):
        async def main():
            await add_at.submit(s, 5)

        s["v"] = [0]
        with pytest.raises(td.InvalidArgumentError, match="index 5"):
            asyncio.run(main())

    def test_the_loop_runs_meanwhile_and_a_cancelled_wait_cancels_no_call(self, s):
        async def main():
            stall.submit(s)
            future = push.submit(s, 7)
            for waited in (future, s["number"]):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(waited, 0.001)
            return await future

        s.update(number=0, ballast=td.ones((800, 800)))
        assert int(asyncio.run(main())) == 7
