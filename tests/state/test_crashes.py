"""Steps apply exactly once, whole and in one order, whatever befalls the server or the network."""

import random
import time

import numpy as np
import pytest

import tensord as td
from bank import Bank
from proxy import Proxy
from servers import Server, port_of, wait_until


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_concurrent_transfers_survive_kills_cuts_and_lost_replies(tmp_path, kills):
    rng = random.Random(kills)
    with Server(tmp_path) as server, Proxy(port_of(server.address)) as proxy:
        with Bank("bank", [proxy.address] * 4) as bank:
            bank.let_trade(8)
            for _ in range(kills):
                for fault in (proxy.cut, server.restart):
                    bank.let_trade(rng.randrange(2, 5))
                    if rng.random() < 0.6:
                        proxy.drop_replies()
                    time.sleep(rng.random() * 0.02)
                    fault()
            bank.let_trade(3)
        server.restart()
        with server.connect() as client:
            bank.check(client)
    assert proxy.dropped_bytes


@td.function
def count(s):
    s["n"] += 1
    return s["n"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as running:
        yield running


@pytest.fixture
def proxy(server):
    with Proxy(port_of(server.address)) as running:
        yield running


@pytest.mark.parametrize("name", [None, "counted"])
def test_a_step_whose_reply_is_lost_applies_once(server, proxy, name):
    with td.connect(proxy.address) as client, server.connect() as direct:
        s = client.session(name)
        s["n"] = 0
        watched = direct.session(s.id)
        proxy.drop_replies()
        futures = [count.submit(s) for _ in range(5)]
        wait_until(lambda: int(watched["n"]) == 5)
        if name:
            server.restart()
        else:
            proxy.cut()
        assert [int(future.result()) for future in futures] == [1, 2, 3, 4, 5]
        assert int(s["n"]) == 5


def test_an_upload_that_is_cut_halfway_is_sent_again(proxy):
    new = np.arange(4 << 20, dtype=np.float32)
    with td.connect(proxy.address) as client, client.session("upload") as s:
        s["v"] = np.zeros(3, np.float32)
        proxy.cut_after = new.nbytes // 2
        s["v"] = new
        assert proxy.cut_after is None
        np.testing.assert_array_equal(s["v"].numpy(), new)


def test_a_scratch_session_says_that_a_restart_ended_it(server):
    with server.connect() as client:
        s = client.session()
        s["n"] = 0
        server.restart()
        with pytest.raises(td.NotFoundError, match="restarted"):
            count(s)


def test_a_step_that_timed_out_leaves_later_sessions_alone(server):
    @td.function
    def slow(s):
        for _ in range(40):
            s["m"] = td.tanh(s["m"] @ s["m"])

    with server.connect(timeout=0.3) as impatient:
        s = impatient.session(ttl=0, compile="never")
        s["m"] = td.ones((1500, 1500))
        with pytest.raises(td.DeadlineExceededError):
            slow(s)
    with server.connect() as client:
        wait_until(lambda: s.id not in [info.id for info in client.sessions()])
        first, second = client.session(), client.session()
        first["n"], second["m"] = 1, 2
        assert [{k: int(v) for k, v in x.items()} for x in (first, second)] == [{"n": 1}, {"m": 2}]


def test_a_resent_step_gets_its_reply_though_its_session_cannot_be_loaded(tmp_path):
    with (
        Server(tmp_path, max_memory="24MiB") as server,
        Proxy(port_of(server.address)) as proxy,
        td.connect(proxy.address) as client,
        server.connect() as direct,
    ):
        s = client.session("evicted")
        s.update(n=0, ballast=np.zeros(16 << 20, np.uint8))
        proxy.drop_replies()
        future = count.submit(s)
        wait_until(lambda: int(direct.session("evicted")["n"]) == 1)
        direct.session()["ballast"] = np.zeros(16 << 20, np.uint8)
        proxy.cut()
        assert int(future.result()) == 1
        with pytest.raises(td.ResourceExhaustedError, match="loading the session"):
            count(s)
