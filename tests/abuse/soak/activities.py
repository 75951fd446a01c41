"""What a client does. Each activity checks its answers against NumPy or plain arithmetic."""

import contextlib
import queue
import time

import numpy as np
from numpy.testing import assert_array_equal

import tensord as td
from tensord.v1 import runtime_pb2 as pb
from tensord_server.rpc.inference.v1 import inference_pb2

# Each with how often it is chosen.
ACTIVITIES = {}
ACCOUNTS = 8
_ROWS = 512


def _activity(weight):
    return lambda activity: ACTIVITIES.update({activity: weight})


def _same(tensor, expected):
    assert_array_equal(tensor.numpy(), expected, strict=True)


@contextlib.contextmanager
def _raises(kind):
    with contextlib.suppress(kind):
        yield
        raise AssertionError(f"there was no {kind.__name__}")


# Scratch sessions


@_activity(10)
def variables(user):
    x, text = user.numbers(user.dice.randint(0, 9), 3), user.dice.randbytes(9)
    with user.scratch() as s:
        s.update({"x": x, 7: np.array([text], object)})
        _same(s["x"], x)
        assert s[7].tolist() == [text]
        del s["x"]
        assert list(s) == [7]


@_activity(1)
def large_tensors(user):
    x = user.numbers(400, 1000)
    with user.scratch() as s:
        s["x"] = x
        held = s["x"] * 2
        td.sync(held)
        s["x"] += 1
        _same(held + s["x"], 3 * x + 1)


@_activity(10)
def lazy_ops(user):
    a, b = user.numbers(4, 4), user.numbers(4)
    with user.scratch() as s:
        s["a"] = a
        before = s["a"]
        s["a"] = a * 0
        _same(td.sort(td.max(before @ before + b, axis=0)), np.sort((a @ a + b).max(axis=0)))


@_activity(1)
def new_shapes(user):
    """These keep the compile cache evicting, and now and then compiling."""
    with user.scratch(compile="strict" if user.dice.random() < 0.1 else "auto") as s:
        s["x"] = x = user.numbers(user.dice.randint(1, 5000))
        _same(td.sum(s["x"]), x.sum())


@td.function
def _add_up(s, x):
    s["total"] += x
    return td.sum(s["total"])


@_activity(10)
def functions(user):
    xs = user.numbers(8, 5)
    with user.scratch(compile=user.dice.choice(["auto", "strict", "never"])) as s:
        s["total"] = xs[0]
        sums = [_add_up(s, xs[1])] + [f.result() for f in [_add_up.submit(s, x) for x in xs[2:]]]
        assert [float(x) for x in sums] == xs.sum(axis=1).cumsum()[1:].tolist()


@td.function
def _patch(s, rows, updates):
    s["patches"] += 1
    s["table"] = s["table"].at[rows].add(updates)


@_activity(6)
def forks_and_patches(user):
    table, updates = user.numbers(_ROWS, 64), user.numbers(3, 64)
    rows = np.array(user.dice.choices(range(_ROWS), k=3))
    with user.scratch() as parent:
        parent.update(table=table, patches=0)
        with user.scratch(parent=parent) as fork:
            _patch(fork, rows, updates)
            with _raises(td.InvalidArgumentError):
                _patch(fork, np.array([*rows[:2], _ROWS]), updates)
            _same(parent["table"], table)
            np.add.at(table, rows, updates)
            _same(fork["table"], table)
            assert int(fork["patches"]) == 1


@_activity(2)
def save_and_load(user):
    x, path = user.numbers(50, 20), user.stage.folder / f"{user.number}.safetensors"
    with user.scratch() as source, user.scratch() as target:
        source["layer"] = {"w": x}
        source.save(path)
        target.load(path)
        _same(target["layer"]["w"], x)


@_activity(5)
def variants(user):
    a, b, c = user.numbers(3, 2)
    with user.scratch() as s:
        s.accumulate("g", td.TensorList([a, td.UNSET, td.UNSET]))
        s.accumulate("g", td.TensorList([b, td.UNSET, c]))
        _same(s["g"].stack(), np.stack([a + b, a * 0, c]))


@td.function
def _descend(s, xs):
    def loss(w):
        total, _ = td.scan(lambda total, x: (total + (w @ x) ** 2, None), td.sum(w * 0), xs)
        return total

    s["w"] -= td.grad(loss)(s["w"])


