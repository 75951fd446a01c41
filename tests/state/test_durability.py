"""Named sessions in the store, which is SQLite and then PostgreSQL."""

import hashlib
import resource
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ml_dtypes
import numpy as np
import psutil
import pytest

import tensord as td
from cluster import query
from servers import Server, refusal, wait_until

MIB = 1 << 20


def noise(mebibytes, seed=0):
    return np.random.default_rng(seed).random((int(mebibytes * MIB) // 256, 64), np.float32)


def on_disk(server):
    """PostgreSQL frees space by its own vacuum, so there it is what the rows hold."""
    if server.options["store"]:
        wait_until(lambda: not sql(server, "SELECT * FROM loose"))
        return sql(server, "SELECT coalesce(sum(length(data)), 0) FROM chunks")[0][0]
    return sum(path.stat().st_size for path in server.options["data"].glob("store.db*"))


def contents(session):
    return {name: value.numpy() for name, value in session.items()}


def sql(server, statement, *parameters):
    if server.options["store"]:
        return query(server.options["store"], statement.replace("?", "%s"), *parameters)
    with closing(sqlite3.connect(server.options["data"] / "store.db")) as database, database:
        return database.execute(statement, parameters).fetchall()


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.replicas)]
)
def shared_server(tmp_path_factory, request):
    store = (
        None if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    )
    with Server(tmp_path_factory.mktemp("data"), store=store, max_memory="128MiB") as running:
        yield running


@pytest.fixture
def server(shared_server):
    """With an empty store."""
    yield shared_server
    with shared_server.connect() as client:
        for info in client.sessions():
            client.delete_session(info.id)


@pytest.fixture
def client(server):
    with server.connect() as connected:
        yield connected


def every_kind_of_value():
    bits = np.arange(65536, dtype=np.uint16)
    return {
        "scalar": np.float64(-0.0),
        "one": np.array([2**64 - 1], np.uint64),
        "empty": np.zeros((1, 12, 0, 64), np.float32),
        "halves": bits.view(np.float16),
        "brain": bits.view(ml_dtypes.bfloat16),
        "complex": np.arange(500) * (1 + 2j),
        "flags": np.arange(5000) % 3 == 0,
        "words": np.array([b"", b"a\0", b"\xff" * 5000], object),
        7: np.int8(7),
        "#7": np.int8(8),
        "naïve\0'; --": np.int8(9),
        "list": td.TensorList([np.ones(2000), td.UNSET, np.zeros(1)]),
        "nothing": td.TensorList([], td.int32),
        "dict": {"w": noise(2), "inner": {"maybe": td.Optional(1, 2.0), "none": td.Optional()}},
        "unset": td.UNSET,
    }


