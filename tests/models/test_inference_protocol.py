"""The Open Inference Protocol, through unmodified tritonclient in the same process as tensord."""

import asyncio
import contextlib
import importlib.metadata
import json
import queue
import uuid

import grpc
import makers
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import np_to_triton_dtype

import tensord as td
from servers import PATIENCE_SECONDS, Server, run_tensord, wait_until
from tensord_server.rpc.inference.v1 import inference_pb2

# Each datatype's name in ONNX, its dtype and its list in `contents`.
DATATYPES = {
    "BOOL": ("bool", np.bool_, "bool_contents"),
    "INT8": ("int8", np.int8, "int_contents"),
    "INT16": ("int16", np.int16, "int_contents"),
    "INT32": ("int32", np.int32, "int_contents"),
    "INT64": ("int64", np.int64, "int64_contents"),
    "UINT8": ("uint8", np.uint8, "uint_contents"),
    "UINT16": ("uint16", np.uint16, "uint_contents"),
    "UINT32": ("uint32", np.uint32, "uint_contents"),
    "UINT64": ("uint64", np.uint64, "uint64_contents"),
    "FP16": ("float16", np.float16, None),
    "BF16": ("bfloat16", ml_dtypes.bfloat16, None),
    "FP32": ("float", np.float32, "fp32_contents"),
    "FP64": ("double", np.float64, "fp64_contents"),
    "BYTES": ("string", object, "bytes_contents"),
}
ONES = np.ones((1, 3), np.float32)
# Keeps the model "slow" busy for long enough that other requests overtake it or queue behind it.
LONG, SHORT = np.array(1_000_000), np.array(0)