@_activity(5)
def gradients(user):
    w, xs = user.numbers(4), user.numbers(6, 4)
    with user.scratch() as s:
        s["w"] = w
        _descend(s, xs)
        _same(s["w"], w - 2 * xs.T @ (xs @ w))


# Named sessions


@td.function
def _count(s):
    s["table"] = s["table"].at[s["steps"] % _ROWS].add(1)
    s["steps"] += 1
    return s["steps"]


@_activity(10)
def durable_steps(user):
    """Each step that was answered has applied once, even if its client was killed right after."""
    sent, answered, number = user.stage.sent, user.stage.answered, user.number
    with user.client.session(f"diary-{number}") as s:
        s.setdefault("steps", 0)
        if "table" not in s:
            s["table"] = np.zeros((_ROWS, 64), np.float32)
        steps = int(s["steps"])
        assert answered[number] <= steps <= sent[number]
        sent[number] = steps + 3
        for expected, future in enumerate([_count.submit(s) for _ in range(3)], steps + 1):
            assert int(future.result()) == expected
            answered[number] = expected
        visits = np.bincount(np.arange(steps + 3) % _ROWS, minlength=_ROWS)
        assert_array_equal(s["table"][:, -1].numpy(), visits)


@_activity(2)
def durable_forks(user):
    name, x = f"branch-{user.number}", user.numbers(100)
    with contextlib.suppress(td.NotFoundError):  # A killed client may have left it.
        user.client.delete_session(name)
    with user.client.session(name, parent="bank") as s:
        s["x"] = x
    with user.client.session(name, create=False) as s:
        _same(s["x"], x)
        assert s["owner"].item() == user.tenant.encode()
    user.client.delete_session(name)


@td.function
def _transfer(s, payer, payee, amount):
    s["accounts"] = s["accounts"].at[payer].add(-amount)
    s["accounts"] = s["accounts"].at[payee].add(amount)
    return s["accounts"]


@_activity(8)
def shared_session(user):
    """Every tenant has a session of this name, which all of its clients write to."""
    with user.client.session("bank", create=False) as s:
        accounts = _transfer(s, *user.dice.choices(range(ACCOUNTS), k=3))
        assert accounts.numpy().sum() == 0
        assert s["owner"].item() == user.tenant.encode()


@_activity(2)
def other_tenants(user):
    with _raises(td.NotFoundError):
        user.client.session(f"diary-{user.number + 1}", create=False)
    with _raises(td.NotFoundError):
        user.client.model(f"tally-{user.number + 1}")


# Models


@_activity(8)
def models(user):
    xs, model = user.numbers(4, 1, 3), user.client.model("sum")
    with user.scratch() as s:
        for future, total in zip([model.submit(s, x=x) for x in xs], xs.cumsum(0), strict=True):
            _same(future.result()["y"], total)
        model.reset(s)
        _same(model(s, x=xs[0])["y"], xs[0])
        _same(user.client.model("double")(s, x=xs[1])["y"], 2 * xs[1])


@_activity(0.2)
def reloads(user):
    assert user.client.load_model(user.dice.choice(["sum", "double"])).status == "ready"


@_activity(2)
def published_functions(user):
    name, (start, x) = f"tally-{user.number}", user.numbers(2, 5)
    with user.scratch() as parent, user.scratch() as s:
        parent["total"] = start
        model = user.client.publish(name, _add_up, x, parent=parent)
        for calls in (1, 2):
            _same(model(s, x=x)["output"], (start + calls * x).sum())
    user.client.unload_model(name)


def _inference(model, x, **parameters):
    return inference_pb2.ModelInferRequest(
        model_name=model,
        inputs=[{"name": "x", "datatype": "FP32", "shape": x.shape}],
        raw_input_contents=[x.tobytes()],
        parameters=parameters,
    ).SerializeToString()


