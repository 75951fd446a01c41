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


def test_a_client_recovers_from_a_timeout_and_reports_a_death(tmp_path):
    with Server(tmp_path) as server, server.connect(timeout=1.5) as client:
        s = client.session(compile="never")
        s["x"] = 1
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(td.DeadlineExceededError, match="may still apply"):
            s["y"] = 2
        server.process.send_signal(signal.SIGCONT)
        assert int(s["x"]) == 1
        server.kill()
        with pytest.raises(td.UnavailableError, match=server.address):
            s["x"] = 3


def test_a_closed_client_says_so(server):
    with server.connect() as client:
        pass
    with pytest.raises(td.FailedPreconditionError, match="the client is closed"):
        client.sessions()
