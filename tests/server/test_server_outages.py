"""What the Python client raises when the server is away. It is never a `grpc.RpcError`."""

import signal

import grpc
import pytest

import tensord as td
from servers import Server, run_tensord


def test_an_unreachable_server_is_named(deaf_address):
    with pytest.raises(td.UnavailableError, match=deaf_address) as caught:
        td.connect(deaf_address, timeout=0.3)
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE
    assert not isinstance(caught.value, grpc.RpcError)


def test_a_listener_that_never_answers_times_out(taken_port):
    with pytest.raises(td.DeadlineExceededError, match=r"no reply within 0\.2 s"):
        td.connect(f"127.0.0.1:{taken_port}", timeout=0.2)


def test_a_command_reports_an_unreachable_server_in_one_line(deaf_address):
    result = run_tensord("cache", "--address", deaf_address)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"tensord: cannot reach the server at {deaf_address}")


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("fragile")) as server:
        yield server


def test_a_client_recovers_from_a_timeout(fragile):
    with fragile.connect(timeout=1) as client, client.session(compile="never") as s:
        s["x"] = 1
        fragile.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(td.DeadlineExceededError, match="may still apply"):
                s["y"] = 2
        finally:
            fragile.process.send_signal(signal.SIGCONT)
        assert int(s["x"]) == 1


def test_a_client_outlives_its_server_but_a_scratch_session_does_not(fragile):
    with fragile.connect() as patient, fragile.connect(timeout=1) as hasty:
        lost = patient.session()
        fragile.kill()
        with pytest.raises(td.UnavailableError, match=fragile.address):
            hasty.sessions()
        fragile.start()
        with pytest.raises(td.NotFoundError, match="scratch session when the server restarted"):
            lost["x"] = 1
        with patient.session() as s:
            s["x"] = 2
            assert int(s["x"]) == 2


def test_a_closed_client_says_so(server):
    with server.connect() as client:
        pass
    with pytest.raises(td.FailedPreconditionError, match="the client is closed"):
        client.sessions()
