"""Health checks and reflection."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from servers import port_of, run_tensord

STATUS = health_pb2.HealthCheckResponse


@pytest.mark.parametrize("service", ["", "tensord.v1.Runtime"])
def test_the_health_service_says_serving(runtime, service):
    request = health_pb2.HealthCheckRequest(service=service)
    assert health_pb2_grpc.HealthStub(runtime.channel).Check(request).status == STATUS.SERVING


def test_reflection_describes_the_services(runtime):
    database = ProtoReflectionDescriptorDatabase(runtime.channel)
    assert {"tensord.v1.Runtime", "grpc.health.v1.Health"} <= set(database.get_services())
    run = DescriptorPool(database).FindServiceByName("tensord.v1.Runtime").methods_by_name["Run"]
    assert run.input_type.fields_by_name["graph"].message_type.full_name == "tensord.v1.Graph"


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize(
    ("path", "status"), [("/healthz", 200), ("/readyz", 200), ("/readyz?verbose", 200), ("/", 404)]
)
def test_the_http_probes_answer(server, method, path, status):
    assert server.probe(path, method) == status


def test_the_command_exits_with_0_and_loads_neither_numpy_nor_jax(server):
    result = run_tensord("health", server.address, PYTHONPROFILEIMPORTTIME="1")
    assert (result.returncode, result.stdout) == (0, "SERVING\n")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"grpc", "numpy", "jax"} == {"grpc"}


def test_the_command_finds_the_server_by_the_variables_that_started_it(server):
    port = str(port_of(server.address))
    assert run_tensord("health", TENSORD_HOST="0.0.0.0", TENSORD_PORT=port).stdout == "SERVING\n"


def test_the_command_reaches_its_own_server_past_a_proxy(server, deaf_address):
    port = str(port_of(server.address))
    result = run_tensord("health", TENSORD_PORT=port, grpc_proxy=f"http://{deaf_address}")
    assert result.stdout == "SERVING\n"


def test_the_command_exits_with_1_if_nothing_listens(deaf_address):
    result = run_tensord("health", TENSORD_ADDRESS=deaf_address)
    assert result.returncode == 1
    assert f"tensord: cannot reach {deaf_address}" in result.stderr


def test_the_command_exits_with_1_if_nothing_answers(taken_port):
    result = run_tensord("health", f"127.0.0.1:{taken_port}", "--timeout=0.1")
    assert result.returncode == 1
    assert "Deadline Exceeded" in result.stderr


def test_the_command_exits_with_1_if_the_server_is_not_serving():
    checks = health.HealthServicer()
    checks.set("", STATUS.NOT_SERVING)
    stopping = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(checks, stopping)
    port = stopping.add_insecure_port("127.0.0.1:0")
    stopping.start()
    try:
        result = run_tensord("health", f"127.0.0.1:{port}")
    finally:
        stopping.stop(None)
    assert (result.returncode, result.stdout) == (1, "NOT_SERVING\n")
