"""The stream on a Unix socket, for a client on the server's machine."""

import signal
import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest

import tensord as td
from proxy import Proxy
from servers import PATIENCE_SECONDS, Server, port_of, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs abstract sockets")


def offer(address, token=None):
    with grpc.insecure_channel(address) as channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        request = pb.OpenShortcutRequest(address=address)
        return RuntimeStub(channel).OpenShortcut(request, metadata=metadata)


def all_received(name, data):
    """Everything that the server sends in answer to these bytes, until it hangs up."""
    with socket.socket(socket.AF_UNIX) as end:
        end.connect(f"\0tensord/{name}")
        end.sendall(data)
        return end.makefile("rb").read()


def test_it_is_taken_unless_it_is_declined_or_a_proxy_is_in_between(client):
    assert client.has_shortcut
    port = port_of(client.address)
    with td.connect(f"localhost:{port}") as by_name:
        assert by_name.has_shortcut
    with td.connect(client.address, shortcut=False) as declined:
        assert not declined.has_shortcut
    with Proxy(port) as proxy, td.connect(proxy.address) as proxied:
        assert not proxied.has_shortcut


def test_a_ticket_is_good_once_and_a_message_has_its_limit(client):
    given = offer(client.address)
    too_long = (256 * 2**20 + 1).to_bytes(4, "little")
    received = all_received(given.socket, given.ticket + too_long)
    accepted, length, message = received[:4], received[4:8], received[8:]
    assert (accepted, int.from_bytes(length, "little")) == (bytes(4), 2**31 + len(message))
    assert "above the limit of 256" in pb.Error.FromString(message).message
    assert all_received(given.socket, given.ticket) == b""
    assert all_received(given.socket, bytes(32)) == b""


@pytest.mark.parametrize("shortcut", [True, False])
def test_large_tensors_go_both_ways_at_once(client, shortcut):
    @td.function
    def swap(s, large, small):
        old, s["x"] = s["x"], large
        return old, small

    arrays = [np.random.default_rng(i).random((1500, 700)).T for i in range(6)]
    filler = np.arange(8000)
    with td.connect(client.address, shortcut=shortcut) as other, other.session() as s:
        s["x"] = arrays[0]
        calls = [swap.submit(s, array, filler) for array in arrays[1:]]
        for call, expected in zip(calls, arrays, strict=False):
            old, small = call.result()
            np.testing.assert_array_equal(old.numpy(), expected)
            np.testing.assert_array_equal(small.numpy(), filler)


def test_a_forked_child_does_not_keep_a_dead_client_s_session(client):
    script = f"""if True:
        import os, tensord as td
        s = td.connect({client.address!r}).session(ttl=0)
        if os.fork() == 0:
            os.read(0, 1)
        else:
            s["x"] = 1
            print(s.id, flush=True)
        os._exit(0)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        id_ = parent.stdout.readline().strip()
        assert id_
        wait_until(lambda: id_ not in [info.id for info in client.sessions()])


@pytest.mark.slow
def test_ctrl_c_during_uploads_stays_a_keyboard_interrupt_and_strands_no_thread(client):
    script = f"""if True:
        import contextlib, random, signal, sys, time, numpy as np, tensord as td
        s, x = td.connect({client.address!r}).session(), np.ones(200_000)
        threads = len(sys._current_frames())
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(2000):
            s["x"] = x[:1]
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                s["x"] = x
                signal.setitimer(signal.ITIMER_REAL, 0)
        while len(sys._current_frames()) > threads:
            time.sleep(0.01)"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE_SECONDS)


def test_it_needs_the_token_drains_and_comes_back_after_a_restart(tmp_path):
    @td.function
    def count(s):
        s["n"] += 1

    (tmp_path / "tokens").write_text("secret\n")
    with Server(tmp_path / "data", token_file=tmp_path / "tokens") as server:
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            offer(server.address)
        with server.connect(token="secret") as client:
            s = client.session("kept")
            s["n"] = 0
            calls = [count.submit(s) for _ in range(2000)]
            assert server.stop() == 0
            server.start()
            for call in calls:
                call.result()
            assert int(s["n"]) == 2000
            assert client.has_shortcut


@pytest.mark.slow
def test_an_array_changed_after_its_upload_timed_out_is_never_stored_in_part(tmp_path):
    with Server(tmp_path) as server, server.connect() as client:
        s = client.session()
        for size in (2**20, 2**22, 2**22 + 2**18, 2**25):
            s["x"], array = np.zeros(size, np.uint8), np.ones(size, np.uint8)
            with server.connect(timeout=1) as hasty:
                view = hasty.session(s.id)
                server.process.send_signal(signal.SIGSTOP)
                try:
                    with pytest.raises(td.DeadlineExceededError):
                        view["x"] = array
                    array[:] = 2
                finally:
                    server.process.send_signal(signal.SIGCONT)
            assert np.unique(s["x"].numpy()).tolist() in ([0], [1])
