"""`tensord migrate`."""

import numpy as np
import pytest

from cluster import PASSWORD, query
from servers import Server, run_tensord

pytestmark = pytest.mark.replicas

NAMES = ["Zoë", "a\0b", "zebra", *(f"user {number}" for number in range(20))]
TABLE = np.arange(3_000_000.0)


def migrate(folder, store):
    result = run_tensord("migrate", "--data", folder, TENSORD_STORE=store)
    assert "Traceback" not in result.stderr
    assert PASSWORD not in result.stdout + result.stderr
    return result.returncode, result.stdout + result.stderr


def test_a_store_moves_whole_and_once(postgres, tmp_path):
    old, store = tmp_path / "old", postgres.new_database()
    with Server(old) as server, server.connect() as client:
        base = client.session("base")
        base.update(table=TABLE, words=[b"w" * 100] * 3, **{f"v{n}": TABLE[:200] for n in range(9)})
        for number, name in enumerate(NAMES):
            s = client.session(name, parent=base)
            s["table"] = s["table"].at[0].set(number)
        listed = client.sessions()
        assert migrate(old, store) == (1, f"tensord: a server is using {old}; stop it first\n")
    # It was killed, so part of the store is in SQLite's log.
    before = {name: (old / name).read_bytes() for name in ("store.db", "store.db-wal")}

    code, said = migrate(old, store)
    assert (code, said.partition(",")[0]) == (0, "Copied and verified; named sessions: 24")
    code, said = migrate(old, store)
    assert (code, said.partition(";")[0]) == (0, "The database already has it all")
    assert {name: (old / name).read_bytes() for name in before} == before

    with Server(tmp_path / "replica", store=store) as server, server.connect() as client:
        assert client.sessions() == listed
        for number, name in enumerate(NAMES):
            s = client.session(name, create=False)
            s["table"] = s["table"].at[1].add(1)
            assert s["table"][:3].tolist() == [number, 2, 2]
        server.restart()
        assert client.session(listed[-1].id)["table"][:3].tolist() == [22, 2, 2]
    versions = query(store, "SELECT sum(version) FROM heads")
    code, said = migrate(old, store)
    assert code == 1
    assert "Give an empty database" in said
    assert query(store, "SELECT sum(version) FROM heads") == versions


def test_what_is_no_store_is_refused(postgres, tmp_path):
    store = postgres.new_database()
    assert "there is no store in" in migrate(tmp_path, store)[1]
    (tmp_path / "store.db").write_text("These are no tables.")
    assert "not a database" in migrate(tmp_path, store)[1]
    assert query(store, "SELECT * FROM pg_tables WHERE schemaname = 'tensord'") == []