def as_bits(value):
    if isinstance(value, dict):
        return [(key, as_bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [as_bits(item) for item in value]
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.tolist() if value.dtype == object else value.tobytes(),
        )
    return value


def test_all_that_was_acknowledged_survives_a_kill(server, client):
    s = client.session("kept")
    s["gone"] = noise(1)
    s.update(every_kind_of_value())
    del s["gone"]
    # Enough steps for the log to be replaced by a full record several times.
    s["n"] = np.zeros(100)
    for _ in range(300):
        s["n"] += 1
    before = as_bits(contents(s))
    client.session("deleted")["x"] = 1
    client.delete_session("deleted")
    client.session("empty")
    listed = client.sessions()

    server.restart()
    assert client.sessions() == listed
    assert as_bits(contents(client.session("kept", create=False))) == before
    assert as_bits(contents(s)) == before
    assert s["nothing"].dtype == td.int32
    assert s["n"].numpy().tolist() == [300] * 100
    assert sql(server, "SELECT count(*) FROM records")[0][0] < 100
    with pytest.raises(td.NotFoundError):
        client.session("deleted", create=False)


def test_patches_of_every_kind_survive_a_kill_on_both_tiers(server, client):
    @td.function
    def patch(s, ids, rows):
        t = s["t"].at[ids].add(rows).at[5:9, ::2].set(-1).at[-1, ids[:2] % 64].multiply(3)
        s["t"] = t.at[td.argmax(rows[:, 0])].max(7)

    rng, expected = np.random.default_rng(0), noise(0.5)
    sessions = [client.session(mode, compile=mode) for mode in ("never", "strict")]
    for s in sessions:
        s["t"] = expected
    # The patches outgrow the table a few times, and end partway to the next.
    for _ in range(75):
        ids, rows = rng.choice(len(expected), 16, replace=False), noise(1 / 256, rng)
        ids[1] = ids[0] + 1 - len(expected)
        for s in sessions:
            patch(s, ids, rows)
        np.add.at(expected, ids, rows)
        expected[5:9, ::2] = -1
        expected[-1, ids[:2] % 64] *= 3
        expected[rows[:, 0].argmax()] = np.maximum(expected[rows[:, 0].argmax()], 7)
    assert [s.stats().copies for s in sessions] == [0, 0]
    assert 2 < sql(server, "SELECT count(*) FROM contents")[0][0] < 70

    server.restart()
    for s in sessions:
        np.testing.assert_array_equal(s["t"].numpy(), expected)


def test_a_patch_writes_what_it_touches(server, client):
    s = client.session("table")
    s["t"] = noise(32)
    (before,) = sql(server, "SELECT sum(size) FROM contents")[0]
    s["t"] = s["t"].at[np.arange(100)].add(1)
    (after,) = sql(server, "SELECT sum(size) FROM contents")[0]
    assert 100 * 256 <= after - before < 100 * 300


def test_forks_share_memory_and_disk_before_and_after_a_restart(server, client):
    weights = noise(16)
    parent = client.session("base")
    parent.update(w=weights, step=0)
    with pytest.raises(td.InvalidArgumentError):
        parent["w"] = parent["w"].at[np.array([10**9])].set(0)
    forks = [client.session(f"fork {i}", parent="base") for i in range(20)]
    assigned = client.session("assigned")
    assigned["copy"] = parent["w"]
    for i, fork in enumerate(forks):
        fork["step"] = i
    forks[0]["w"] = forks[0]["w"].at[0].set(-1)
    parent["w"] = td.zeros(1, dtype=td.float32)
    client.delete_session("base")
    assert on_disk(server) < 32 * MIB

    server.restart()
    assert [int(fork["step"]) for fork in forks] == list(range(20))
    np.testing.assert_array_equal(assigned["copy"].numpy(), weights)
    assert 32 * MIB <= client.stats().variable_bytes < 33 * MIB
    np.testing.assert_array_equal(forks[7]["w"].numpy(), weights)
    weights[0] = -1
    np.testing.assert_array_equal(forks[0]["w"].numpy(), weights)
    assert client.session("fork 3", parent="base").id == forks[3].id
    with pytest.raises(td.FailedPreconditionError, match="fork of 'base'"):
        client.session("fork 3", parent="assigned")


def test_a_value_that_left_the_store_is_stored_again_from_a_scratch_fork(server, client):
    weights = noise(4)
    client.session("first").update(same=weights, patched=weights)
    scratch = client.session(parent="first", compile="never")
    client.delete_session("first")
    scratch["patched"] = scratch["patched"].at[0].set(5)
    with ThreadPoolExecutor(4) as pool:
        forks = list(pool.map(lambda i: client.session(f"again {i}", parent=scratch), range(4)))
    assert sql(server, "SELECT sum(size) FROM contents") == [(8 * MIB,)]

    server.restart()
    np.testing.assert_array_equal(forks[1]["same"].numpy(), weights)
    weights[0] = 5
    np.testing.assert_array_equal(forks[2]["patched"].numpy(), weights)


def test_replaced_and_deleted_values_give_their_space_back(server, client):
    s = client.session("churn")
    for seed in range(6):
        s["v"] = noise(16, seed)
        s["v"] = s["v"].at[seed].add(1)
        assert on_disk(server) < 56 * MIB
    wait_until(lambda: on_disk(server) < 20 * MIB)
    del s["v"]
    wait_until(lambda: on_disk(server) < MIB)
    s["v"] = noise(16)
    client.delete_session("churn")
    assert on_disk(server) < MIB


def test_idle_sessions_leave_memory_and_return(client):
    sessions = [client.session(f"user {i}") for i in range(8)]
    for i, s in enumerate(sessions):
        s["v"] = td.full(8 * MIB, i, dtype=td.float32)
    assert client.stats().variable_bytes <= 128 * MIB
    assert [info.variable_bytes for info in client.sessions()] == [32 * MIB] * 8
    assert [float(td.mean(s["v"])) for s in sessions] == list(range(8))


def test_damage_stays_with_its_variable_or_its_session(server, client):
    sessions = {name: client.session(name) for name in ("flipped", "cut", "log", "sound")}
    for seed, s in enumerate(sessions.values()):
        s.update(big=noise(3, seed), small=seed)
    server.kill()
    held = "SELECT content FROM holds WHERE session = ?"
    later = f"start = {MIB} AND content IN ({held})"
    ((data,),) = sql(server, f"SELECT data FROM chunks WHERE {later}", sessions["flipped"].id)
    flipped = bytes([data[0] ^ 1]) + data[1:]
    sql(server, f"UPDATE chunks SET data = ? WHERE {later}", flipped, sessions["flipped"].id)
    sql(server, f"DELETE FROM chunks WHERE start > 0 AND content IN ({held})", sessions["cut"].id)
    sql(
        server,
        "UPDATE records SET data = substr(data, 1, 9) WHERE version = 2 AND session = ?",
        sessions["log"].id,
    )
    server.start()

    for seed, name in enumerate(["flipped", "cut"]):
        s = client.session(name)
        with pytest.raises(td.DataLossError, match="variable 'big' is damaged"):
            s["big"].numpy()
        with pytest.raises(td.DataLossError):
            s["big"] = s["big"].at[0].add(1)
        assert int(s["small"]) == seed
        s["big"] = np.ones(2, np.float32)
        assert s["big"].numpy().tolist() == [1, 1]
    with pytest.raises(td.DataLossError, match="session 'log' is damaged"):
        client.session("log")
    client.delete_session("log")
    np.testing.assert_array_equal(client.session("sound")["big"].numpy(), noise(3, 3))
    assert sql(server, "SELECT sum(size) FROM contents") == [(3 * MIB,)]


@pytest.mark.parametrize("shared_server", ["sqlite"], indirect=True)
def test_a_full_disk_fails_the_step_and_leaves_the_last_state(server, client):
    @td.function
    def grow(s, v):
        s["n"] += 1
        s["v"] = v

    s, other = client.session("full"), client.session("other")
    s.update(n=0, v=noise(1))
    other["n"] = 0
    process = psutil.Process(server.process.pid)
    process.rlimit(resource.RLIMIT_FSIZE, (12 * MIB, resource.RLIM_INFINITY))
    try:
        with pytest.raises(td.ResourceExhaustedError, match="disk is full"):
            grow(s, noise(40))
        with pytest.raises(td.ResourceExhaustedError, match="disk is full"):
            client.session("new", parent=_scratch_with(client, noise(40)))
        assert int(s["n"]) == 0
        np.testing.assert_array_equal(s["v"].numpy(), noise(1))
        process.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        futures = [grow.submit(s, noise(1 / 1024)) for _ in range(20)]
        assert {type(f.exception()) for f in futures} <= {td.ResourceExhaustedError}
        assert int(s["n"]) == 0
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    other["n"] += 1
    grow(s, noise(2))

    server.restart()
    assert (int(s["n"]), int(other["n"]), s["v"].numpy().nbytes) == (1, 1, 2 * MIB)
    assert [info.name for info in client.sessions()] == ["full", "other"]


def _scratch_with(client, value):
    s = client.session()
    s["v"] = value
    return s


def test_waiting_steps_share_a_commit(client):
    @td.function
    def count(s):
        s["n"] += 1

    s = client.session("busy")
    s["n"] = 0
    before = client.stats().commits
    for future in [count.submit(s) for _ in range(1000)]:
        future.result()
    assert int(s["n"]) == 1000
    assert 0 < client.stats().commits - before < 500


# Replicas allow for a client's move, which tests/replicas covers.
@pytest.mark.parametrize("shared_server", ["sqlite"], indirect=True)
def test_only_a_session_with_a_ttl_expires_and_not_while_its_client_lives(server, client):
    with server.connect() as gone:
        gone.session("forever")["n"] = 1
        gone.session("brief", ttl=0.1)["n"] = 1
    attended = client.session("attended", ttl=3)
    attended["n"] = 1
    wait_until(lambda: len(client.sessions()) == 2)
    with pytest.raises(td.NotFoundError, match=r"expired after 0\.1 s"):
        client.session("brief", create=False)

    server.restart()
    time.sleep(4)
    assert [(info.name, info.ttl) for info in client.sessions()] == [
        ("forever", None),
        ("attended", 3),
    ]


@pytest.mark.parametrize("mode", ["never", "strict"])
def test_readers_see_all_of_an_update_or_none(server, client, mode):
    s = client.session("table", compile=mode)
    s["t"] = np.zeros((8192, 64), np.float32)
    ids, stop = np.arange(0, 8192, 8), threading.Event()

    def read():
        with server.connect() as own:
            table, seen = own.session("table", compile=mode), set()
            while not stop.is_set():
                for rows in (table["t"].numpy()[ids], table["t"][ids].numpy()):
                    assert rows.min() == rows.max()
                    seen.add(rows.min())
                if len(seen) >= 10:
                    stop.set()

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        while not any(reader.done() for reader in readers):
            s["t"] = s["t"].at[ids].add(1)
        stop.set()
        for reader in readers:
            reader.result()


def test_a_second_server_cannot_use_the_same_folder(server):
    assert "in use by another server" in refusal(server.options["data"])


def test_a_store_of_a_later_format_is_refused_untouched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as database, database:
        database.executescript("CREATE TABLE format (version); INSERT INTO format VALUES (99)")
    assert "format 99" in refusal(tmp_path)


@pytest.mark.slow
def test_a_variable_above_two_gibibytes_keeps_its_hash(tmp_path):
    def digest(array):
        return hashlib.sha256(array).hexdigest()

    value = np.random.default_rng(0).integers(0, 2**63, 5 * 2**29 // 8)
    expected = digest(value)
    with Server(tmp_path / "data", max_memory="8GiB") as server, server.connect() as client:
        s = client.session("huge")
        s["v"] = value
        del value
        assert digest(s["v"].numpy()) == expected
        s.save(tmp_path / "huge.safetensors")
        with client.session() as loaded:
            loaded.load(tmp_path / "huge.safetensors")
            assert digest(loaded["v"].numpy()) == expected
        (tmp_path / "huge.safetensors").unlink()
        server.restart()
        assert digest(client.session("huge", create=False)["v"].numpy()) == expected
        client.delete_session("huge")
