"""Tokens and TLS."""

from pathlib import Path

import grpc
import pytest
import trustme
from raw import Runtime, refused

import tensord as td
from servers import Server, refusal, run_tensord
from tensord.v1 import runtime_pb2 as pb
from tensord_server.rpc.auth import parse_tokens

UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED
# As an editor on Windows would save it.
TOKEN_FILE = "\ufeffa1 alice\r\n\r\n  a2\talice admin \r\n# retired\r\nb1 bob\r\nplain"
UNARY_CALLS = [
    method.name
    for method in pb.DESCRIPTOR.services_by_name["Runtime"].methods
    if not method.client_streaming
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "tokens").write_bytes(TOKEN_FILE.encode())
    with Server(folder / "data", token_file=folder / "tokens") as server:
        yield server


@pytest.fixture
def alice(guarded):
    with Runtime(guarded.address, "a1") as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("token", "cause"),
    [(None, "needs a token"), *[(t, "not one that") for t in ("a", "alice", "#", "a1 alice")]],
)
def test_every_call_needs_a_token_from_the_file(guarded, token, cause):
    with Runtime(guarded.address, token) as runtime:
        for method in UNARY_CALLS:
            with refused(UNAUTHENTICATED, cause):
                runtime.call(method)
        with refused(UNAUTHENTICATED, cause):
            runtime.stream()


def test_health_needs_no_token(guarded):
    assert run_tensord("health", guarded.address).returncode == 0
    assert guarded.probe("/readyz") == 200


def test_the_client_takes_its_token_from_the_environment(guarded, monkeypatch):
    monkeypatch.setenv("TENSORD_TOKEN", "plain\n")
    with guarded.connect() as client:
        assert client.sessions() == []
    with pytest.raises(td.UnauthenticatedError):
        guarded.connect(token="wrong")


def test_the_tokens_of_a_tenant_share_its_sessions(guarded, alice):
    with alice.session() as session, Runtime(guarded.address, "a2") as other:
        assert other.session_ids() == [session.id]


def test_a_token_file_without_tokens_stops_the_start(tmp_path):
    (tokens := tmp_path / "tokens").write_text("\n# none yet\n")
    assert "holds no token" in refusal(tmp_path, token_file=tokens)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"fine\nsecret alice bob", "line 2: expected"),
        ("secr\u00e9t".encode(), "line 1: expected an ASCII token"),
        (b"secret alice\nsecret bob", "line 2: the token has another tenant"),
        ("secret".encode("utf-16"), "cannot read the token file"),
    ],
)
def test_a_mistake_in_a_token_file_is_named_without_the_token(content, cause):
    with pytest.raises(td.InvalidArgumentError, match=cause) as caught:
        parse_tokens(Path("tokens"), content)
    assert "secr" not in caught.value.message


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """A folder with an authority, and the certificates and keys of a server and a client."""
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.crt")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca.crt")
    for name, identity in (("server", "127.0.0.1"), ("client", "client.test")):
        issued = authority.issue_cert(identity)
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return folder


def tls(pems, key="server.key"):
    return {"tls_cert": pems / "server.crt", "tls_key": pems / key}


def test_tls_serves_only_clients_that_trust_it(tmp_path, pems):
    with Server(tmp_path, **tls(pems)) as server:
        with server.connect(ca_file=pems / "ca.crt") as client:
            assert client.sessions() == []
        for ca_file in (None, pems / "other-ca.crt"):
            with pytest.raises(td.UnavailableError):
                server.connect(ca_file=ca_file, timeout=0.3)
        assert run_tensord("health", server.address, "--ca-file", pems / "ca.crt").returncode == 0


def test_mutual_tls_serves_only_clients_with_a_certificate(tmp_path, pems):
    names = {"ca_file": "ca.crt", "cert_file": "client.crt", "key_file": "client.key"}
    files = {option: pems / name for option, name in names.items()}
    with Server(tmp_path, **tls(pems), tls_client_ca=pems / "ca.crt") as server:
        with server.connect(**files) as client:
            assert client.sessions() == []
        with pytest.raises(td.UnavailableError):
            server.connect(ca_file=pems / "ca.crt", timeout=0.3)
        variables = {f"TENSORD_{option.upper()}": str(path) for option, path in files.items()}
        assert run_tensord("health", server.address, **variables).returncode == 0


def test_a_certificate_needs_its_own_key(tmp_path, pems, deaf_address):
    assert "needs both" in refusal(tmp_path, tls_cert=pems / "server.crt")
    assert "key does not fit" in refusal(tmp_path, **tls(pems, key="client.key"))
    result = run_tensord("health", deaf_address, "--cert-file", pems / "client.crt")
    assert (result.returncode, "go together" in result.stderr) == (1, True)