ADMIN, ANA, BO = ({"authorization": f"Bearer {token}"} for token in ("root", "ana", "bo"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    makers.affine(folder / "double.onnx", batch=True)
    makers.affine(folder / "spare.onnx", scale=3)
    makers.accumulator(folder / "sum.onnx")
    makers.accumulator(folder / "other.onnx")
    makers.slow(folder / "slow.onnx")
    makers.lookup(folder / "lookup.onnx")
    makers.write(folder / "broken.onnx", b"")
    for datatype, (element, _, _) in DATATYPES.items():
        graph = f"echo ({element}[] x) => ({element}[] y) {{ y = Identity(x) }}"
        makers.onnx_model(folder / f"echo-{datatype}.onnx", graph)
    graph = "zeros (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }"
    makers.onnx_model(folder / "zeros.onnx", graph)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    with Server(tmp_path_factory.mktemp("data"), models=models, max_memory="512MiB") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, models):
    """A client of a server with tokens, and that server."""
    data = tmp_path_factory.mktemp("guarded")
    (data / "tokens").write_text("root ops admin\nana a\nbo b\n")
    with (
        Server(data, models=models, token_file=data / "tokens") as running,
        triton.InferenceServerClient(running.address) as client,
    ):
        yield client, running


@pytest.fixture
def oip(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    """For requests that tritonclient would not make."""
    return GRPCInferenceServiceStub(channel)


@pytest.fixture
def native(server):
    with server.connect() as client:
        yield client


@pytest.fixture
def fresh_slow(oip):
    """A model's first run is in a thread. After a quick one, the next would hold up the server."""
    oip.load_model("slow")


@pytest.fixture
def id_():
    """A sequence id that no other test uses."""
    return uuid.uuid4().hex


def inputs(**arrays):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def step(sequence, start=False, end=False):
    return {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}


def add(oip, sequence, amount, start=False, end=False, model="sum", **options):
    """Adds to a sequence's total, and returns that."""
    result = oip.infer(model, inputs(x=ONES * amount), **step(sequence, start, end), **options)
    return result.as_numpy("y")[0, 0]


def request(model, datatype="FP32", shape=(1, 3), raw=None, contents=None, **fields):
    """A request whose one input is x."""
    x = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    raw = [raw] if isinstance(raw, bytes) else raw
    return pb.ModelInferRequest(model_name=model, inputs=[x], raw_input_contents=raw, **fields)


@contextlib.contextmanager
def refused(status, message):
    with pytest.raises(triton.InferenceServerException, match=message) as caught:
        yield
    assert caught.value.status() == f"StatusCode.{status}"


class Stream:
    def __init__(self, oip, headers=None):
        self._oip, self._replies = oip, queue.SimpleQueue()
        oip.start_stream(lambda result, error: self._replies.put(error or result), headers=headers)

    def send(self, model, options=None, /, **arrays):
        self._oip.async_stream_infer(model, inputs(**arrays), **options or {})

    def take(self, count):
        return [self._replies.get(timeout=PATIENCE_SECONDS) for _ in range(count)]

    def totals(self, count):
        """The first number of each reply's y, or its error's message."""
        return [
            reply.message() if isinstance(reply, Exception) else reply.as_numpy("y").flat[0]
            for reply in self.take(count)
        ]


def session_ids(client):
    return {info.id for info in client.sessions()}


# The schema, health and descriptions


def test_every_field_of_our_schema_is_one_of_tritons():
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            described = [(f.number, f.type, f.is_repeated) for f in (field, other)]
            assert described[0] == described[1], field.full_name
            if field.message_type:
                compare(field.message_type, other.message_type)
            for value in field.enum_type.values[1:] if field.enum_type else ():
                assert value.number == other.enum_type.values_by_name[value.name].number

    ours, theirs = (
        module.DESCRIPTOR.services_by_name["GRPCInferenceService"] for module in (inference_pb2, pb)
    )
    assert len(ours.methods) == 11
    for method in ours.methods:
        compare(method.input_type, theirs.methods_by_name[method.name].input_type)
        compare(method.output_type, theirs.methods_by_name[method.name].output_type)


def test_reflection_describes_the_service_under_its_public_name(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "inference.GRPCInferenceService" in database.get_services()
    service = DescriptorPool(database).FindServiceByName("inference.GRPCInferenceService")
    assert service.methods_by_name["ModelInfer"].input_type.fields_by_name["inputs"].number == 5


def test_the_server_says_what_it_is(oip):
    assert (oip.is_server_live(), oip.is_server_ready()) == (True, True)
    assert oip.get_server_metadata(as_json=True) == {
        "name": "tensord",
        "version": importlib.metadata.version("tensord"),
        "extensions": [
            "model_configuration",
            "model_repository",
            "sequence",
            "sequence(string_id)",
        ],
    }


def test_only_a_loaded_model_in_its_one_version_is_ready(oip):
    asked = [("sum", ""), ("sum", "1"), ("sum", "2"), ("broken", ""), ("nothing", "")]
    assert [oip.is_model_ready(*pair) for pair in asked] == [True, True, False, False, False]


def test_metadata_leaves_out_the_state(oip):
    assert oip.get_model_metadata("slow", as_json=True) == {
        "name": "slow",
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": ["-1", "3"]},
            {"name": "rounds", "datatype": "INT64"},
        ],
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": ["-1", "3"]},
            {"name": "rows", "datatype": "INT64", "shape": ["-1"]},
        ],
    }


def test_a_config_asks_for_sequences_only_if_there_is_state(oip):
    assert oip.get_model_config("sum", as_json=True)["config"] == {
        "name": "sum",
        "platform": "onnxruntime_onnx",
        "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": ["-1", "3"]}],
        "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": ["-1", "3"]}],
        "sequence_batching": {"max_sequence_idle_microseconds": "600000000"},
    }
    echo = oip.get_model_config("echo-BYTES", as_json=True)["config"]
    assert echo["input"] == [{"name": "x", "data_type": "TYPE_STRING", "dims": ["-1"]}]
    assert "sequence_batching" not in echo


def test_a_model_that_is_not_served_says_why(oip):
    with refused("NOT_FOUND", "no model 'nothing'.*'double'"):
        oip.infer("nothing", inputs(x=ONES))
    with refused("NOT_FOUND", "only version 1, not '2'"):
        oip.infer("double", inputs(x=ONES), model_version="2")
    with refused("FAILED_PRECONDITION", "broken.onnx is empty"):
        oip.get_model_metadata("broken")


# Tensors


