"""Each feature, as one call through each interface that offers it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load_file

import tensord as td
from benchmarks.interfaces import Interfaces, array, is_serving
from tensord.v1 import runtime_pb2 as pb

Way = Callable[[Interfaces], Any]


class Feature(NamedTuple):
    # What a first call gives, or with `seen_by`, what that finds after it.
    expected: Way
    client: Way | None = None
    unary: Way | None = None
    inference: Way | None = None
    cli: Way | None = None
    seen_by: Way | None = None
    is_sized: bool = True
    is_durable: bool = False


@td.function
def tally(s: td.Session, x: td.Tensor) -> td.Tensor:
    s["total"] += x
    return s["total"]


@td.function
def double(x: td.Tensor) -> td.Tensor:
    return 2 * x


@td.function
def slope(s: td.Session) -> td.Tensor:
    return td.grad(lambda x: td.sum(x * x))(s["x"])


@td.function
def loop(s: td.Session) -> td.Tensor:
    return td.scan(lambda carry, _: (2 * carry, carry[0]), s["x"], length=4)[0]


@td.function
def patch(s: td.Session, x: td.Tensor) -> None:
    s["total"] = s["total"].at[:8].add(x)


def tally_lazily(i: Interfaces) -> np.ndarray:
    i.s["total"] += i.x
    return i.s["total"].numpy()


def tally_by_graph(i: Interfaces) -> np.ndarray:
    node = {"op": "accumulate_variable", "inputs": [0], "attributes": {"name": {"text": "total"}}}
    reply = i.rpc("Run", inputs=[{"value": i.value()}], graph={"nodes": [node], "outputs": [1]})
    return array(reply.outputs[0])


def negate_by_interpreter(i: Interfaces) -> np.ndarray:
    interpreter = td.Interpreter(i.s)
    interpreter.add_tensors(2)
    interpreter.set_tensor_type(0, td.float32, i.x.shape)
    interpreter.set_inputs([0])
    interpreter.set_outputs([1])
    interpreter.add_node("negative", [0], [1])
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, i.x)
    interpreter.invoke()
    return interpreter.get_tensor(1)


def fork_by_client(i: Interfaces) -> bool:
    with i.client.session(parent=i.s) as fork:
        return fork.id != i.s.id


def fork_by_rpc(i: Interfaces) -> bool:
    fork = i.stub.CreateSession(pb.CreateSessionRequest(parent=i.s.id)).session
    i.stub.CloseSession(pb.CloseSessionRequest(session=fork))
    return fork != i.s.id


def get_by_cli(i: Interfaces) -> np.ndarray:
    i.cli("get", i.s.id, "x", i.folder / "out.npy")
    return np.load(i.folder / "out.npy")


def in_turn(*ways: Way) -> Way:
    return lambda i: [way(i) for way in ways][-1]


def x(i: Interfaces) -> np.ndarray:
    return i.x


def total(i: Interfaces) -> np.ndarray:
    return i.s["total"].numpy()


def true(_: Interfaces) -> bool:
    return True


def model(name: str, expected: Way, *, is_stateful: bool = False) -> Feature:
    return Feature(
        expected,
        client=lambda i: i.models[name](i.s, x=i.x)["output"].numpy(),
        unary=lambda i: i.run_model(name),
        inference=lambda i: i.infer_in_sequence(name) if is_stateful else i.infer(name),
    )


ASSIGN = Feature(
    x,
    client=lambda i: i.s.update(total=i.x),
    unary=lambda i: i.rpc("AssignVariable", name="total", value=i.value()),
    cli=lambda i: i.cli("set", i.s.id, "total", i.folder / "x.npy"),
    seen_by=total,
)
STEP = Feature(x, client=lambda i: tally(i.s, i.x).numpy(), unary=tally_by_graph)

FEATURES = {
    "Assign a variable": ASSIGN,
    "Read a variable": Feature(
        x,
        client=lambda i: i.s["x"].numpy(),
        unary=lambda i: array(i.rpc("ReadVariable", name="x").value),
        cli=get_by_cli,
    ),
    "Assign a variable, and delete it": Feature(
        true,
        client=in_turn(ASSIGN.client, lambda i: i.s.__delitem__("total")),
        unary=in_turn(ASSIGN.unary, lambda i: i.rpc("DeleteVariable", name="total")),
        cli=in_turn(ASSIGN.cli, lambda i: i.cli("delete", i.s.id, "total")),
        seen_by=lambda i: "total" not in i.s,
        is_sized=False,
    ),
    "Assign a list": Feature(
        x,
        client=lambda i: i.s.update(items=td.TensorList([i.x])),
        unary=lambda i: i.rpc(
            "AssignVariable", name="items", value={"list": {"items": [i.value()]}}
        ),
        seen_by=lambda i: i.s["items"].numpy()[0],
    ),
    "Update 8 elements": Feature(
        lambda i: np.pad(i.x[:8], (0, len(i.x) - 8)), lambda i: patch(i.s, i.x[:8]), seen_by=total
    ),
    "One op": Feature(
        lambda i: -i.x,
        client=lambda i: i.s.run("negative", i.x).numpy(),
        unary=lambda i: array(i.rpc("RunOp", op="negative", operands=[{"value": i.value()}]).value),
    ),
    "A step, as a function or graph": STEP,
    "A step, submitted": Feature(x, lambda i: tally.submit(i.s, i.x).result().numpy()),
    "A step, as a lazy expression": Feature(x, tally_lazily),
    "A durable step": STEP._replace(is_durable=True),
    "Build and invoke an `Interpreter`": Feature(lambda i: -i.x, negate_by_interpreter),
    "A gradient": Feature(lambda i: 2 * i.x, lambda i: slope(i.s).numpy()),
    "A loop of four steps": Feature(lambda i: 16 * i.x, lambda i: loop(i.s).numpy()),
    "An ONNX model": model("negate", lambda i: -i.x),
    "A published function": model("double", lambda i: 2 * i.x),
    "A published function with state": model("tally", x, is_stateful=True),
    "Fork a session, and close the fork": Feature(true, fork_by_client, fork_by_rpc),
    "Save a session": Feature(
        x,
        client=lambda i: i.s.save(i.folder / "out.safetensors"),
        cli=lambda i: i.cli("export", i.s.id, i.folder / "out.safetensors"),
        seen_by=lambda i: load_file(i.folder / "out.safetensors")["x"],
    ),
    "Load a file": Feature(
        x,
        client=lambda i: i.s.load(i.folder / "total.safetensors"),
        cli=lambda i: i.cli("import", i.s.id, i.folder / "total.safetensors"),
        seen_by=total,
    ),
    "List variables": Feature(
        lambda _: ["x", "total"],
        client=lambda i: list(i.s),
        unary=lambda i: [variable.name for variable in i.rpc("ListVariables").variables],
        cli=lambda i: [variable["name"] for variable in i.cli("vars", i.s.id)],
        is_sized=False,
    ),
    "List sessions": Feature(
        lambda i: i.s.id,
        client=lambda i: i.client.sessions()[-1].id,
        unary=lambda i: i.stub.ListSessions(pb.ListSessionsRequest()).sessions[-1].id,
        cli=lambda i: i.cli("sessions")[-1]["id"],
        is_sized=False,
    ),
    "List models": Feature(
        lambda i: len(i.models),
        client=lambda i: len(i.client.models()),
        unary=lambda i: len(i.stub.ListModels(pb.ListModelsRequest()).models),
        inference=lambda i: len(i.oip.get_model_repository_index().models),
        cli=lambda i: len(i.cli("models")),
        is_sized=False,
    ),
    "List the compile cache": Feature(
        lambda i: i.client.stats().cache_entries,
        client=lambda i: len(i.client.cache()),
        unary=lambda i: len(i.stub.ListCache(pb.ListCacheRequest()).entries),
        cli=lambda i: len(i.cli("cache")),
        is_sized=False,
    ),
    "A session's counters": Feature(
        lambda i: 2 * i.x.nbytes,
        client=lambda i: i.s.stats().variable_bytes,
        unary=lambda i: i.rpc("GetStats").counters["variable_bytes"],
        is_sized=False,
    ),
    "Health": Feature(
        true,
        unary=lambda i: is_serving(i.channel),
        inference=lambda i: i.oip.is_server_ready(),
        cli=lambda i: i.shell("health", i.client.address) == "SERVING\n",
        is_sized=False,
    ),
}
