"""Tokens and certificates that change while the server runs."""

import queue
import signal
from pathlib import Path

import grpc
import pytest
import trustme
from raw import Runtime, refused
from watching import Scrape

import tensord as td
from servers import Server, wait_until
from tensord_server.rpc.auth import Caller, parse_tokens

UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED
FIRST = "stays alice\ngoes alice\nmoves alice\nfalls alice admin\n"


class Secret:
    """A folder that changes as Kubernetes changes it: a symlink above the files is swapped."""

    def __init__(self, folder):
        self.folder, self._versions = folder, 0

    def write(self, **files):
        self._versions += 1
        (version := self.folder / f"..{self._versions}").mkdir()
        for name, content in files.items():
            (version / name).write_bytes(content)
            if not (self.folder / name).is_symlink():
                (self.folder / name).symlink_to(f"..data/{name}")
        (self.folder / "..next").symlink_to(version.name)
        (self.folder / "..next").replace(self.folder / "..data")


@pytest.fixture(scope="module")
def secret(tmp_path_factory):
    return Secret(tmp_path_factory.mktemp("secret"))


@pytest.fixture(scope="module")
def running(tmp_path_factory, secret):
    secret.write(tokens=FIRST.encode())
    with Server(tmp_path_factory.mktemp("data"), token_file=secret.folder / "tokens") as server:
        yield server


@pytest.fixture
def server(running, secret):
    secret.write(tokens=FIRST.encode())
    hang_up(running)
    return running


def hang_up(server):
    """Sends SIGHUP, and returns the line that the server logs for it."""
    before = len(server.log)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log[before:].endswith("\n"))
    return server.log[before:]


def accepts(server, token):
    with Runtime(server.address, token) as runtime:
        try:
            return runtime.call("ListSessions") is not None
        except grpc.RpcError as error:
            if error.code() != UNAUTHENTICATED:
                raise
            return False


def test_a_changed_file_is_noticed(server, secret):
    secret.write(tokens=b"new bob\nstays alice\n")
    wait_until(lambda: accepts(server, "new"))
    assert (accepts(server, "stays"), accepts(server, "goes")) == (True, False)


def test_open_streams_end_with_their_token(server, secret):
    runtimes = [Runtime(server.address, token) for token in ("stays", "goes", "moves", "falls")]
    stays, goes, moves, falls = (runtime.stream() for runtime in runtimes)
    requests = queue.SimpleQueue()
    infer = runtimes[1].channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    inference = infer(iter(requests.get, None), metadata=[("authorization", "Bearer goes")])
    requests.put(b"")
    next(inference)
    with runtimes[0], runtimes[1], runtimes[2], runtimes[3], stays, goes, moves, falls:
        secret.write(tokens=b"stays alice\nmoves bob\nfalls alice\n")
        assert "reloaded the tokens" in hang_up(server)
        for responses in (goes.responses, moves.responses, inference):
            with refused(UNAUTHENTICATED, "revoked"):
                next(responses)
        with refused(grpc.StatusCode.UNAVAILABLE, "rights have changed"):
            falls.receive()
        with runtimes[0].session() as session:
            assert not stays.ask(session, list_variables={}).HasField("error")
    requests.put(None)


def test_the_client_is_told_of_a_revocation_and_outlives_a_change_of_rights(server, secret):
    with server.connect(token="goes") as revoked, server.connect(token="falls") as demoted:
        kept = demoted.session()
        kept["x"] = 5
        secret.write(tokens=b"falls alice\n")
        hang_up(server)
        with pytest.raises(td.UnauthenticatedError):
            revoked.sessions()
        assert int(kept["x"]) == 5
        with pytest.raises(td.PermissionDeniedError):
            demoted.load_model("any")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokens": b""}, "holds no token"),
        ({"tokens": b"stays alice\ngo"}, "line 2: it looks half written"),
        ({"tokens": b"stays alice bob\n"}, "line 1: expected"),
        ({}, "No such file"),
    ],
)
def test_a_broken_file_keeps_the_old_tokens_and_says_so(server, secret, files, cause):
    assert Scrape(server)("reload_failed", file="tokens") == 0
    secret.write(**files)
    line = hang_up(server)
    assert "ERROR keeping the old tokens" in line
    assert cause in line
    assert "stays" not in line
    assert Scrape(server)("reload_failed", file="tokens") == 1
    assert (accepts(server, "goes"), accepts(server, "go")) == (True, False)


def test_no_cut_of_a_file_gives_a_token_another_tenant_or_makes_a_new_one():
    whole = b"first alice\nsecond bob admin\nthird\n"
    tenants = {"first": "alice", "second": "bob", "third": ""}
    loaded = 0
    for end in range(len(whole)):
        try:
            tokens = parse_tokens(Path("tokens"), whole[:end], whole)
        except td.InvalidArgumentError:
            continue
        loaded += 1
        last = whole[:end].splitlines()[-1].split()[0].decode()
        assert tokens.find(f"Bearer {last}").tenant == tenants[last]
    assert loaded


@pytest.mark.parametrize(
    ("line", "caller"),
    [
        (b"sesame # admin", Caller("", False)),
        (b"sesame #laptop", Caller("", False)),
        (b"sesame alice ADMIN  # on call", Caller("alice", True)),
    ],
)
def test_a_comment_may_end_a_line(line, caller):
    assert parse_tokens(Path("tokens"), line).find("Bearer sesame") == caller


@pytest.mark.slow
def test_new_certificates_serve_new_connections(tmp_path):
    secret, authorities, pems = Secret(tmp_path), [tmp_path / "old", tmp_path / "new"], []
    for path in authorities:
        (authority := trustme.CA()).cert_pem.write_to_path(path)
        issued = authority.issue_cert("127.0.0.1")
        pems.append(
            {"cert": issued.cert_chain_pems[0].bytes(), "key": issued.private_key_pem.bytes()}
        )
    secret.write(**pems[0])
    with (
        Server(tmp_path / "data", tls_cert=tmp_path / "cert", tls_key=tmp_path / "key") as server,
        server.connect(ca_file=authorities[0]) as early,
    ):
        secret.write(cert=pems[1]["cert"], key=pems[0]["key"])
        assert "keeping the old certificates: the TLS key does not fit" in hang_up(server)
        server.connect(ca_file=authorities[0]).close()
        secret.write(**pems[1])
        assert "reloaded the certificates" in hang_up(server)
        server.connect(ca_file=authorities[1]).close()
        with pytest.raises(td.UnavailableError):
            server.connect(ca_file=authorities[0], timeout=0.3)
        assert early.sessions() == []
