"""How sessions end."""

import subprocess
import sys

import pytest
from raw import NOT_FOUND, Session, floats, refused

from servers import wait_until

TTL = 0.5
HOLDER = f"""
import sys, tensord as td
session = td.connect(sys.argv[1]).session(ttl={TTL})
session["x"] = 1
print(session.id, flush=True)
sys.stdin.read()
"""


def outlast(runtime, ttl):
    """Returns once a session made now with this ttl has expired."""
    clock = runtime.session(ttl_seconds=ttl)
    wait_until(lambda: clock.id not in runtime.session_ids())


def test_a_scratch_session_lasts_while_its_client_idles_and_expires_once_it_is_killed(
    server, runtime
):
    command = [sys.executable, "-c", HOLDER, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        session = Session(runtime, holder.stdout.readline().decode().strip())
        outlast(runtime, 2 * TTL)
        assert session.id in runtime.session_ids()
        holder.kill()
    wait_until(lambda: session.id not in runtime.session_ids())
    with refused(NOT_FOUND, f"session {session.id} expired after {TTL} s"):
        session.read("x")


def test_each_unary_call_renews_a_session(runtime):
    with runtime.session(ttl_seconds=2 * TTL) as session:
        for step in range(12):
            outlast(runtime, TTL / 4)
            session.assign("x", floats(step))
        assert session.read("x") == floats(11)


def test_an_expired_session_does_not_start_again_from_nothing(runtime):
    runtime.session(name="brief", ttl_seconds=0)
    outlast(runtime, 0.05)
    with refused(NOT_FOUND, "session 'brief' expired"):
        Session(runtime, "brief").assign("x", floats(1))
    with refused(NOT_FOUND, "session 'brief' expired"):
        runtime.session(name="brief", must_exist=True)


@pytest.mark.parametrize(
    ("method", "fate"), [("CloseSession", "was closed"), ("DeleteSession", "was deleted")]
)
def test_an_ended_session_says_how_it_ended(runtime, method, fate):
    session = runtime.session()
    session.call(method)
    with refused(NOT_FOUND, fate):
        session.assign("x", floats(1))


def test_the_name_of_a_deleted_session_starts_empty(runtime):
    with runtime.session(name="reused") as first:
        first.assign("x", floats(1))
    with runtime.session(name="reused") as second:
        assert second.id != first.id
        assert second.contents() == {}
