"""Functions served as models."""

import grpc
import numpy as np
import pytest

import tensord as td
from servers import Server
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

ONES = np.ones(3, np.float32)


@td.function
def score(s: td.Session, x: td.Tensor, rate: float) -> td.Tensor:
    s["total"] += x * rate
    return td.sum(s["total"] * s["w"])


@pytest.fixture
def weights(client):
    s = client.session()
    s.update(w=np.arange(3, dtype=np.float32), total=0 * ONES, note=b"inherited")
    yield s
    s.close()


@pytest.fixture(autouse=True)
def withdrawn(client):
    yield
    for model in client.models():
        client.unload_model(model.name)
    assert not [info for info in client.sessions() if (info.name or "").startswith("published/")]


def test_each_caller_s_session_starts_from_the_parent(client, weights, s):
    model = client.publish("score", score, ONES, 1.0, parent=weights)
    assert [str(port) for port in model.inputs.values()] == ["x: float32[3]", "rate: float64[]"]
    assert [float(model(s, x=ONES, rate=rate)["output"]) for rate in (1, 2)] == [3, 9]
    assert s["note"].numpy() == b"inherited"
    assert weights["total"].numpy().tolist() == [0, 0, 0]
    model.reset(s)
    assert float(model(s, x=[2, 2, 2], rate=1)["output"]) == 6


def test_a_function_that_writes_needs_a_session(client, weights):
    model = client.publish("score", score, ONES, 1.0, parent=weights)
    with pytest.raises(td.InvalidArgumentError, match="needs a session"):
        model(x=ONES, rate=1)


def test_the_session_among_the_examples_is_the_parent(client, weights, session):
    model = client.publish("score", score, weights, ONES, 1.0)
    assert float(model(session, x=ONES, rate=1)["output"]) == 3


def test_a_first_call_that_fails_leaves_the_session_empty(client, weights, s):
    model = client.publish("pick", td.function(lambda s, i: s["w"][i]), 0, parent=weights)
    with pytest.raises(td.InvalidArgumentError, match="index 7"):
        model(s, i=7)
    assert list(s) == []
    assert float(model(s, i=2)["output"]) == 2


def test_trees_name_their_tensors_and_a_pure_function_needs_no_session(client):
    @td.function(static=["scale"])
    def stats(x, bounds, scale):
        return {"mean": td.mean(x) * scale, "ends": (x[0] + bounds["low"], x[-1])}

    model = client.publish("stats", stats, ONES, {"low": np.float32(0)}, 10)
    assert list(model.inputs) == ["x", "bounds_low"]
    outputs = model(x=[1, 2, 3], bounds_low=5)
    assert {name: float(t) for name, t in outputs.items()} == {"mean": 20, "ends_0": 6, "ends_1": 3}


def test_publishing_again_replaces_it(client):
    model = client.publish("f", td.function(lambda x: x + 1), 0)
    client.publish("f", td.function(lambda x: x + 2), 0)
    assert int(model(x=1)["output"]) == 3


def test_a_function_that_could_run_only_once_is_refused(client, weights):
    @td.function
    def grow(s, x):
        s["w"] = td.concat([s["w"], x])

    with pytest.raises(td.InvalidArgumentError, match=r"only once.*float32\[3\] into float32\[6\]"):
        client.publish("grow", grow, ONES, parent=weights)
    with pytest.raises(td.InvalidArgumentError, match="a model's name"):
        client.publish("a/b", score, ONES, 1.0, parent=weights)


def test_it_survives_a_kill_and_follows_a_named_parent(tmp_path):
    def run(stub, session):
        x = pb.Tensor(dtype="float32", shape=[3], floats=[1, 1, 1])
        inputs = {"x": x, "rate": pb.Tensor(dtype="float64", floats=[1])}
        operands = {name: pb.Operand(value=pb.Value(tensor=t)) for name, t in inputs.items()}
        request = pb.RunRequest(
            session=session, model="score", named_inputs=operands, as_numbers=True
        )
        return stub.Run(request, wait_for_ready=True).named_outputs["output"].tensor.floats[0]

    with Server(tmp_path) as server, server.connect() as client:
        base = client.session("base")
        base.update(w=ONES, total=0 * ONES)
        client.publish("score", score, ONES, 1.0, parent="base")
        with grpc.insecure_channel(server.address) as channel:
            stub = RuntimeStub(channel)
            stub.CreateSession(pb.CreateSessionRequest(name="early"))
            assert run(stub, "early") == 3
        base["w"] = 10 * ONES
        server.restart()
        with grpc.insecure_channel(server.address) as channel:
            stub = RuntimeStub(channel)
            late = stub.CreateSession(pb.CreateSessionRequest(), wait_for_ready=True).session
            assert (run(stub, "early"), run(stub, late)) == (6, 30)


def test_a_dict_variable_is_named_by_its_keys(client, weights, session):
    @td.function
    def tally(s, x):
        s["d"] = {"sum": s["d"]["sum"] + x, "count": s["d"]["count"] + 1}
        return s["d"]

    weights["d"] = {"sum": 0.0, "count": 0}
    model = client.publish("tally", tally, 0.0, parent=weights)
    assert list(model.state) == ["d.sum", "d.count"]
    assert {name: t.item() for name, t in model(session, x=5).items()} == {"sum": 5, "count": 1}


def test_examples_that_would_make_a_useless_model_are_refused(client):
    with pytest.raises(td.InvalidArgumentError, match="cannot make a tensor of session"):
        client.publish("two", td.function(lambda a, b: a + b), np.float32(1))
    with pytest.raises(td.InvalidArgumentError, match="'text' would be a constant"):
        client.publish("is_a", td.function(lambda text: text == "a"), "a")
    model = client.publish("is_a", td.function(lambda text: text == "a"), b"")
    assert [bool(model(text=text)["output"]) for text in "ab"] == [True, False]