def extremes(dtype):
    if dtype is object:
        return np.array([b"", b"a\0b\0", "ñandú".encode(), b"x" * 300], object)
    if dtype is np.bool_:
        return np.array([True, False, False, True])
    if np.issubdtype(dtype, np.integer):
        return np.array([np.iinfo(dtype).min, 1, 2, np.iinfo(dtype).max], dtype)
    return np.array([ml_dtypes.finfo(dtype).min, -0.0, np.inf, 1 / 3], dtype)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_comes_back_exactly_in_any_shape(oip, datatype):
    values = extremes(DATATYPES[datatype][1])
    for x in values.reshape(2, 2), values[3:].reshape(()), values[:0].reshape(2, 0):
        result = oip.infer(f"echo-{datatype}", inputs(x=x))
        y = result.as_numpy("y")
        assert (result.get_output("y").datatype, y.shape) == (datatype, x.shape)
        assert repr(y.tolist()) == repr(x.tolist())


@pytest.mark.parametrize("datatype", [name for name, row in DATATYPES.items() if row[2]])
def test_typed_contents_are_answered_raw(stub, datatype):
    _, dtype, field = DATATYPES[datatype]
    values = extremes(dtype)
    for x in values.reshape(2, 2), values[3:].reshape(()), values[:0]:
        contents = {field: x.ravel().tolist()}
        reply = stub.ModelInfer(request(f"echo-{datatype}", datatype, x.shape, None, contents))
        assert len(reply.raw_output_contents) == 1
        assert repr(triton.InferResult(reply).as_numpy("y").tolist()) == repr(x.tolist())


@pytest.mark.parametrize("mebibytes", [5, 64])
def test_large_tensors_go_both_ways_unary_and_streamed(oip, mebibytes):
    x = np.arange(mebibytes << 18, dtype=np.int32)
    assert np.array_equal(oip.infer("echo-INT32", inputs(x=x)).as_numpy("y"), x)
    stream = Stream(oip)
    stream.send("echo-INT32", x=x)
    stream.send("double", x=ONES)
    assert sorted(reply.as_numpy("y").flat[-1] for reply in stream.take(2)) == [2, x[-1]]


def test_a_reply_has_the_id_and_the_outputs_asked_for_in_their_order(oip, id_):
    def names(*wanted):
        outputs = [*map(triton.InferRequestedOutput, wanted)]
        given = inputs(x=ONES, rounds=SHORT)
        reply = oip.infer("slow", given, "1", outputs, "r1", **step(id_, True, True)).get_response()
        assert (reply.model_name, reply.model_version, reply.id) == ("slow", "1", "r1")
        return [output.name for output in reply.outputs]

    assert [names(), names("rows"), names("rows", "y")] == [["y", "rows"], ["rows"], ["rows", "y"]]


