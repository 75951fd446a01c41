"""What stays right while the server is busy."""

import contextlib
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import onnx.parser
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from raw import NOT_FOUND, Runtime, floats, node, refused
from watching import Scrape

from servers import Server, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub
from tensord_server.cli import machine

# Far less than the steps take. The benchmark has the target of one second.
PROMPT_SECONDS = 5


def cosines(count):
    """A step that takes about a second for each hundred, and then writes `late`."""
    nodes = [node("ones", shape=(1 << 20,)), *(node("cos", i) for i in range(count))]
    return pb.Graph(
        nodes=[*nodes, node("max", count), node("assign_variable", count + 1, name="late")]
    )


def test_a_cancelled_step_of_an_expired_session_reaches_no_later_session(server, runtime):
    doomed = runtime.session(ttl_seconds=0.2, compile="never")
    step = RuntimeStub(runtime.channel).Run.future(
        pb.RunRequest(session=doomed.id, graph=cosines(30))
    )
    wait_until(lambda: Scrape(server)("backlog") or step.done())
    step.cancel()
    wait_until(lambda: doomed.id not in runtime.session_ids())
    with runtime.session() as first, runtime.session() as second:
        first.assign("x", floats(1))
        second.assign("x", floats(2))
        assert (first.contents(), second.contents()) == ({"x": floats(1)}, {"x": floats(2)})
    with refused(NOT_FOUND, "expired"):
        doomed.read("late")


@pytest.mark.slow
def test_health_answers_with_every_worker_busy_100_streams_open_and_a_model_loading(tmp_path):
    (models := tmp_path / "models").mkdir()
    with (
        Server(tmp_path / "data", models=models) as server,
        Runtime(server.address) as runtime,
        ThreadPoolExecutor(1) as pool,
        contextlib.ExitStack() as stack,
    ):
        streams = [stack.enter_context(runtime.stream()) for _ in range(100)]
        for stream in streams[: machine.cpus() + 6]:
            session = runtime.session(compile="never")
            stream.send(stream.command(session, run={"graph": cosines(2000)}))
        wait_until(lambda: Scrape(server)("queued", queue="worker"))
        graph = """
            heavy (float[n, 3] x) => (float[n, 4000000] y)
            <int64[2] shape = {3, 4000000}, float[3, 1] column = {1, 1, 1}> {
                wide = Expand(column, shape)
                y = MatMul(x, wide)
            }"""
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
        onnx.save(model, models / "heavy.onnx")
        loads = [pool.submit(runtime.call, "LoadModel", name="heavy") for _ in range(3)]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        checks = 0
        while not loads[-1].done():
            with grpc.insecure_channel(server.address) as channel:
                check = health_pb2_grpc.HealthStub(channel).Check
                answer = check(health_pb2.HealthCheckRequest(), timeout=PROMPT_SECONDS)
            assert answer.status == health_pb2.HealthCheckResponse.SERVING
            with direct.open(f"http://{server.http_address}/readyz", timeout=PROMPT_SECONDS):
                checks += 1
        assert checks
        assert [load.exception() for load in loads] == [None] * 3
        assert Scrape(server)("queued", queue="worker")


@pytest.mark.slow
def test_a_flood_of_quick_unary_calls_does_not_keep_out_other_methods(tmp_path):
    with (
        Server(tmp_path) as server,
        Runtime(server.address) as flooder,
        grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as other,
    ):
        s, run = flooder.session(compile="never"), RuntimeStub(flooder.channel).Run
        nodes = [node("ones", shape=(30_000,)), node("cos", 0), node("max", 1)]
        request = pb.RunRequest(session=s.id, graph=pb.Graph(nodes=nodes, outputs=[2]))
        run(request)
        calls = [run.future(request) for _ in range(2000)]
        for _ in range(10):
            RuntimeStub(other).ListSessions(pb.ListSessionsRequest())
        assert sum(not call.done() for call in calls) > 100


@pytest.mark.slow
def test_a_flood_of_unary_calls_to_one_session_meets_the_backlog_s_limit(tmp_path):
    with Server(tmp_path, max_queued=100) as server, Runtime(server.address) as runtime:
        s, run = runtime.session(compile="never"), RuntimeStub(runtime.channel).Run
        nodes = [node("ones", shape=(300_000,)), node("cos", 0), node("max", 1)]
        request = pb.RunRequest(session=s.id, graph=pb.Graph(nodes=nodes, outputs=[2]))
        # Long enough for the session to count as alone.
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            run(request)
        codes = {call.code() for call in [run.future(request) for _ in range(400)]}
        assert codes == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}


@pytest.mark.slow
def test_a_health_watch_is_told_of_the_shutdown_and_does_not_hold_it_up(tmp_path):
    with Server(tmp_path) as server, grpc.insecure_channel(server.address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert server.stop() == 0
        # A watch that was cut off at the limit would end with an error.
        assert [x.status for x in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