@_activity(8)
def inference_protocol(user):
    xs, service = user.numbers(4, 1, 3), "/inference.GRPCInferenceService"
    data = user.channel.unary_unary(f"{service}/ModelInfer")(
        _inference("double", xs[0]), **user.options
    )
    doubled = inference_pb2.ModelInferResponse.FromString(data).raw_output_contents[0]
    assert_array_equal(np.frombuffer(doubled, np.float32), 2 * xs[0, 0])
    steps = [
        _inference(
            "sum",
            x,
            sequence_id={"int64_param": user.number + 1},
            sequence_start={"bool_param": step == 0},
            sequence_end={"bool_param": step == len(xs) - 1},
        )
        for step, x in enumerate(xs)
    ]
    call = user.channel.stream_stream(f"{service}/ModelStreamInfer")(iter(steps), **user.options)
    for data, total in zip(call, xs.cumsum(0), strict=True):
        reply = inference_pb2.ModelStreamInferResponse.FromString(data)
        assert not reply.error_message, reply.error_message
        y = np.frombuffer(reply.infer_response.raw_output_contents[0], np.float32)
        assert_array_equal(y, total[0])
        if user.dice.random() < 0.1:
            call.cancel()
            # Steps of this stream may still be on their way, and must not meet those of the next.
            return time.sleep(1)
    return None


# Unary calls, and giving up


def _operand(x):
    return {"value": {"tensor": {"dtype": "float32", "shape": x.shape, "data": x.tobytes()}}}


@_activity(6)
def unary_calls(user):
    (a, b), stub, options = user.numbers(2, 3, 3), user.stub, user.options
    # No stream keeps it alive, so it must outlast any stall of a busy machine.
    id_ = stub.CreateSession(pb.CreateSessionRequest(ttl_seconds=300), **options).session
    stub.AssignVariable(pb.AssignVariableRequest(session=id_, name="a", **_operand(a)), **options)
    product = pb.RunOpRequest(
        session=id_, op="matmul", operands=[{"variable": "a"}, _operand(b)], as_numbers=True
    )
    assert stub.RunOp(product, **options).value.tensor.floats == (a @ b).ravel().tolist()
    stub.CloseSession(pb.CloseSessionRequest(session=id_), **options)


@_activity(4)
def cancelled_calls(user):
    """Each adds 1 to two variables, or to neither."""
    nodes = [
        {"op": "accumulate_variable", "inputs": [0], "attributes": {"name": {"text": name}}}
        for name in "ab"
    ]
    with user.scratch() as s:
        s.update(a=np.float32(0), b=np.float32(0))
        request = pb.RunRequest(
            session=s.id, graph={"nodes": nodes}, inputs=[_operand(np.float32(1))]
        )
        hasty = user.options | {"timeout": user.dice.uniform(0, 0.003)}
        calls = [user.stub.Run.future(request, **options) for options in (hasty, user.options) * 2]
        time.sleep(user.dice.uniform(0, 0.002))
        calls[1].cancel()
        codes = [call.code().name for call in calls]
        assert {*codes[:3]} <= {"OK", "CANCELLED", "DEADLINE_EXCEEDED"}, codes
        assert codes[3] == "OK", calls[3].debug_error_string()
        a, b = td.stack([s["a"], s["b"]]).tolist()
        assert codes.count("OK") <= a == b <= len(calls)


@_activity(2)
def cancelled_uploads(user):
    x, size = user.numbers(3), 1 << 20
    with user.scratch() as s:
        s["x"] = x
        value = {"tensor": {"dtype": "float32", "shape": [size // 4], "attachment": 0}}
        command = pb.Command(
            sequence=1,
            session=s.id,
            attachments=[size],
            assign_variable={"name": "x", "value": value},
        )
        outbox = queue.SimpleQueue()
        call = user.stub.Execute(iter(outbox.get, None), **user.options)
        next(call)
        outbox.put(pb.ExecuteRequest(commands=[command]))
        outbox.put(pb.ExecuteRequest(chunk=bytes(size // 4)))
        time.sleep(0.05)
        call.cancel()
        outbox.put(None)
        _same(s["x"], x)


@td.function
def _dawdle(s):
    s["a"], _ = td.scan(lambda count, _: (count + 1, None), s["a"], length=10_000)
    s["b"] += 10_000


@_activity(0.5)
def timeouts(user):
    with user.scratch(compile="never") as s:
        s.update(a=0, b=0)
        with (
            contextlib.suppress(td.DeadlineExceededError, td.UnavailableError),
            user.connect(timeout=0.01) as hasty,
        ):
            _dawdle(hasty.session(s.id, create=False))
        assert td.stack([s["a"], s["b"]]).tolist() in ([0, 0], [10_000, 10_000])