TWELVE = bytes(12)
TWICE = request("double", raw=[TWELVE, TWELVE])
TWICE.inputs.append(TWICE.inputs[0])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (request("double", raw=bytes(11)), "float32[1, 3] takes 12 bytes, but 11 were given"),
        (request("double"), "float32[1, 3] takes 3 elements, but 0 were given"),
        (request("double", raw=[TWELVE, TWELVE]), "2 raw_input_contents for 1 inputs"),
        (request("double", raw=TWELVE, contents={"fp32_contents": [1]}), "has both contents"),
        (request("double", contents={"fp64_contents": [1]}), "fp32_contents, not fp64_contents"),
        (request("double", "FP16", contents={"fp32_contents": [1]}), "goes in raw_input_contents"),
        (request("double", "INT8", [1], contents={"int_contents": [200]}), "200 out of bounds"),
        (request("double", "FLOAT", raw=TWELVE), "'FLOAT' is none of BOOL"),
        (request("double", shape=[-1, 3], raw=TWELVE), "non-negative integers, not (-1, 3)"),
        (request("double", shape=[2**40, 2**40], raw=TWELVE), "but 12 were given"),
        (request("double", shape=[0, 2**62, 2**62]), "malformed float32[0, "),
        (request("double", "BOOL", [1], b"\2"), "a bool must be the byte 0 or 1"),
        (request("double", "BYTES", [1], b"\5\0\0\0abc"), "the last element is cut short"),
        (request("double", "BYTES", [1], b"\0\0\0\0ab"), "the last element is cut short"),
        (request("double", "BYTES", [2], bytes(4)), "takes 2 elements, but 1 were given"),
        (request("double", "INT32", raw=TWELVE), "cannot take int32[1, 3] as 'x'"),
        (request("double", shape=[3], raw=TWELVE), "cannot take float32[3] as 'x'"),
        (pb.ModelInferRequest(model_name="double"), "lacks the input 'x'"),
        (TWICE, "input 'x' is given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_input_is_told_its_fault_and_what_the_model_expects(stub, message, cause):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(message)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in caught.value.details()
    assert caught.value.details().endswith("expects x: float32[n, 3]")


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"sequence_id": {"double_param": 7}}, "sequence_id takes a string_param or int64_param"),
        ({"sequence_start": {"bool_param": True}}, "need a sequence_id"),
        ({"sequence_id": {"int64_param": 0}, "sequence_end": {"bool_param": True}}, "other than 0"),
        ({"sequence_id": {"int64_param": 9}, "sequence_end": {"int64_param": 1}}, "a bool_param"),
        ({"sequence_id": {"string_param": "x" * 2000}}, "the sequence_id is too long"),
        ({"temperature": {"double_param": 0.5}}, "the parameter 'temperature' is not served"),
    ],
)
def test_a_parameter_is_never_silently_dropped(stub, parameters, cause):
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        stub.ModelInfer(request("double", raw=TWELVE, parameters=parameters))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_shared_memory_and_classification_are_refused(oip):
    shared = triton.InferInput("x", (1, 3), "FP32").set_shared_memory("region", 12)
    with refused("INVALID_ARGUMENT", "input 'x'.*shared_memory"):
        oip.infer("slow", [shared, *inputs(rounds=SHORT)])
    output = triton.InferRequestedOutput("y")
    output.set_shared_memory("region", 12)
    with refused("INVALID_ARGUMENT", "output 'y'.*shared_memory"):
        oip.infer("double", inputs(x=ONES), outputs=[output])
    with refused("INVALID_ARGUMENT", "output 'y'.*'classification'"):
        oip.infer("double", inputs(x=ONES), outputs=[triton.InferRequestedOutput("y", 2)])


def test_hints_for_scheduling_are_accepted(oip):
    result = oip.infer("double", inputs(x=ONES), priority=2, timeout=10**6)
    assert result.as_numpy("y").tolist() == [[2, 2, 2]]


def test_outputs_above_a_messages_limit_are_refused(oip):
    with refused("RESOURCE_EXHAUSTED", "the outputs take 257 MiB"):
        oip.infer("zeros", inputs(size=np.array([257 << 18])))


# Sequences


def test_a_sequence_keeps_state_from_its_start_to_its_end(oip, native, id_):
    assert [add(oip, id_, 1, start=True), add(oip, id_, 2)] == [1, 3]
    assert f"sequence/sum/{id_}" in session_ids(native)
    assert add(oip, id_, 4, end=True) == 7
    assert f"sequence/sum/{id_}" not in session_ids(native)
    with refused("INVALID_ARGUMENT", "needs sequence_start.*was ended"):
        add(oip, id_, 1)


def test_a_start_on_a_live_id_begins_again(oip, id_):
    assert [add(oip, id_, 5, start=True), add(oip, id_, 1, start=True)] == [5, 1]
    assert add(oip, id_, 1) == 2


def test_an_unknown_sequence_needs_a_start(oip, id_):
    with refused("INVALID_ARGUMENT", f"'{id_}' of model 'sum' is not under way"):
        add(oip, id_, 1)


def test_a_model_with_state_needs_a_sequence_or_the_state(oip):
    with refused("INVALID_ARGUMENT", "keeps state.*sequence_id"):
        oip.infer("sum", inputs(x=ONES))
    outputs = [triton.InferRequestedOutput("next_total")]
    result = oip.infer("sum", inputs(x=ONES, total=ONES * 4), outputs=outputs)
    assert result.as_numpy("next_total").tolist() == [[5, 5, 5]]


def test_ids_differ_by_model_and_between_numbers_and_texts(oip, native):
    keys = [("sum", 7), ("sum", "7"), ("sum", "#7"), ("other", 7), ("other", -7)]
    for amount, (model, sequence) in enumerate(keys):
        add(oip, sequence, amount, start=True, model=model)
    ids = ["sum/#7", "sum/7", "sum/##7", "other/#7", "other/#-7"]
    assert {f"sequence/{id_}" for id_ in ids} <= session_ids(native)
    totals = [add(oip, sequence, 10, end=True, model=model) for model, sequence in keys]
    assert totals == [10, 11, 12, 13, 14]


