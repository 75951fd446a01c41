"""`/metrics`, and the HTTP port under strain."""

import contextlib
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from raw import NOT_FOUND, Runtime, node, refused
from tritonclient.grpc import InferenceServerClient, InferenceServerException
from watching import Scrape

import tensord as td
from servers import Server, port_of, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord_server.rpc.probes import MAX_CONNECTIONS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    (folder / "tokens").write_text('a1 alice\nb1 b"o\\b\nroot operators admin\n')
    options = {"token_file": folder / "tokens", "max_memory": "256MiB", "max_sessions": 50}
    with Server(folder / "data", **options, max_tenant_memory="128MiB") as measured:
        yield measured
        assert "Traceback" not in measured.log


@pytest.fixture
def alice(server):
    with Runtime(server.address, "a1") as runtime:
        yield runtime


@pytest.fixture
def growth(server):
    """How much a series has grown during the test."""
    before = Scrape(server)
    return lambda name, **labels: Scrape(server)(name, **labels) - before(name, **labels)


def test_calls_are_counted_by_interface_action_and_code(server, alice, growth):
    with alice.session() as session, alice.stream() as stream:
        for _ in range(3):
            stream.ask(session, list_variables={})
        stream.ask(session, read_variable={"name": "unset"})
        with refused(NOT_FOUND, "unset"):
            session.read("unset")
        assert Scrape(server)("open_streams", interface="execute") == 1
    with InferenceServerClient(server.address) as triton, pytest.raises(InferenceServerException):
        triton.get_server_metadata()

    assert growth("calls_total", interface="execute", action="list_variables", code="OK") == 3
    for interface in ("execute", "unary"):
        labels = {"interface": interface, "action": "read_variable"}
        assert growth("calls_total", **labels, code="NOT_FOUND") == 1
    assert growth("calls_total", interface="inference", code="UNAUTHENTICATED") == 1
    assert growth("calls_total") == growth("call_seconds_count") == 8
    assert growth("call_seconds_bucket", le="+Inf") == 8
    assert growth("call_seconds_sum") > 0
    wait_until(lambda: Scrape(server)("open_streams") == 0)


def test_steps_compiles_and_commits_are_counted(server, growth):
    with server.connect(token="a1") as client:
        with client.session("counted", compile="strict") as s:
            s["x"] = np.zeros(7, np.float32)
            for _ in range(4):
                s["x"] += 1
        assert growth("step_seconds_count", tier="compiled") == 4
        assert growth("compiles_total") == growth("compile_seconds_count") == 1
        assert growth("cache_hits_total") == 3
        assert growth("cache_entries") == growth("sessions") == 1
        assert growth("commit_seconds_count") == growth("commit_size_count") >= 5
        client.delete_session("counted")


def test_work_that_waits_is_counted(server, alice, growth):
    cosines = [
        node("ones", shape=(1 << 19,)),
        *(node("cos", i) for i in range(10)),
        node("max", 10),
    ]
    with alice.session(compile="never") as session, alice.stream() as stream:
        slow = stream.command(session, run={"graph": pb.Graph(nodes=cosines, outputs=[11])})
        stream.send(slow, *(stream.command(session, list_variables={}) for _ in range(5)))
        assert [stream.receive().error.code for _ in range(6)] == [0] * 6
    assert growth("queue_seconds_count", queue="session") == 5
    assert Scrape(server)("queued") == Scrape(server)("backlog") == 0


def test_only_an_administrator_sees_tenants(server, growth):
    with server.connect(token="b1") as client, client.session(compile="never") as s:
        s["x"] = np.ones(1 << 20, np.float32)
        with pytest.raises(td.ResourceExhaustedError):
            s["y"] = td.ones((1 << 26,), dtype=td.float32) + s["x"][0]
        full, public = Scrape(server, "root"), Scrape(server)
        assert full("tenant_memory_bytes", tenant='b"o\\b') == pytest.approx(4 << 20, rel=0.05)
        assert full("tenant_refusals_total", tenant='b"o\\b') == growth("refusals_total") == 1
        assert public("largest_tenant_memory_bytes") == pytest.approx(4 << 20, rel=0.05)
        assert public("memory_bytes") >= 4 << 20
    assert (public("memory_limit_bytes"), public("tenant_memory_limit_bytes")) == (2**28, 2**27)
    for token in (None, "a1", "wrong"):
        assert "tenant=" not in Scrape(server, token).text


def test_nothing_that_a_client_chose_becomes_a_label(server, alice):
    with alice.session(name="chosen") as session:
        for attempt in (
            lambda: session.run_op("chosen"),
            lambda: session.read("chosen"),
            lambda: alice.call("Run", model="chosen"),
            lambda: alice.channel.unary_unary("/tensord.v1.Runtime/chosen")(b""),
        ):
            with pytest.raises(grpc.RpcError):
                attempt()
        assert "chosen" not in Scrape(server, "root").text


def test_the_manual_lists_every_metric_and_the_alerts_use_no_other(server):
    families = {f.name for f in Scrape(server, "root").families if f.name.startswith("tensord_")}

    def named_in(text):
        return {
            re.sub("_(total|bucket|count|sum)$", "", n) for n in re.findall(r"tensord_\w+", text)
        }

    assert named_in((ROOT / "docs/operations.md").read_text()) - {"tensord_server"} == families
    assert named_in((ROOT / "deploy/alerts.yaml").read_text()) <= families


def test_idle_connections_are_bounded_and_keep_no_probe_out(server):
    threads = Scrape(server)("threads")
    address = "127.0.0.1", port_of(server.http_address)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(120)]
        assert server.probe("/readyz") == 200
        idle[0].setblocking(False)
        assert idle[0].recv(1) == b""
        wait_until(lambda: Scrape(server)("threads") <= threads + MAX_CONNECTIONS)


def test_endless_headers_are_not_read(server):
    with socket.create_connection(("127.0.0.1", port_of(server.http_address))) as connection:
        connection.sendall(b"GET /healthz HTTP/1.0\r\n" + b"a: " + b"b" * (32 << 10))
        assert connection.recv(12) == b"HTTP/1.0 200"


def test_many_scrapes_at_once_are_served_or_refused(server):
    with ThreadPoolExecutor(16) as pool:
        statuses = set(pool.map(server.probe, ["/metrics"] * 32))
    assert {200} <= statuses <= {200, 503}
    assert Scrape(server)("ready") == 1
