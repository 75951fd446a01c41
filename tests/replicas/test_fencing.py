"""Two replicas that are both asked for one session, as happens whenever a key moves."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psycopg
import pytest
from counting import adding_one, count

import tensord as td
from bank import Bank
from cluster import PASSWORD, query
from servers import refusal, wait_until
from tensord.v1.runtime_pb2_grpc import RuntimeStub

pytestmark = pytest.mark.replicas


@pytest.fixture
def pair(a, b):
    """One session on each replica. The first has n = 0 in memory, and the store has n = 1."""
    stale = a.session("both")
    stale["n"] = 0
    fresh = b.session("both")
    count(fresh)
    return stale, fresh


def test_a_replica_that_is_behind_serves_no_old_read(pair):
    stale, _ = pair
    assert int(stale["n"]) == 1


def test_its_submitted_steps_apply_once_and_in_order(pair):
    stale, fresh = pair
    futures = [count.submit(stale) for _ in range(200)]
    assert [int(future.result()) for future in futures] == list(range(2, 202))
    assert int(fresh["n"]) == 201


def test_it_cannot_write_a_version_that_compaction_has_freed(cluster, pair):
    stale, fresh = pair
    for _ in range(100):
        fresh["padding"] = np.zeros(250)
    assert query(cluster.store, "SELECT min(version) FROM records")[0][0] > 3
    assert int(count(stale)) == 2
    assert int(fresh["n"]) == 2


def test_it_reports_no_error_that_only_its_old_state_would_give(a, b):
    stale = a.session("both")
    stale.update(table=np.arange(3), index=7)
    b.session("both").update(index=2, added=5)
    assert int(td.function(lambda s: s["table"][s["index"]])(stale)) == 2
    b.session("both")["later"] = 6
    assert int(stale["later"]) == 6


def test_an_argument_that_a_lost_step_overwrote_is_sent_again(pair):
    stale, fresh = pair

    @td.function
    def keep(s, x):
        s["v"] = x

    @td.function
    def double(s):
        s["v"] *= 2

    stale["v"] = np.zeros(50_000)
    count(fresh)
    for future in [keep.submit(stale, np.ones(50_000)), double.submit(stale), double.submit(stale)]:
        future.result()
    assert set(fresh["v"].tolist()) == {4}


def test_a_lazy_tensor_keeps_its_value_through_a_lost_step(a, b):
    s = a.session("both")
    s.update(n=0, v=np.ones(50_000))
    before = s["v"]
    s["v"] = np.zeros(50_000)
    count(b.session("both"))
    count(s)
    assert set(before.tolist()) == {1}


def test_forks_loans_listings_and_published_parents_are_current(a, b, pair):
    stale, fresh = pair
    assert int(a.session(parent=stale)["n"]) == 1
    count(fresh)
    borrower = a.session()
    borrower["copy"] = stale["n"]
    assert int(borrower["copy"]) == 2
    model = a.publish("peek", td.function(lambda s: s["n"] + 0), parent=stale)
    count(fresh)
    assert int(model()["output"]) == 3
    fresh["more"] = 1
    assert [info.variables for info in a.sessions() if info.name] == [2]
    assert list(a.session("both")) == ["n", "more"]


def test_a_fork_has_the_steps_that_were_submitted_to_its_parent(client):
    parent = client.session("parent")
    parent["n"] = 0
    for number, (name, source) in enumerate([(None, parent), ("fork", "parent")], 1):
        for _ in range(300):
            count.submit(parent)
        assert int(client.session(name, parent=source)["n"]) == 300 * number


def test_unary_calls_are_fenced_too(cluster, pair):
    _, fresh = pair

    def add_some(replica):
        with grpc.insecure_channel(replica.address) as channel:
            for _ in range(30):
                RuntimeStub(channel).RunOp(adding_one("both"), timeout=60)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add_some, cluster.replicas))
    assert int(fresh["n"]) == 91


def test_traders_on_all_replicas_at_once_see_one_order(cluster, a):
    with Bank("bank", [replica.address for replica in cluster.replicas]) as bank:
        bank.let_trade(10)
    bank.check(a)


def test_a_deleted_session_stays_deleted(cluster, b, pair):
    stale, _ = pair
    b.delete_session("both")
    with pytest.raises(td.NotFoundError):
        count(stale)
    assert query(cluster.store, "SELECT count(*) FROM records") == [(0,)]


def test_a_name_that_is_used_again_means_the_new_session(a, b, pair):
    for number in range(2):
        b.delete_session("both")
        new = b.session("both")
        new["generation"] = number
        assert (a.session("both").id, list(a.session("both"))) == (new.id, ["generation"])
    b.delete_session("both")
    b.session("both")
    a.delete_session("both")
    assert b.sessions() == []


def test_replicas_that_create_one_name_at_once_get_one_session(cluster):
    together = threading.Barrier(3)

    def create(replica):
        with replica.connect() as client:
            return [(together.wait(60), client.session(f"race {n}").id)[1] for n in range(20)]

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(create, cluster.replicas)
    assert others == [first, first]
    assert query(cluster.store, "SELECT count(*) FROM sessions") == [(20,)]


@pytest.mark.parametrize("name", ["a\0'; --", "back\\x00slash %s", "\U0001f600" * 1024])
def test_any_text_is_a_name(a, b, name):
    a.session("fork", parent=a.session(name))
    assert [(info.name, info.parent) for info in b.sessions()] == [(name, None), ("fork", name)]
    assert b.session(name, create=False).id == a.session(name).id


def test_patches_load_whichever_replica_made_them(cluster, a, b):
    expected = np.zeros((1024, 64))
    a.session("table")["t"] = expected
    for row, client in enumerate([b, a, b, a]):
        s = client.session("table")
        s["t"] = s["t"].at[row:4].add(1 + row)
        expected[row:4] += 1 + row
    assert query(cluster.store, "SELECT count(*) FROM contents WHERE base > id") != [(0,)]
    with cluster.replicas[2].connect() as third:
        np.testing.assert_array_equal(third.session("table")["t"].numpy(), expected)


def test_forks_and_loans_are_whole_while_another_replica_replaces_the_values(cluster, a, b):
    weights, stop = a.session("weights"), threading.Event()
    weights.update(n=0, w=np.zeros(300_000))

    def train():
        while not stop.is_set():
            weights.update(n=weights["n"] + 1, w=weights["w"] + 1)

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for number in range(15):
                if number % 2:
                    b.session(f"fork {number}", parent="weights")
                else:
                    b.session(f"fork {number}").update(b.session("weights"))
        finally:
            stop.set()
        training.result()
    with cluster.replicas[2].connect() as third:
        for number in range(15):
            fork = third.session(f"fork {number}")
            assert set(fork["w"].numpy()) == {int(fork["n"])}
        for info in third.sessions():
            third.delete_session(info.id)
    wait_until(lambda: query(cluster.store, "SELECT count(*) FROM chunks") == [(0,)])
    assert query(cluster.store, "SELECT count(*) FROM contents") == [(0,)]


def test_the_sweep_takes_a_dead_upload_and_spares_one_under_way(cluster):
    for content, age in ((1, "1 hour"), (2, "1 second")):
        query(cluster.store, "INSERT INTO chunks VALUES (%s, 0, 0, '')", content)
        query(cluster.store, "INSERT INTO loose VALUES (%s, now() - %s::interval)", content, age)
    cluster.replicas[2].restart()
    left = "SELECT content FROM chunks WHERE content < 3"
    wait_until(lambda: len(query(cluster.store, left)) < 2)
    assert query(cluster.store, left) == [(2,)]
    query(cluster.store, "UPDATE loose SET uploaded = NULL")


def test_a_replica_that_stalls_inside_a_transaction_is_evicted(cluster, pair):
    _, fresh = pair
    with psycopg.connect(cluster.store, application_name="tensord") as stalled:
        stalled.execute("UPDATE tensord.heads SET version = version + 1")
        assert int(count(fresh)) == 2
        with pytest.raises(psycopg.errors.AdminShutdown):
            stalled.commit()


def test_published_functions_are_the_same_everywhere_at_once(a, b):
    for factor in (2, 3):
        a.publish("scale", td.function(lambda x, factor=factor: x * factor), np.int64(1))
        assert int(b.model("scale")(x=5)["output"]) == 5 * factor
    model = a.model("scale")
    b.unload_model("scale")
    with pytest.raises(td.NotFoundError, match="no model 'scale'"):
        model(x=5)


def test_a_session_expires_only_once_no_replica_has_its_client(cluster, a, b):
    with cluster.replicas[0].connect() as gone:
        for name in ("attended", "abandoned"):
            gone.session(name, ttl=0.1)["n"] = 0
        gone.session("forever")
        attended = b.session("attended")
    wait_until(lambda: len(a.sessions()) < 3)
    time.sleep(4)
    assert [info.name for info in a.sessions()] == ["attended", "forever"]
    assert int(count(attended)) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("postgresql:", "mysql:"), "must be postgresql://"),
        ((PASSWORD, f"a@{PASSWORD}"), "percent-encoded"),
        ((PASSWORD, f"{PASSWORD}/a"), "percent-encoded"),
        ((PASSWORD, f"{PASSWORD}%zz"), "percent-encoded"),
        ((PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (("/store", "/none"), "does not exist"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(cluster, tmp_path, change, cause):
    message = refusal(tmp_path, store=cluster.store.replace(*change))
    assert cause in message
    assert PASSWORD not in message
