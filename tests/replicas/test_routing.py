"""Clients behind HAProxy, with the shipped configuration."""

import json
import threading
import zlib

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import trustme

import tensord as td
from cluster import Cluster
from servers import run_tensord, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

pytestmark = pytest.mark.replicas

WEIGHTS = np.arange(500_000.0)


@td.function
def tally(s, x):
    s["total"] += x
    return s["total"]


def test_300_sessions_spread_evenly_on_few_threads(cluster, client):
    before = threading.active_count()
    ids = {client.session(f"user {number}").id for number in range(300)}
    shares = [len(held & ids) for held in cluster.holdings()]
    assert sum(shares) == 300
    assert all(70 <= share <= 130 for share in shares), shares
    wait_until(lambda: threading.active_count() < before + 30)


def test_scratch_sessions_spread_and_their_forks_follow_them(cluster, client):
    parents = [client.session() for _ in range(60)]
    forks = [client.session(parent=parent) for parent in parents]
    for held in cluster.holdings():
        assert any(parent.id in held for parent in parents)
        assert [s.id in held for s in forks] == [s.id in held for s in parents]
    assert [info.id for info in client.sessions()] == [s.id for s in parents + forks]


def test_forks_of_durable_weights_spread_and_share_one_copy(cluster, client):
    weights = client.session("weights")
    weights["w"] = WEIGHTS
    sent = client.bytes_transferred
    users = [client.session(f"user {n}" if n % 2 else None, parent=weights) for n in range(40)]
    for user in users:
        user["again"] = weights["w"]
        assert float(td.sum(user["w"] + user["again"])) == 2 * WEIGHTS.sum()
    assert client.bytes_transferred == sent
    for replica in cluster.replicas:
        with replica.connect() as direct:
            assert direct.stats().variable_bytes == WEIGHTS.nbytes


def test_a_scratch_session_can_be_forked_lent_published_and_saved(cluster, client, tmp_path):
    source = client.session()
    source.update(w=WEIGHTS, total=np.int64(10))
    model = client.publish("tally", tally, np.int64(1), parent=source)
    source.save(tmp_path / "saved.safetensors")
    for number in range(8):
        fork, copy = client.session(f"fork {number}", parent=source), client.session()
        copy.update(source)
        assert [float(td.sum(s["w"])) for s in (fork, copy)] == [WEIGHTS.sum()] * 2
        assert int(model(client.session(), x=number)["output"]) == 10 + number
    with cluster.connect() as other:
        assert int(other.session(source.id)["total"]) == 10
        other.delete_session(source.id)
    with pytest.raises(td.NotFoundError, match="was deleted"):
        source["w"].numpy()


def test_listings_are_the_same_everywhere(cluster, client):
    sessions = [client.session(f"user {number}") for number in range(12)]
    for number, s in enumerate(sessions):
        s["v"] = np.zeros(number)
    client.delete_session("user 0")
    client.delete_session(sessions[1].id)
    listed = client.sessions()
    assert [(i.name, i.variable_bytes) for i in listed] == [
        (f"user {n}", 8 * n) for n in range(2, 12)
    ]
    for replica in cluster.replicas:
        with replica.connect() as direct:
            assert direct.sessions() == listed


def test_the_command_line_works_through_the_proxy(cluster, client, tmp_path):
    def tensord(*arguments):
        result = run_tensord(*arguments, TENSORD_ADDRESS=cluster.address)
        assert result.returncode == 0, result.stderr
        return result.stdout

    client.session("first")["w"] = WEIGHTS
    tensord("export", "first", tmp_path / "w.safetensors")
    tensord("import", "second", tmp_path / "w.safetensors")
    assert [row["name"] for row in json.loads(tensord("sessions", "--json"))] == ["first", "second"]
    np.testing.assert_array_equal(client.session("second")["w"].numpy(), WEIGHTS)


def test_unary_clients_route_as_the_manual_says(cluster, client):
    with grpc.insecure_channel(cluster.address) as channel:
        runtime = RuntimeStub(channel)
        for number in range(8):
            named = client.session(name := f"user {number}")
            route = [("tensord-route", f"n{zlib.crc32(name.encode()) % 1024}")]
            runtime.ListVariables(pb.ListVariablesRequest(session=name), metadata=route)
            assert cluster.home_of(named)

            key = f"mine-{number}"
            route = [("tensord-route", key)]
            id_ = runtime.CreateSession(pb.CreateSessionRequest(route=key), metadata=route).session
            client.session(id_)["x"] = 1
            listed = runtime.ListVariables(pb.ListVariablesRequest(session=id_), metadata=route)
            assert [variable.name for variable in listed.variables] == ["x"]
        with pytest.raises(grpc.RpcError, match="a route is 1 to 64"):
            runtime.CreateSession(pb.CreateSessionRequest(route="no spaces"))


def test_a_header_keeps_an_inference_sequence_on_one_replica(cluster, client):
    parent = client.session("parent")
    parent["total"] = np.zeros(1, np.int64)
    client.publish("tally", tally, np.ones(1, np.int64), parent=parent)
    x = triton.InferInput("x", [1], "INT64").set_data_from_numpy(np.ones(1, np.int64))
    with triton.InferenceServerClient(cluster.address) as inference:
        for step in range(3):
            for sequence in range(1, 9):
                result = inference.infer(
                    "tally",
                    [x],
                    sequence_id=sequence,
                    sequence_start=step == 0,
                    sequence_end=step == 2,
                    headers={"tensord-route": f"sequence-{sequence}"},
                )
                assert result.as_numpy("output").tolist() == [step + 1]


def test_the_proxy_serves_tls_and_tenants_stay_apart(postgres, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.254").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "proxy.pem"
    )
    (tmp_path / "tokens").write_text("ana-token ana\nbo-token bo\n")
    options = {"proxy_env": {"TENSORD_PROXY_CERT": tmp_path / "proxy.pem"}}
    with (
        Cluster(postgres.new_database(), 1, token_file=tmp_path / "tokens", **options) as cluster,
        cluster.connect(ca_file=tmp_path / "ca.pem", token="ana-token") as ana,
        cluster.connect(ca_file=tmp_path / "ca.pem", token="bo-token") as bo,
    ):
        hers = ana.session("same name")
        hers["secret"] = 1
        with pytest.raises(td.NotFoundError):
            bo.session(hers.id, create=False)
        assert list(bo.session("same name")) == []
        assert len(bo.sessions()) == 1
