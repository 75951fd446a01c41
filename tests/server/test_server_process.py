"""Where the server listens, how it is configured, and how it stops."""

import ipaddress
import json
import os
import shutil
import subprocess

import grpc
import numpy as np
import psutil
import pytest
from raw import EXHAUSTED, Runtime, node, packed, refused, unpacked

from servers import (
    PATIENCE_SECONDS,
    TENSORD,
    Server,
    environment,
    flags,
    port_of,
    refusal,
    run_tensord,
    wait_until,
)
from tensord.v1 import runtime_pb2 as pb
from tensord_server.cli import machine

AS_PROCESS_1 = "unshare", "--map-root-user", "--pid", "--kill-child"


def test_it_listens_on_loopback_alone_by_default(server):
    sockets = psutil.Process(server.process.pid).net_connections("tcp")
    listening = [s.laddr for s in sockets if s.status == psutil.CONN_LISTEN]
    assert {a.port for a in listening} == {port_of(server.address), port_of(server.http_address)}
    for address in listening:
        assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


# These use a port that is taken, so that no test ever opens a server to the network.
@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_it_refuses_other_addresses_without_tokens(tmp_path, taken_port, host):
    message = refusal(tmp_path, host=host, port=taken_port)
    assert f"other machines could reach {host}; give --token-file, or --no-auth" in message


@pytest.mark.parametrize("option", ["token_file", "no_auth"])
def test_it_tries_other_addresses_when_told_who_may_call(tmp_path, taken_port, option):
    (tokens := tmp_path / "tokens").write_text("sesame")
    consent = {option: tokens if option == "token_file" else True}
    message = refusal(tmp_path, host="0.0.0.0", port=taken_port, **consent)
    assert f"cannot listen on 0.0.0.0:{taken_port}" in message


def test_a_second_server_cannot_share_a_data_folder(server):
    data = server.options["data"]
    assert f"the data folder {data} is in use by another server" in refusal(data)


def test_a_second_server_cannot_share_a_port(server, tmp_path):
    message = refusal(tmp_path, port=port_of(server.address))
    assert f"cannot listen on {server.address}: it is in use" in message
    message = refusal(tmp_path, http_port=port_of(server.http_address))
    assert f"cannot listen on {server.http_address}" in message


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("small")


@pytest.fixture(scope="module")
def small(folder):
    """A server with low limits. Its unix socket lets the port be unset, yet not the default."""
    variables = {
        "TENSORD_HOST": f"unix:{folder}/socket",
        "TENSORD_DATA": str(folder),
        "TENSORD_MAX_MEMORY": "2MiB",
        "TENSORD_MAX_SESSIONS": "1",  # The command line overrides it.
        "TENSORD_PORT": "tcp://127.0.0.1:7470",  # As Kubernetes sets it. It must be ignored.
    }
    with Server(None, env=variables, port=None, max_sessions=2) as server:
        yield server


def test_variables_set_the_options(small, folder):
    assert small.address == f"unix:{folder}/socket"
    assert (folder / "compiled").is_dir()
    with (
        Runtime(small.address) as runtime,
        runtime.session() as session,
        refused(EXHAUSTED, "the server's 2 MiB"),
    ):
        session.assign("x", packed(np.zeros(3 << 20, np.uint8)))


def test_at_the_limit_only_new_sessions_are_refused(small):
    with Runtime(small.address) as runtime, runtime.session(name="kept") as named:
        scratch = runtime.session()
        with refused(EXHAUSTED, "limit of 2 sessions"):
            runtime.session()
        assert runtime.session(name="kept").id == named.id
        scratch.call("CloseSession")
        with runtime.session() as newest:
            assert runtime.session_ids() == [named.id, newest.id]


def test_a_unix_socket_serves_and_cannot_be_taken_over(small, tmp_path):
    with small.connect() as client, client.session() as s:
        assert int(s.run("add", np.int8(1), np.int8(2))) == 3
    assert run_tensord("health", TENSORD_HOST=small.address).stdout == "SERVING\n"
    assert f"cannot listen on {small.address}" in refusal(tmp_path, host=small.address)


