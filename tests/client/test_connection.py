"""The client as a part of a process: signals, forks, exits and descriptors."""

import subprocess
import sys
import textwrap

import psutil
import pytest

import tensord as td
from servers import wait_until

PRELUDE = """
import os, random, signal, sys, threading, time
import tensord as td

@td.function
def count(s):
    s["n"] += 1
    return s["n"]

client = td.connect(sys.argv[1], timeout=20, shortcut=sys.argv[3] == "True")
s = client.session(sys.argv[2], compile="never")
"""


def run(session, script, shortcut=True):
    """Runs a script in a process of its own, with `s` as this session."""
    session["n"] = 0
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    arguments = [session.client.address, session.id, str(shortcut)]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("shortcut", [True, False])
def test_a_client_works_after_interrupts_at_any_moment(session, shortcut):
    script = """
        class Interrupt(BaseException):
            pass

        def interrupt(*_):
            raise Interrupt

        signal.signal(signal.SIGALRM, interrupt)
        random.seed(0)
        seen = [int(count(s))]
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0005, 0.003))
                # Python swallows an exception that lands in a finalizer.
                for _ in range(100):
                    count(s)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except Interrupt:
                pass
            seen.append(int(count(s)))
        assert seen == sorted(set(seen))
        print(seen[-1])
    """
    assert int(run(session, script, shortcut)) == int(session["n"])


def test_a_forked_child_must_connect_again(session):
    script = """
        if os.fork() == 0:
            try:
                count(s)
            except td.FailedPreconditionError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        count(s)
    """
    assert "connect again" in run(session, script)
    assert int(session["n"]) == 1


def test_submitted_calls_finish_before_the_interpreter_exits(session):
    run(session, "for _ in range(3000): count.submit(s)")
    assert int(session["n"]) == 3000


@pytest.mark.parametrize("shortcut", [True, False])
def test_closing_a_client_frees_its_socket_and_threads(client, shortcut):
    process = psutil.Process()
    descriptors, threads = process.num_fds(), process.num_threads()
    for _ in range(60):
        td.connect(client.address, shortcut=shortcut).close()
    wait_until(
        lambda: process.num_fds() < descriptors + 20 and process.num_threads() < threads + 20
    )


def test_waiting_behind_earlier_calls_does_not_count_towards_the_timeout(client):
    @td.function
    def churn(s):
        s["m"] = td.sort(-s["m"])
        s["n"] += 1

    with td.connect(client.address, timeout=1.5) as brisk, brisk.session(compile="never") as s:
        s.update(m=td.sin(td.arange(1_000_000.0)), n=0)
        for future in [churn.submit(s) for _ in range(400)]:
            future.result()
        assert int(s["n"]) == 400


def test_looking_at_another_s_scratch_session_does_not_free_it(client, session):
    session["n"] = 1
    with td.connect(client.address) as other, other.session(session.id, create=False) as seen:
        assert int(seen["n"]) == 1
    assert int(session["n"]) == 1


def test_a_variable_of_another_client_s_session_is_shared_after_its_submitted_calls(
    client, session
):
    @td.function
    def bump(s):
        s["w"] += 1

    with td.connect(client.address) as other:
        weights = other.session(compile="never")
        weights["w"] = td.zeros(1 << 20)
        for _ in range(20):
            bump.submit(weights)
        session.update(weights)
        assert session.stats().bytes_sent + weights.stats().bytes_received < 10_000
        weights.close()
    assert float(td.min(session["w"])) == 20


def test_a_line_that_failed_on_an_old_shape_works_when_run_again(client):
    s = client.session("reshaped")
    s["v"] = [1, 2]
    with td.connect(client.address) as other, other.session("reshaped") as same:
        same["v"] = [1, 2, 3]
    with pytest.raises(td.InvalidArgumentError):
        s["v"] += [1, 1, 1]
    s["v"] += [1, 1, 1]
    assert s["v"].tolist() == [2, 3, 4]
    client.delete_session("reshaped")
