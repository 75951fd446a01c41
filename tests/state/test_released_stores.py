"""A store of each released format must open, whole, in every later release.

When the format's version rises, run this file as a script to add its store. Never replace one.
"""

import gzip
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tensord as td
from servers import Server, run_tensord
from tensord_server.store.schema import FORMAT_VERSION

STORES = Path(__file__).with_name("stores")


def fill(client):
    @td.function
    def step(s, x):
        s["n"] += td.sum(td.tanh(s["table"][:2]) @ x)
        return s["n"]

    s = client.session("base", ttl=1e9)
    s.update(n=np.float32(1), table=np.zeros((4096, 128), np.float32), gone=1)
    s["table"] = s["table"].at[[5, -1], ::2].add(2)
    s[7] = {"words": [b"a\0", b""], "maybe": td.Optional(), "list": td.TensorList([3, td.UNSET])}
    s.update({f"bit {i}": np.full(1000, i, ml_dtypes.bfloat16) for i in range(5)})
    del s["gone"]
    fork = client.session("fork", parent=s)
    fork["table"] = fork["table"].at[6].set(9)
    client.publish("step", step, np.ones(128, np.float32), parent=s)


def check(client):
    table = np.zeros((4096, 128), np.float32)
    table[[5, -1], ::2] = 2
    listed = [(info.name, info.parent, info.ttl) for info in client.sessions()]
    assert listed == [("base", None, 1e9), ("fork", "base", None)]
    s = client.session("base")
    assert list(s) == ["n", "table", 7, *(f"bit {i}" for i in range(5))]
    np.testing.assert_array_equal(s["table"].numpy(), table)
    assert s[7]["words"].tolist() == [b"a\0", b""]
    assert (s[7]["maybe"].numpy(), s[7]["list"].stack().tolist()) == (None, [3, 0])
    assert (s["bit 4"].dtype, s["bit 4"].tolist()) == (td.bfloat16, [4] * 1000)
    table[6] = 9
    np.testing.assert_array_equal(client.session("fork")["table"].numpy(), table)
    assert float(client.model("step")(client.session(), x=[1] * 128)["output"]) == 1


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_store_opens_whole(tmp_path, version):
    stored = (STORES / f"format-{version}.db.gz").read_bytes()
    (tmp_path / "store.db").write_bytes(gzip.decompress(stored))
    with Server(tmp_path) as server, server.connect() as client:
        check(client)


@pytest.mark.replicas
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_store_migrates_whole(tmp_path, postgres, version):
    stored = (STORES / f"format-{version}.db.gz").read_bytes()
    (tmp_path / "store.db").write_bytes(gzip.decompress(stored))
    store = postgres.new_database()
    assert run_tensord("migrate", "--data", tmp_path, "--store", store).returncode == 0
    with Server(tmp_path / "replica", store=store) as server, server.connect() as client:
        check(client)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with td.local(data=folder) as local:
            fill(local)
        with (STORES / f"format-{FORMAT_VERSION}.db.gz").open("xb") as file:
            file.write(gzip.compress(Path(folder, "store.db").read_bytes()))
