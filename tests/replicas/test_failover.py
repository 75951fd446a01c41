"""No answered step is lost or doubled, whatever befalls the replicas or their database."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from counting import adding_one, count

import tensord as td
from bank import Bank
from cluster import PASSWORD, Cluster, paused, query
from proxy import Proxy
from servers import Server, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

pytestmark = pytest.mark.replicas


def counters(client, names):
    sessions = [client.session(name) for name in names]
    for s in sessions:
        s["n"] = 0
    return sessions


def on(replica, cluster, sessions):
    held = cluster.holdings()[cluster.replicas.index(replica)]
    return [s for s in sessions if s.id in held]


@contextlib.contextmanager
def trading(cluster):
    """A bank on each of the first three replicas. Yields them, and a way to let them trade."""
    with cluster.connect() as client:
        sessions = counters(client, [f"bank {number}" for number in range(30)])
        names = [on(replica, cluster, sessions)[0].name for replica in cluster.replicas[:3]]
        for s in sessions:
            client.delete_session(s.name)
        with contextlib.ExitStack() as stack:
            banks = [stack.enter_context(Bank(name, [cluster.address] * 2)) for name in names]
            yield banks, lambda: [bank.let_trade(2) for bank in banks]
        for bank in banks:
            bank.check(client)


def test_transfers_survive_kills_pauses_additions_and_database_restarts(postgres):
    rng = random.Random(0)
    with Cluster(postgres.new_database()) as cluster, trading(cluster) as (banks, let_trade):
        for replica in cluster.replicas:
            let_trade()
            time.sleep(rng.random() * 0.02)
            replica.kill()
            let_trade()
            replica.start()
            cluster.wait_until_up()
        for replica in cluster.replicas:
            let_trade()
            time.sleep(rng.random() * 0.02)
            with paused(replica):
                cluster.wait_until_up(2)
                let_trade()
            cluster.wait_until_up()
        cluster.add()
        cluster.wait_until_up()
        for crash in (False, True, True):
            let_trade()
            for bank in banks:
                bank.allows_outage = True
            postgres.stop(crash=crash)
            postgres.start()
            let_trade()
            for bank in banks:
                bank.allows_outage = False
        let_trade()
        assert not [r for r in cluster.replicas if PASSWORD in r.log or "Traceback" in r.log]


def test_a_rolling_restart_shows_no_client_an_error(cluster):
    stop = threading.Event()

    def call_without_retries(names):
        with grpc.insecure_channel(cluster.address) as channel:
            for calls, name in enumerate(itertools.cycle(names)):
                if stop.is_set():
                    return calls
                route = [("tensord-route", f"n{names.index(name)}")]
                RuntimeStub(channel).RunOp(adding_one(name), metadata=route, timeout=60)
        return None

    with cluster.connect() as client, trading(cluster) as (_, let_trade), ThreadPoolExecutor() as p:
        sessions = counters(client, [f"unary {number}" for number in range(12)])
        calling = p.submit(call_without_retries, [s.name for s in sessions])
        try:
            for replica in cluster.replicas:
                let_trade()
                assert replica.stop() == 0
                replica.start()
                cluster.wait_until_up()
            let_trade()
        finally:
            stop.set()
        assert calling.result() == sum(int(s["n"]) for s in sessions)


def test_a_killed_replicas_named_sessions_go_on_and_its_scratch_ones_say_so(cluster):
    victim = cluster.replicas[0]
    # The timeout is the promise: an answer within five seconds.
    with cluster.connect(timeout=5) as client:
        named = counters(client, [f"user {number}" for number in range(30)])
        scratch = counters(client, [None] * 40)
        moved, lost = on(victim, cluster, named), on(victim, cluster, scratch)
        assert moved
        assert lost
        assert [int(count(s)) for s in named] == [1] * 30
        victim.kill()
        try:
            futures = [count.submit(s) for s in named]
            assert [int(future.result()) for future in futures] == [2] * 30
            for s in scratch:
                if s.id in [gone.id for gone in lost]:
                    with pytest.raises(td.NotFoundError, match="scratch session on a replica that"):
                        count(s)
                else:
                    assert int(count(s)) == 1
        finally:
            victim.start()


def test_a_step_that_a_paused_replica_wakes_up_with_does_not_apply_again(cluster, client):
    (s,) = counters(client, ["counter"])
    count(s)
    home = cluster.home_of(s)
    with paused(home):
        assert [int(f.result()) for f in [count.submit(s) for _ in range(5)]] == [2, 3, 4, 5, 6]
    with home.connect() as direct:
        assert int(direct.session("counter")["n"]) == 6
    assert int(count(s)) == 7


def test_a_deletion_that_a_paused_replica_wakes_up_with_spares_the_names_next_session(
    cluster, client
):
    (s,) = counters(client, ["counter"])
    home = cluster.home_of(s)
    # So that it knows no session of that name, and must look it up when it wakes.
    with home.connect() as direct:
        direct.delete_session("counter")
    other = next(replica for replica in cluster.replicas if replica is not home)
    with other.connect() as direct:
        counters(direct, ["counter"])
    with paused(home):
        client.delete_session("counter")
        (again,) = counters(client, ["counter"])
    with home.connect() as direct:
        assert direct.session("counter", create=False).id == again.id
    assert int(count(again)) == 1


def test_a_session_that_is_busy_on_its_old_replica_serves_a_client_on_its_new_one(cluster, client):
    (s,) = counters(client, ["counter"])
    home, stop = cluster.home_of(s), threading.Event()
    other = next(replica for replica in cluster.replicas if replica is not home)

    def keep_busy():
        return sum(bool(count(s)) for _ in iter(stop.is_set, True))

    with ThreadPoolExecutor(1) as pool, other.connect(timeout=30) as newcomer:
        busy = pool.submit(keep_busy)
        try:
            there = newcomer.session("counter")
            for _ in range(5):
                count(there)
                there["n"].numpy()
        finally:
            stop.set()
        assert busy.result() + 5 == int(s["n"])


def test_an_added_replica_takes_named_sessions_and_leaves_scratch_ones(postgres):
    with Cluster(postgres.new_database(), 2) as cluster, cluster.connect() as client:
        named = counters(client, [f"user {number}" for number in range(40)])
        scratch = counters(client, [None] * 40)
        cluster.add()
        cluster.wait_until_up()
        with cluster.connect() as later:
            assert [int(count(later.session(s.id))) for s in named + scratch] == [1] * 80
            assert on(cluster.replicas[2], cluster, named)
        assert [int(count(s)) for s in named + scratch] == [2] * 80


@pytest.mark.parametrize("outage", ["stopped", "hanging"])
def test_without_the_database_only_named_sessions_fail(postgres, cluster, client, outage):
    named, *scratch = counters(client, ["counter", *[None] * 6])
    model = client.publish("double", td.function(lambda x: 2 * x), 1)
    with contextlib.ExitStack() as during:
        if outage == "hanging":
            during.enter_context(postgres.paused())
        else:
            postgres.stop()
            during.callback(postgres.start)
        future = count.submit(named)
        assert [int(count(s)) for s in scratch] == [1] * 6
        assert int(model(x=4)["output"]) == 8
        assert [replica.probe("/readyz") for replica in cluster.replicas] == [200] * 3
        assert outage == "stopped" or not future.done()
        with pytest.raises(td.UnavailableError, match="database") as caught:
            future.result()
        assert "127.0.0" not in str(caught.value)
        with pytest.raises(td.UnavailableError, match="database"):
            int(named["n"])
        client.session()["n"] = 0

    def is_back():
        with contextlib.suppress(td.UnavailableError):
            return cluster.holdings()

    wait_until(is_back)
    # The database may yet have run the statement that it hung with.
    before = int(named["n"])
    assert before in ((0, 1) if outage == "hanging" else (0,))
    assert int(count(named)) == before + 1


def test_an_idle_client_that_moved_during_an_outage_still_keeps_its_session_alive(
    postgres, cluster, client
):
    s = client.session("idle", ttl=600)
    home = cluster.home_of(s)
    others = [replica for replica in cluster.replicas if replica is not home]
    logged = [len(replica.log) for replica in others]

    def is_refused():
        return any("action=none" in r.log[n:] for r, n in zip(others, logged, strict=True))

    def is_known():
        with contextlib.suppress(td.UnavailableError):
            return any(s.id in held for held in cluster.holdings())

    postgres.stop()
    try:
        home.kill()
        wait_until(is_refused)
    finally:
        postgres.start()
        home.start()
    wait_until(is_known)


def test_commands_that_wait_for_a_lookup_keep_their_order_and_let_scratch_ones_by(
    postgres, cluster, a, b
):
    # No other test uses the name, so the second replica cannot know an earlier session by it.
    (named,), (scratch,) = counters(a, ["unheard of"]), counters(b, [None])
    targets = [named.name, named.id, named.name, scratch.id]
    commands = [
        pb.Command(sequence=sequence, session=target, run_op=adding_one(""))
        for sequence, target in enumerate(targets, 1)
    ]
    with grpc.insecure_channel(cluster.replicas[1].address) as channel:
        with postgres.paused():
            responses = RuntimeStub(channel).Execute(iter([pb.ExecuteRequest(commands=commands)]))
            replies = (reply for response in responses for reply in response.replies)
            assert next(replies).sequence == 4
        assert [(r.sequence, r.error.message) for r in replies] == [(1, ""), (2, ""), (3, "")]
    assert int(named["n"]) == 3


def test_a_commit_whose_answer_is_lost_is_settled_from_the_store(postgres, tmp_path):
    store = postgres.new_database()
    with (
        Proxy(postgres.port, postgres.host) as link,
        Server(tmp_path, store=store.replace(postgres.address, link.address)) as server,
        server.connect() as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        (s,) = counters(client, ["counter"])
        add = adding_one("counter")
        count(s)
        for send in (lambda: count.submit(s), lambda: RuntimeStub(channel).RunOp.future(add)):
            before = query(store, "SELECT version FROM heads")
            link.drop_replies()
            future = send()
            wait_until(lambda before=before: query(store, "SELECT version FROM heads") != before)
            link.cut()
            future.result()
        assert int(s["n"]) == 3