def test_a_sequence_is_a_session_to_read_write_and_fork(oip, native, id_):
    add(oip, id_, 2, start=True)
    s = native.session(f"sequence/sum/{id_}", create=False)
    assert s["sum/total"].numpy().tolist() == [[2, 2, 2]]
    with native.session(parent=s) as fork:
        s["sum/total"] = ONES * 10
        assert add(oip, id_, 1) == 11
        assert native.model("sum")(fork, x=ONES)["y"].numpy().tolist() == [[3, 3, 3]]


def test_the_command_line_sees_a_sequence_and_leaves_it_running(oip, server, id_):
    def printed(*arguments):
        return json.loads(run_tensord(*arguments, "--json", TENSORD_ADDRESS=server.address).stdout)

    add(oip, id_, 2, start=True)
    assert f"sequence/sum/{id_}" in [session["id"] for session in printed("sessions")]
    assert [x["name"] for x in printed("vars", f"sequence/sum/{id_}")] == ["sum/total"]
    assert add(oip, id_, 1) == 3


def test_an_idle_sequence_expires_and_a_later_call_is_told(oip, native, server, id_):
    session = f"sequence/sum/{id_}"
    add(oip, id_, 1, start=True)
    assert [info.ttl for info in native.sessions() if info.id == session] == [600]
    with server.connect() as other:
        other.session(session, create=False, ttl=0.05)
    wait_until(lambda: session not in session_ids(native))
    with refused("INVALID_ARGUMENT", "needs sequence_start.*expired after 0.05 s"):
        add(oip, id_, 1)


def test_a_failed_step_changes_nothing_even_if_it_was_the_end(oip, id_):
    def look_up(index, start=False, end=False, output="y"):
        outputs = [triton.InferRequestedOutput(output)]
        given = inputs(index=np.array([index]))
        return oip.infer("lookup", given, outputs=outputs, **step(id_, start, end)).as_numpy("y")

    look_up(0, start=True)
    with refused("INVALID_ARGUMENT", "out of data bounds"):
        look_up(9, end=True)
    with refused("INVALID_ARGUMENT", "has no output 'z'; it gives 'y'"):
        look_up(1, output="z")
    assert look_up(2).tolist() == [40]


@pytest.mark.parametrize("bad", [ONES.astype(np.int32), ONES.ravel()], ids=["dtype", "shape"])
def test_a_failed_start_leaves_no_sequence_to_go_on_with(oip, id_, bad):
    add(oip, id_, 5, start=True)
    with refused("INVALID_ARGUMENT", "cannot take"):
        oip.infer("sum", inputs(x=bad), **step(id_, start=True))
    with refused("INVALID_ARGUMENT", "needs sequence_start.*failed to start"):
        add(oip, id_, 1)


def test_a_sequence_never_takes_over_a_durable_session(oip, native, id_):
    with native.session(f"sequence/sum/{id_}") as s:
        s["kept"] = 1
        for start in True, False:
            with refused("FAILED_PRECONDITION", "has this sequence's id as its name"):
                add(oip, id_, 1, start)
        assert list(s) == ["kept"]


@pytest.mark.usefixtures("fresh_slow")
def test_a_step_whose_caller_gave_up_still_applies_once(oip, native, id_):
    given = inputs(x=ONES * 2, rounds=LONG)
    call = oip.async_infer("slow", given, lambda result, error: None, **step(id_, start=True))
    wait_until(lambda: f"sequence/slow/{id_}" in session_ids(native))
    call.cancel()
    result = oip.infer("slow", inputs(x=ONES, rounds=SHORT), **step(id_))
    assert result.as_numpy("y").tolist() == [[3, 3, 3]]


# Streams


