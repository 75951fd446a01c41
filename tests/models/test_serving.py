"""The operator's models through the client, the unary calls and the command line."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import makers
import numpy as np
import psutil
import pytest

import tensord as td
from servers import Server, run_tensord, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

ROW = np.array([[1, 2, 3]], np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    makers.affine(models / "affine.onnx", batch=True)
    makers.accumulator(models / "total" / "model.onnx")
    makers.slow(models / "slow" / "model.onnx")
    makers.lookup(models / "lookup" / "model.onnx")
    makers.decoder(models / "decoder.onnx")
    makers.write(models / "broken" / "model.onnx", b"no model")
    (models / "README.md").write_text("Not a model.")
    return models


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    extra = makers.affine(tmp_path_factory.mktemp("extra") / "x.onnx", scale=5)
    with Server(tmp_path_factory.mktemp("data"), models=folder, model=f"five={extra}") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.connect() as connected:
        yield connected


def test_a_broken_model_is_listed_with_its_cause_while_the_others_serve(client, folder):
    listed = {model.name: model for model in client.models()}
    assert {name: model.status for name, model in listed.items()} == {
        **dict.fromkeys(["affine", "decoder", "five", "lookup", "slow", "total"], "ready"),
        "broken": "failed",
    }
    assert "model.onnx" in listed["broken"].error
    assert str(folder) not in listed["broken"].error
    with pytest.raises(td.FailedPreconditionError, match="'broken' failed to load"):
        client.model("broken")
    with pytest.raises(td.NotFoundError, match=r"no model 'afine'.*'affine'"):
        client.model("afine")
    assert client.model("five")(x=ROW)["y"].numpy().tolist() == [[5, 10, 15]]


def test_a_model_describes_its_ports(client):
    model = client.model("total")
    assert (list(model.inputs), list(model.outputs), list(model.state)) == (["x"], ["y"], ["total"])
    assert (model.inputs["x"].dtype, model.inputs["x"].shape) == (td.float32, ("n", 3))


def test_state_is_an_ordinary_variable(client, session):
    model = client.model("total")
    model(session, x=ROW)
    before = session["total/total"]
    assert model(session, x=[[1, 1, 1]])["y"].numpy().tolist() == [[2, 3, 4]]
    assert before.numpy().tolist() == [[1, 2, 3]]
    session["total/total"] *= 10
    with client.session(parent=session) as fork:
        assert model(x=ROW)["y"].numpy().tolist() == [[21, 32, 43]]
        model.reset(fork)
        assert fork["total/total"].numpy().tolist() == [[0, 0, 0]]
    assert session["total/total"].numpy().tolist() == [[20, 30, 40]]


def test_state_that_grows_is_seen_at_its_new_shape(client, session):
    model, x = client.model("decoder"), np.ones((1, 2, 1, 4), np.float32)
    for length in (1, 2, 3):
        model.submit(session, x=x).result()
        assert session["decoder/past_key_values.0.key"].shape == (1, 2, length, 4)


def test_state_in_a_named_session_survives_a_kill(server, client):
    model, s = client.model("total"), client.session("listener")
    model(s, x=ROW)
    server.restart()
    assert model(s, x=ROW)["y"].numpy().tolist() == [[2, 4, 6]]


def test_tensors_on_the_server_stay_there(client, session):
    model = client.model("affine")
    session["x"] = np.ones((1 << 16, 3), np.float32)
    before = session.stats()
    y = model(session, x=model(session, x=session["x"])["y"] + 1)["y"]
    after = session.stats()
    assert (
        after.bytes_sent + after.bytes_received < before.bytes_sent + before.bytes_received + 2000
    )
    np.testing.assert_array_equal(y.numpy(), np.full((1 << 16, 3), 6))
    del y
    assert session.stats().handles == 0


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ({}, "lacks the input 'x'"),
        ({"x": ROW, "z": ROW}, "has no input 'z'"),
        ({"x": ROW, "total": ROW}, "has no input 'total'"),
        ({"x": ROW.astype(np.float64)}, r"cannot take float64\[1, 3\] as 'x'"),
        ({"x": ROW[0]}, r"cannot take float32\[3\] as 'x'"),
    ],
)
def test_a_wrong_input_is_told_what_the_model_expects(client, session, inputs, problem):
    with pytest.raises(td.InvalidArgumentError, match=rf"{problem}; it expects x: float32\[n, 3\]"):
        client.model("total")(session, **inputs)
    assert list(session) == []


def test_state_of_the_wrong_type_is_named_and_can_be_reset(client, session):
    model = client.model("total")
    session["total/total"] = np.zeros(5)
    with pytest.raises(td.FailedPreconditionError, match=r"'total/total' is float64\[5\]"):
        model(session, x=ROW)
    model.reset(session)
    assert model(session, x=ROW)["y"].numpy().tolist() == ROW.tolist()


def test_without_a_session_the_caller_must_carry_the_state(client):
    model = client.model("total")
    with pytest.raises(td.InvalidArgumentError, match="needs a session"):
        model(x=ROW)
    assert model(x=ROW, total=ROW)["next_total"].numpy().tolist() == [[2, 4, 6]]


def test_waiting_calls_of_many_sessions_run_together_and_keep_their_own_state(client):
    model, sessions = client.model("slow"), [client.session() for _ in range(12)]
    before = client.stats()
    futures = [
        [model.submit(s, x=ROW * i, rounds=20_000 + i % 2) for i, s in enumerate(sessions)]
        for _ in range(3)
    ]
    for step, calls in enumerate(futures, 1):
        for i, future in enumerate(calls):
            np.testing.assert_array_equal(future.result()["y"].numpy(), ROW * i * step)
    # Those with other `rounds` cannot join.
    assert 1 < max(int(f.result()["rows"][0]) for calls in futures for f in calls) <= 6
    after = client.stats()
    assert after.batched_runs - before.batched_runs >= 2 * (after.batches - before.batches) > 0


def test_one_bad_call_in_a_batch_fails_alone(client):
    model, sessions = client.model("lookup"), [client.session() for _ in range(8)]
    before = client.stats().batches

    async def stream(s, indices):
        return await asyncio.gather(
            *(model.submit(s, index=[index]) for index in indices), return_exceptions=True
        )

    async def streams():
        plans = [[99 if step == i else 1 for step in range(40)] for i in range(8)]
        return await asyncio.gather(*map(stream, sessions, plans))

    for i, results in enumerate(asyncio.run(streams())):
        assert [step for step, r in enumerate(results) if isinstance(r, td.Error)] == [i]
        assert sessions[i]["lookup/total"].numpy().tolist() == [39 * 20]
    assert client.stats().batches > before


def test_reloading_fails_no_call_and_a_broken_file_leaves_the_old_model(client, folder):
    makers.affine(folder / "new.onnx", scale=1)
    assert {m.name: m.status for m in client.models()}["new"] == "unloaded"
    model, stop, seen = client.load_model("new"), threading.Event(), []

    def call():
        while not stop.is_set():
            seen.append(model(x=ROW)["y"].numpy()[0, 0])

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(call)
        try:
            for scale in (2, 3, 4):
                makers.affine(folder / "new.onnx", scale=scale)
                client.load_model("new")
                wait_until(lambda scale=scale: caller.done() or scale in seen[-1:])
            makers.write(folder / "new.onnx", b"half a file")
            with pytest.raises(td.FailedPreconditionError, match="failed to load"):
                client.load_model("new")
        finally:
            stop.set()
        caller.result()
    assert seen == sorted(seen)
    assert model(x=ROW)["y"].numpy()[0, 0] == 4
    client.unload_model("new")
    (folder / "new.onnx").unlink()
    assert "new" not in [m.name for m in client.models()]


def test_calls_that_arrived_before_an_unload_finish(client, session):
    model = client.model("slow")
    futures = [model.submit(session, x=ROW, rounds=30_000) for _ in range(5)]
    client.unload_model("slow")
    with pytest.raises(td.NotFoundError, match="unloaded"):
        model(session, x=ROW, rounds=1)
    assert futures[-1].result()["y"].numpy().tolist() == [[5, 10, 15]]
    assert client.load_model("slow")(session, x=ROW, rounds=1)["y"].numpy()[0, 0] == 6


@pytest.mark.parametrize("name", ["../extra0/x", "/etc/passwd", "README", ""])
def test_clients_cannot_name_paths(client, name):
    with pytest.raises(td.NotFoundError, match="provided no model"):
        client.load_model(name)


def test_the_unary_call_runs_a_model_by_name(server, session):
    x = pb.Operand(value=pb.Value(tensor=pb.Tensor(dtype="float32", shape=[1, 3], ints=[1, 2, 3])))
    with grpc.insecure_channel(server.address) as channel:
        run = RuntimeStub(channel).Run
        alone = run(pb.RunRequest(model="affine", named_inputs={"x": x}, as_numbers=True))
        run(pb.RunRequest(session=session.id, model="total", named_inputs={"x": x}))
        state = {"x": pb.Operand(variable="total/total")}
        run(pb.RunRequest(session=session.id, model="total", named_inputs=state))
    assert list(alone.named_outputs["y"].tensor.floats) == [2, 4, 6]
    assert session["total/total"].numpy().tolist() == [[2, 4, 6]]


def test_the_command_lists_unloads_and_loads(server):
    def models(*options):
        done = run_tensord("models", "--address", server.address, "--json", *options)
        return {model["name"]: model for model in json.loads(done.stdout)}

    assert models("--unload", "total")["total"]["status"] == "unloaded"
    assert models("--load", "total")["total"]["state"] == ["total: float32[n, 3]"]
    assert "x: float32[n, 3]" in run_tensord("models", "--address", server.address).stdout


def test_only_administrators_load_and_unload(folder, tmp_path):
    (tokens := tmp_path / "tokens").write_text("user a\nboss b admin\n")
    with (
        Server(tmp_path / "data", models=folder, token_file=tokens) as server,
        server.connect(token="user") as user,
        server.connect(token="boss") as boss,
    ):
        for change in (user.load_model, user.unload_model):
            with pytest.raises(td.PermissionDeniedError):
                change("affine")
        boss.unload_model("affine")
        user.publish("mine", td.function(lambda x: x + 1), ROW)
        with pytest.raises(td.NotFoundError):
            boss.model("mine")


@pytest.mark.slow
def test_loading_and_unloading_leaves_memory_level(server, client, folder):
    weights = ", ".join(["1"] * 3)
    graph = f"""
        heavy (float[n, 3] x) => (float[n, 4000000] y)
        <int64[2] shape = {{3, 4000000}}, float[3, 1] column = {{{weights}}}> {{
            wide = Expand(column, shape)
            y = MatMul(x, wide)
        }}
    """
    makers.onnx_model(folder / "heavy.onnx", graph)
    process, sizes = psutil.Process(server.process.pid), []
    for _ in range(50):
        assert client.load_model("heavy")(x=ROW)["y"].numpy()[0, -1] == 6
        client.unload_model("heavy")
        sizes.append(process.memory_info().rss)
    (folder / "heavy.onnx").unlink()
    # Keeping each 48 MB model would add twenty times this.
    assert max(sizes[-10:]) - max(sizes[:10]) < 100e6


def test_a_model_that_was_quick_does_not_hold_up_the_server_when_it_is_slow(client, session):
    model = client.model("slow")
    for _ in range(5):
        model(session, x=ROW, rounds=1)
    running = model.submit(session, x=ROW, rounds=1_000_000)
    client.stats()
    client.stats()
    assert not running.done()
    running.result()
