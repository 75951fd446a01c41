"""What tensord adds to gRPC's own round trip."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import grpc
import numpy as np
import tritonclient.grpc as triton

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.echo import COMPUTED
from benchmarks.contenders.tensord import stateful
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, ratio
from benchmarks.interfaces import array
from benchmarks.workloads import WORKLOADS
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub
from tensord_server.rpc.inference.v1 import inference_pb2

UNARY_TARGET = Target("at most", 1.2)


@contextmanager
def published(client: td.Client, workload: str, name: str) -> Iterator[grpc.Channel]:
    work = WORKLOADS[workload]
    step = stateful(work)
    with client.session() as parent:
        parent.update(work.initial_state())
        client.publish(name, td.function(lambda s, x: step(s, x)), parent, *work.inputs())
    with grpc.insecure_channel(client.address) as channel:
        yield channel


@contextmanager
def unary_run(client: td.Client, workload: str, token: str = "") -> Iterator[Call]:
    (x,), name = WORKLOADS[workload].inputs(), f"run-{workload}"
    metadata = [("authorization", f"Bearer {token}")] if token else None
    with published(client, workload, name) as channel, client.session() as s:
        run, request = RuntimeStub(channel).Run, pb.RunRequest(session=s.id)
        request.model, tensor = name, request.named_inputs["x"].value.tensor
        tensor.dtype, tensor.shape[:] = "float32", x.shape

        def call() -> np.ndarray:
            tensor.data = x.tobytes()
            return array(run(request, metadata=metadata).named_outputs["output"])

        yield call


@contextmanager
def model_infer(client: td.Client, workload: str) -> Iterator[Call]:
    """Through generated messages, so that the time is the server's and not a client library's."""
    (x,), name = WORKLOADS[workload].inputs(), f"infer-{workload}"
    request = inference_pb2.ModelInferRequest(
        model_name=name,
        inputs=[{"name": "x", "datatype": "FP32", "shape": x.shape}],
        parameters={"sequence_id": {"int64_param": 1}, "sequence_start": {"bool_param": True}},
    )
    with published(client, workload, name) as channel:
        infer = channel.unary_unary(
            "/inference.GRPCInferenceService/ModelInfer",
            inference_pb2.ModelInferRequest.SerializeToString,
            inference_pb2.ModelInferResponse.FromString,
        )

        def call() -> np.ndarray:
            request.raw_input_contents[:] = [x.tobytes()]
            reply = infer(request)
            request.parameters["sequence_start"].bool_param = False
            return np.frombuffer(reply.raw_output_contents[0], np.float32)

        yield call


@contextmanager
def through_tritonclient(client: td.Client, workload: str) -> Iterator[Call]:
    (x,), name = WORKLOADS[workload].inputs(), f"tritonclient-{workload}"
    port, is_new = triton.InferInput("x", x.shape, "FP32"), True
    with published(client, workload, name), triton.InferenceServerClient(client.address) as oip:

        def call() -> np.ndarray:
            nonlocal is_new
            inputs = [port.set_data_from_numpy(x)]
            reply, is_new = oip.infer(name, inputs, sequence_id=1, sequence_start=is_new), False
            return reply.as_numpy("output")

        yield call


def unary(bench: Bench, workload: str) -> Iterator[Result]:
    floor = "an echo that computes"
    case = partial(Case, "tensord", workload=workload)
    cases = {
        "`Run`": case(unary_run),
        "`ModelInfer`": case(model_infer),
        "`ModelInfer` by tritonclient": case(through_tritonclient),
        floor: Case("echo", "unary", workload=workload),
    }
    times = bench.time(cases, WORKLOADS[workload].expected())
    yield ratio(times, "`Run`", floor, UNARY_TARGET)
    yield ratio(times, "`ModelInfer`", floor, UNARY_TARGET)
    yield ratio(times, "`ModelInfer` by tritonclient", floor)


def stream(bench: Bench) -> Iterator[Result]:
    cases = {
        "A tiny call over gRPC": Case("tensord", "function", workload="counter", shortcut=False),
        "a bare echo": Case("echo", "stream"),
    }
    yield ratio(bench.time(cases), *cases, Target("at most", 1.35))


ROWS = {
    "stream": stream,
    **{f"unary-{name}": partial(unary, workload=name) for name in COMPUTED},
}