@pytest.mark.usefixtures("fresh_slow")
def test_a_sequence_keeps_its_order_through_errors_ends_and_starts(oip, id_):
    stream = Stream(oip)
    stream.send("slow", step(id_, start=True), x=ONES, rounds=LONG)
    stream.send("slow", step(id_), x=ONES)
    stream.send("slow", step(id_, end=True), x=ONES * 2, rounds=SHORT)
    stream.send("slow", step(id_, start=True), x=ONES * 10, rounds=SHORT)
    stream.send("slow", step(id_, start=True), x=ONES * 20, rounds=SHORT)
    stream.send("slow", step(id_, end=True), x=ONES, rounds=SHORT)
    stream.send("slow", step(id_), x=ONES, rounds=SHORT)
    first, lacking, *rest, late = stream.totals(7)
    assert [first, *rest] == [1, 3, 10, 20, 21]
    assert "lacks the input 'rounds'" in lacking
    assert "was ended" in late


@pytest.mark.usefixtures("fresh_slow")
def test_other_requests_overtake_a_slow_one(oip, id_):
    stream = Stream(oip)
    stream.send("slow", step(id_, True, True), x=ONES * 9, rounds=LONG)
    stream.send("sum", step(id_, True, True), x=ONES)
    stream.send("double", x=ONES)
    *quick, slow = stream.totals(3)
    assert (sorted(quick), slow) == ([1, 2], 9)


@pytest.mark.usefixtures("fresh_slow")
def test_sequences_and_stateless_requests_on_a_stream_share_a_batch(oip, id_):
    stream = Stream(oip)
    stream.send("slow", step(id_, True, True), x=ONES * 100, rounds=LONG)
    for n in range(4):
        stream.send("slow", step(f"{id_}{n}", True, True), x=ONES * n, rounds=SHORT)
        stream.send("slow", x=ONES * n, total=ONES * 10, rounds=SHORT)
    _, *replies = stream.take(9)
    assert sorted(reply.as_numpy("y")[0, 0] for reply in replies) == [0, 1, 2, 3, 10, 11, 12, 13]
    assert [reply.as_numpy("rows")[0] for reply in replies] == [8] * 8


def test_a_failure_names_its_request_and_leaves_the_stream_open(channel):
    call = channel.stream_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        response_deserializer=pb.ModelStreamInferResponse.FromString,
    )
    requests = [request("nothing", id="a"), request("double", raw=ONES.tobytes(), id="b")]
    garbled, failed, served = call(iter([b"\xff", *(r.SerializeToString() for r in requests)]))
    assert garbled.error_message == "the message is not a valid ModelInferRequest"
    assert (failed.infer_response.id, failed.error_message[:17]) == ("a", "there is no model")
    assert (served.infer_response.id, served.error_message) == ("b", "")


@pytest.mark.usefixtures("fresh_slow")
def test_a_half_closed_stream_answers_all_that_it_was_sent(oip, id_):
    stream = Stream(oip)
    stream.send("slow", step(id_, start=True), x=ONES, rounds=LONG)
    for _ in range(1100):
        stream.send("slow", step(id_), x=ONES, rounds=SHORT)
    oip.stop_stream()
    assert stream.totals(1101) == list(range(1, 1102))


def test_a_reply_is_marked_final_for_a_client_that_asks(oip):
    stream = Stream(oip)
    stream.send("double", {"enable_empty_final_response": True}, x=ONES)
    assert stream.take(1)[0].get_response().parameters["triton_final_response"].bool_param


def test_a_client_that_does_not_read_holds_back_only_itself(server, oip):
    # All these outputs together are more than the server's memory.
    count, size = 150, 1 << 20
    message = pb.ModelInferRequest(model_name="zeros")
    message.inputs.add(name="size", datatype="INT64", shape=[1]).contents.int64_contents.append(
        size
    )
    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        replies = GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([message] * count))
        next(replies)
        for _ in range(50):
            assert oip.infer("zeros", inputs(size=np.array([size]))).as_numpy("y").size == size
        assert [reply.error_message for reply in replies] == [""] * (count - 1)


@pytest.mark.usefixtures("fresh_slow")
def test_a_cancelled_stream_leaves_its_sequences_to_other_calls(oip, native, id_):
    stream = Stream(oip)
    stream.send("slow", step(id_, start=True), x=ONES, rounds=LONG)
    wait_until(lambda: f"sequence/slow/{id_}" in session_ids(native))
    oip.stop_stream(cancel_requests=True)
    result = oip.infer("slow", inputs(x=ONES, rounds=SHORT), **step(id_, end=True))
    assert result.as_numpy("y").tolist() == [[2, 2, 2]]


