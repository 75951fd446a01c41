"""Where programs and variables go when there is a GPU, which `simulated_gpu.py` stands in for."""

import contextlib
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import tensord as td
from servers import Server, refusal, wait_until

TABLE = np.arange(1 << 21, dtype=np.float32).reshape(-1, 256)
ROW = np.ones(256, np.float32)
COMMAND = sys.executable, Path(__file__).parents[1] / "simulated_gpu.py"
# The second, as images for GPUs set it, must not change JAX's default device.
ENV = {"LACKING": "sinh", "JAX_PLATFORM_NAME": "gpu"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gpu"), command=COMMAND, env=ENV) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.connect() as client:
        yield client


@contextlib.contextmanager
def transfers(server):
    """Counts those of a MiB or more."""
    start, counts = len(server.log), types.SimpleNamespace()
    yield counts
    for way in ("uploaded", "downloaded"):
        sizes = re.findall(rf"{way} (\d+)", server.log[start:])
        setattr(counts, way, sum(int(size) >= 1 << 20 for size in sizes))


def device_of(client, function):
    entry = next(entry for entry in client.cache() if entry.program == function.__name__)
    return entry.signature.rpartition(" on ")[2]


@td.function
def add_row(s, i, row):
    s["table"] = s["table"].at[i].add(row)
    s["count"] += 1
    return s["table"][i, 0]


@td.function
def count(s):
    s["count"] += 1
    return s["count"]


def test_large_variables_move_once_and_tiny_programs_stay_on_the_host(server, strict_session):
    s = strict_session
    s.update(table=TABLE, count=0)
    with transfers(server) as moved:
        for step in range(1, 4):
            assert float(add_row(s, 2, ROW)) == 512 + step
            assert int(count(s)) == 2 * step
    assert (moved.uploaded, moved.downloaded) == (1, 0)
    with server.connect() as client:
        assert (device_of(client, add_row), device_of(client, count)) == ("cuda", "cpu")


def test_auto_keeps_a_large_variable_on_the_gpu_without_a_trial(server, client):
    with client.session() as s:
        s.update(table=TABLE[:-1], count=0)

        def is_compiled():
            add_row(s, 0, ROW)
            return s.stats().compiled_runs

        wait_until(is_compiled)
        with transfers(server) as moved:
            firsts = [float(add_row(s, 1, ROW)) for _ in range(20)]
    assert firsts == list(range(257, 277))
    assert (moved.uploaded, moved.downloaded) == (0, 0)


def test_a_new_program_is_compiled_rather_than_fetch_a_huge_variable(server, client):
    with client.session(compile="strict") as parent:
        parent["huge"] = td.ones((1 << 16, 256), dtype=td.float32)
        with client.session(parent=parent, compile="auto") as s, transfers(server) as moved:
            assert float(td.sum(s["huge"][7])) == 256
    assert moved.downloaded == 0


def test_the_interpreter_and_forks_see_and_change_only_their_own_values(client, strict_session):
    strict_session.update(table=TABLE, count=0)
    add_row(strict_session, 0, ROW)
    with client.session(parent=strict_session, compile="strict") as fork:
        assert float(add_row(fork, 0, ROW)) == 2
        heir = client.session(parent=fork, compile="never")
    with heir:
        assert [float(add_row(heir, 0, ROW)) for _ in range(2)] == [3, 4]
        assert heir.stats().copies == 0
        np.testing.assert_array_equal(heir["table"].numpy()[1:], TABLE[1:])
    assert float(add_row(strict_session, 0, ROW)) == 2


def test_a_failed_check_leaves_the_variable_as_it_was(strict_session):
    @td.function
    def clear_rows(s, places):
        s["table"] = s["table"].at[td.astype(places, td.int64)].set(places[:, None])

    strict_session["table"], expected = TABLE, TABLE.copy()
    clear_rows(strict_session, np.float32([1.25, 2, 1.5]))
    with pytest.raises(IndexError, match="index 9000 is out of bounds"):
        clear_rows(strict_session, np.float32([3, 9000, 4]))
    expected[1], expected[2] = 1.5, 2
    np.testing.assert_array_equal(strict_session["table"], expected)


def test_repeated_places_are_written_once_so_that_the_last_update_wins():
    from tensord_server.engine.staging import _without_repeats

    rows, columns = _without_repeats([np.array([[0], [-3], [1]]), np.array([2, 0, -2])], [3, 4])
    assert np.asarray(rows).tolist() == [[3, 3, 3], [3, -3, -3], [3, 1, 1]]
    assert np.asarray(columns).tolist() == [[2, 0, -2]] * 3


@pytest.mark.parametrize("op", ["divide", "floor_divide", "sqrt"])
def test_ops_that_a_gpu_approximates_are_computed_in_float64(op):
    import jax

    from tensord.ir.graph import Graph, Node
    from tensord.ir.types import TensorType
    from tensord_server.engine.staging import Stager

    operands = [TABLE[1:9], TABLE[:1] + 1][: 1 if op == "sqrt" else 2]
    types_ = tuple(TensorType(x.dtype, x.shape) for x in operands)
    node = Node(op, tuple(range(len(operands))))
    graph = Graph(types_, (node,), (len(operands),))
    kernel, _ = Stager({}, is_for_gpu=True).bind(graph, len(operands), node)
    with jax.enable_x64(True):
        assert re.search(r":f64\[8,256\] = (div|sqrt) ", str(jax.make_jaxpr(kernel)(*operands)))
        found = np.asarray(jax.jit(kernel)(*operands))
    np.testing.assert_array_equal(found, getattr(np, op)(*operands), strict=True)


def test_an_op_that_the_gpu_lacks_runs_on_the_host(client, strict_session):
    @td.function
    def bend(s):
        s["table"] = td.sinh(s["table"] * 0) + s["table"][0, 0]

    strict_session.update(table=TABLE, count=0)
    add_row(strict_session, 0, ROW)
    bend(strict_session)
    assert float(add_row(strict_session, 5, ROW)) == 2
    assert device_of(client, bend) == "cpu"


def test_a_step_that_does_not_fit_is_refused_and_loses_nothing(strict_session):
    @td.function
    def outgrow(s):
        s["table"] += 1
        s["more"] = td.stack([s["table"]] * 40)

    strict_session.update(table=TABLE, count=0)
    add_row(strict_session, 0, ROW)
    with pytest.raises(td.ResourceExhaustedError, match=r"of GPU memory, but .* of 256 MiB"):
        outgrow(strict_session)
    assert float(add_row(strict_session, 0, ROW)) == 2


@pytest.mark.slow
def test_calls_batch_on_the_gpu(server, client):
    @td.function
    def recur(s):
        s["h"] = s["w"] @ s["h"] + 1
        return s["h"][0]

    with client.session() as parent:
        parent.update(w=np.eye(4096, dtype=np.float32), h=np.zeros(4096, np.float32))
        sessions, rounds = [client.session(parent=parent) for _ in range(7)], []

        def has_batched():
            rounds.append([float(f.result()) for f in [recur.submit(s) for s in sessions]])
            return client.stats().batches >= 4

        with transfers(server) as moved:
            wait_until(has_batched)
        for s in sessions:
            s.close()
    assert rounds == [[n + 1] * 7 for n in range(len(rounds))]
    assert moved.uploaded == 1


@pytest.mark.slow
def test_executables_on_disk_are_kept_apart_by_device(tmp_path):
    def start(device):
        with Server(tmp_path, command=COMMAND, device=device) as server, server.connect() as client:
            s = client.session(compile="strict")
            s["count"] = 0
            assert int(count(s)) == 1
            return device_of(client, count), client.stats().disk_hits

    found = [start(device) for device in ("cuda", "cpu", "cuda", "auto")]
    assert found == [("cuda", 0), ("cpu", 0), ("cuda", 1), ("cpu", 1)]


@pytest.mark.slow
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_is_refused_at_the_start(tmp_path):
    assert "no NVIDIA GPU is visible" in refusal(tmp_path, device="cuda")