@pytest.mark.parametrize(
    ("option", "setting"), [("max_memory", "lots"), ("max_memory", "0"), ("port", 65536)]
)
def test_a_bad_option_is_named(tmp_path, option, setting):
    assert option.replace("_", "-") in refusal(tmp_path, **{option: setting})


@pytest.mark.parametrize("mistake", ["host", "token_file", "tls_cert", "port"])
def test_a_mistake_is_refused_before_jax_loads(tmp_path, taken_port, mistake):
    (empty := tmp_path / "empty").touch()
    wrong = {"host": "0.0.0.0", "token_file": empty, "tls_cert": empty, "port": taken_port}
    options = flags({"data": tmp_path, "port": taken_port, mistake: wrong[mistake]})
    *imports, last = run_tensord("serve", *options, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    assert last.startswith("tensord: ")
    assert {line.rpartition("|")[2].strip() for line in imports} & {"grpc", "jax"} == {"grpc"}


def test_a_data_folder_that_cannot_be_made_is_named(tmp_path):
    (file := tmp_path / "file").touch()
    assert str(file) in refusal(file)


@pytest.mark.parametrize(
    "launcher",
    [(), pytest.param(AS_PROCESS_1, marks=pytest.mark.slow)],
    ids=["as a child", "as process 1"],
)
def test_sigterm_drops_readiness_and_lets_the_step_finish(tmp_path, launcher):
    if launcher and (not shutil.which("unshare") or subprocess.call([*launcher, "true"])):
        pytest.skip("this system allows no namespaces")
    # Seconds of work, which ends at the fixed point of the cosine.
    cosines = [node("cos", i) for i in range(100)]
    graph = pb.Graph(nodes=[node("ones", shape=(1 << 20,)), *cosines, node("max", 100)])
    graph.outputs.append(101)
    with (
        Server(tmp_path, command=(*launcher, *TENSORD)) as server,
        Runtime(server.address) as runtime,
        runtime.stream() as idle,
        runtime.stream() as busy,
    ):
        step = busy.command(runtime.session(compile="never"), run={"graph": graph})
        busy.send(step, pb.Command(sequence=2))
        assert busy.receive().sequence == 2  # So the step before it has been accepted.
        process = psutil.Process(server.process.pid)
        (process.children()[0] if launcher else process).terminate()
        wait_until(lambda: server.probe("/readyz") == 503)
        assert server.probe("/healthz") == 200
        with refused(grpc.StatusCode.UNAVAILABLE, "shutting down"):
            idle.receive()
        assert unpacked(busy.receive().run.outputs[0]) == pytest.approx(0.7390851332)
        assert server.wait() == 0
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_sigterm_ends_a_start_that_hangs(tmp_path):
    os.mkfifo(tokens := tmp_path / "tokens")
    command = [*TENSORD, "serve", *flags(Server(tmp_path, token_file=tokens).options)]
    # Opening the pipe returns once the server waits to read it.
    with subprocess.Popen(command, env=environment()) as process, tokens.open("w"):
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0


def test_the_cache_command_lists_what_was_compiled(server, runtime):
    with runtime.session(compile="strict") as session:
        session.run_op("sinh", packed(np.zeros(41, np.float32)))
    latest, *_ = json.loads(run_tensord("cache", "--json", "--address", server.address).stdout)
    assert (latest["program"], latest["tier"]) == ("sinh", "compiled")
    assert latest["signature"] in run_tensord("cache", TENSORD_ADDRESS=server.address).stdout


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 << 30), ("512Mi", 512 << 20), ("1.5 GB", 1_500_000_000), ("4096", 4096)],
)
def test_sizes_are_binary_or_decimal(text, size):
    assert machine.parse_size(text) == size


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000\n", "memory.max": "1048576\n"},
        {
            "cpu/cpu.cfs_quota_us": "50000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "memory/memory.limit_in_bytes": "1048576\n",
        },
    ],
    ids=["cgroup2", "cgroup1"],
)
def test_a_containers_limits_count(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (machine.cpus(tmp_path), machine.memory(tmp_path)) == (1, 1 << 20)


def test_a_container_without_limits_has_the_whole_machine(tmp_path):
    whole = machine.cpus(tmp_path), psutil.virtual_memory().total
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("-1\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert (machine.cpus(tmp_path), machine.memory(tmp_path)) == whole