def test_the_asyncio_client_works_unary_and_streamed(server, id_):
    async def steps():
        for n in range(3):
            yield {"model_name": "sum", "inputs": inputs(x=ONES), **step(id_, n == 0, n == 2)}

    async def main():
        async with triton_aio.InferenceServerClient(server.address) as client:
            calls = [client.infer("double", inputs(x=ONES * n)) for n in range(8)]
            streamed = [result async for result, _ in client.stream_infer(steps())]
            return [
                result.as_numpy("y")[0, 0] for result in await asyncio.gather(*calls) + streamed
            ]

    assert asyncio.run(main()) == [0, 2, 4, 6, 8, 10, 12, 14, 1, 2, 3]


def test_sigterm_answers_what_a_stream_has_brought_and_then_ends_it(tmp_path, models):
    with (
        Server(tmp_path, model=f"slow={models / 'slow.onnx'}") as server,
        triton.InferenceServerClient(server.address) as oip,
    ):
        stream = Stream(oip)
        stream.send("slow", step(1, start=True), x=ONES, rounds=LONG)
        stream.send("slow", step(1), x=ONES, rounds=SHORT)
        stream.send("nothing", x=ONES)
        assert "there is no model" in stream.totals(1)[0]
        assert server.stop() == 0
        assert stream.totals(3) == [1, 2, "the server is shutting down"]


# Published functions


def test_a_published_function_starts_each_sequence_from_its_parent(oip, native, id_):
    @td.function
    def tally(s: td.Session, x: td.Tensor):
        s["total"] += x
        return {"y": s["total"]}

    with native.session() as parent:
        parent["total"] = ONES * 100
        native.publish("tally", tally, ONES, parent=parent)
    assert oip.get_model_config("tally").config.HasField("sequence_batching")
    stream = Stream(oip)
    for start, end in (True, False), (False, True), (True, False):
        stream.send("tally", step(id_, start, end), x=ONES)
    assert stream.totals(3) == [101, 102, 101]


def test_a_complex_output_is_refused_and_the_others_can_be_asked_for(oip, native):
    native.publish("both", td.function(lambda x: {"same": x, "turned": x * 1j}), ONES)
    with refused("INVALID_ARGUMENT", "output 'turned' is complex64"):
        oip.infer("both", inputs(x=ONES))
    result = oip.infer("both", inputs(x=ONES), outputs=[triton.InferRequestedOutput("same")])
    assert result.as_numpy("same").tolist() == [[1, 1, 1]]


# The repository


def test_unloading_and_loading_show_in_the_index(oip, stub):
    def index():
        return {m.name: (m.state, m.reason) for m in oip.get_model_repository_index().models}

    oip.unload_model("spare")
    assert index()["spare"] == ("UNAVAILABLE", "unloaded")
    assert index()["broken"] == ("UNAVAILABLE", "broken.onnx is empty")
    ready = {m.name for m in stub.RepositoryIndex(pb.RepositoryIndexRequest(ready=True)).models}
    assert ready == index().keys() - {"spare", "broken"}
    with refused("NOT_FOUND", "'spare' is unloaded"):
        oip.infer("spare", inputs(x=ONES))
    oip.load_model("spare")
    assert index()["spare"] == ("READY", "")
    assert oip.infer("spare", inputs(x=ONES)).as_numpy("y").tolist() == [[3, 3, 3]]


@pytest.mark.usefixtures("fresh_slow")
def test_an_unload_fails_no_step_that_has_arrived(oip, id_):
    stream = Stream(oip)
    stream.send("slow", step(id_, start=True), x=ONES, rounds=LONG)
    stream.send("slow", step(id_, end=True), x=ONES, rounds=SHORT)
    stream.send("double", x=ONES * 0)
    assert stream.totals(1) == [0]
    oip.unload_model("slow")
    totals = stream.totals(2)
    oip.load_model("slow")
    assert totals == [1, 2]


def test_a_load_takes_no_config_file_or_path(oip, models):
    with refused("INVALID_ARGUMENT", "only a name, not 'config'"):
        oip.load_model("spare", config="{}")
    with refused("INVALID_ARGUMENT", "only a name"):
        oip.load_model("new", config="{}", files={"file:1/model.onnx": b"model"})
    with refused("NOT_FOUND", "has provided no model"):
        oip.load_model(str(models / "spare.onnx"))


def test_unloading_does_not_withdraw_a_published_function(oip, native):
    native.publish("negate", td.function(lambda x: -x), ONES)
    with refused("FAILED_PRECONDITION", "is a published function"):
        oip.unload_model("negate")
    assert oip.infer("negate", inputs(x=ONES)).as_numpy("output").tolist() == [[-1, -1, -1]]


# Tokens


def test_only_the_servers_health_needs_no_token(guarded):
    oip, _ = guarded
    assert (oip.is_server_live(), oip.is_server_ready()) == (True, True)
    about_a_model = oip.is_model_ready, oip.get_model_metadata, oip.get_model_config
    for call in *about_a_model, oip.load_model, oip.unload_model:
        with refused("UNAUTHENTICATED", "needs a token"):
            call("sum")
    for call in oip.get_server_metadata, oip.get_model_repository_index:
        with refused("UNAUTHENTICATED", "needs a token"):
            call()
    with refused("UNAUTHENTICATED", "not one that this server accepts"):
        oip.infer("double", inputs(x=ONES), headers={"authorization": "Bearer wrong"})
    assert Stream(oip).take(1)[0].status() == "StatusCode.UNAUTHENTICATED"
    oip.stop_stream()


def test_only_an_administrator_loads_and_unloads(guarded):
    oip, _ = guarded
    for change, is_ready_after in (oip.unload_model, False), (oip.load_model, True):
        with refused("PERMISSION_DENIED", "admin"):
            change("spare", headers=ANA)
        assert oip.is_model_ready("spare", headers=ANA) != is_ready_after
        change("spare", headers=ADMIN)
        assert oip.is_model_ready("spare", headers=ANA) == is_ready_after


def test_tenants_share_neither_sequences_nor_functions(guarded):
    oip, server = guarded
    add(oip, 7, 1, start=True, headers=ANA)
    with refused("INVALID_ARGUMENT", "not under way"):
        add(oip, 7, 1, headers=BO)
    stream = Stream(oip, BO)
    stream.send("sum", step(7, True, True), x=ONES * 50)
    assert stream.totals(1) == [50]
    oip.stop_stream()
    assert add(oip, 7, 1, headers=ANA) == 2

    with server.connect(token="ana") as ana:
        ana.publish("mine", td.function(lambda x: -x), ONES)
    assert [oip.is_model_ready("mine", headers=who) for who in (ANA, BO)] == [True, False]
    assert "mine" not in [m.name for m in oip.get_model_repository_index(headers=BO).models]
    with refused("NOT_FOUND", "no model 'mine'"):
        oip.infer("mine", inputs(x=ONES), headers=BO)


# A real model


@pytest.mark.slow
def test_minilm_gives_what_onnx_runtime_does(tmp_path):
    repository, file = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    sentences = ["A cat sleeps on the sofa.", "The kitten naps on a couch.", "Rates rose again."]
    # The tokenizer pads them to one length, with zeros.
    ids = np.array([tokenizer.encode(sentence).ids for sentence in sentences], np.int64)
    feed = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}
    (expected,) = onnxruntime.InferenceSession(hf_hub_download(repository, file)).run(None, feed)

    with (
        Server(tmp_path, model=f"minilm=hf://{repository}/{file}") as server,
        triton.InferenceServerClient(server.address) as oip,
    ):
        assert {port.name for port in oip.get_model_metadata("minilm").inputs} == feed.keys()
        hidden = oip.infer("minilm", inputs(**feed)).as_numpy("last_hidden_state")
        stream = Stream(oip)
        for row in range(len(sentences)):
            stream.send(
                "minilm", {"request_id": str(row)}, **{n: x[[row]] for n, x in feed.items()}
            )
        streamed = {r.get_response().id: r.as_numpy("last_hidden_state") for r in stream.take(3)}

    np.testing.assert_allclose(hidden, expected, atol=1e-5)
    np.testing.assert_allclose(np.concatenate([streamed[n] for n in "012"]), expected, atol=1e-5)
    pooled = (hidden * feed["attention_mask"][..., None]).sum(1)
    cat, kitten, rates = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
    assert cat @ kitten > 0.5 > cat @ rates
