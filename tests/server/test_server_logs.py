"""What the log says, and what it never does."""

import fcntl
import re
import subprocess
import sys

import grpc
import pytest
from raw import INVALID, Runtime, floats, refused, tensor
from watching import Scrape, event, events

from servers import Server, environment, flags, refusal, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

INTERNAL, UNAUTHENTICATED = grpc.StatusCode.INTERNAL, grpc.StatusCode.UNAUTHENTICATED
# The server, with a bug whose exception quotes what a client sent.
BUGGY = """
from tensord_server.__main__ import main
from tensord_server.rpc.actions import Actions

async def delete_variable(self, context, session, request):
    raise LookupError(request.name)

Actions.delete_variable = delete_variable
main()
"""


def buggy(folder, **options):
    (folder / "tokens").write_text("sesame alice\n")
    command = sys.executable, "-c", BUGGY
    return Server(folder / "data", command=command, token_file=folder / "tokens", **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with buggy(tmp_path_factory.mktemp("logged"), log_format="json") as logged:
        yield logged
        assert "sesame" not in logged.log


@pytest.fixture
def alice(server):
    with Runtime(server.address, "sesame") as runtime:
        yield runtime


def list_sessions(runtime, token, request_id):
    metadata = ("authorization", f"Bearer {token}"), ("x-request-id", request_id)
    return RuntimeStub(runtime.channel).ListSessions(pb.ListSessionsRequest(), metadata=metadata)


def test_the_first_line_says_where_it_listens_and_what_to_try(server):
    first = events(server)[0]
    assert f"gRPC on {server.address}, and http://{server.http_address}/readyz" in first["message"]
    assert f"`tensord top --address {server.address}`" in first["message"]
    assert (first["level"], first["tokens"], first["tls"]) == ("info", "required", "off")


def test_a_refusal_has_the_callers_request_id_and_good_calls_have_no_line(server, alice):
    count = len(events(server))
    list_sessions(alice, "sesame", "fine")
    with alice.session() as session, refused(INVALID, "31337"):
        session.run_op(
            "take", floats(1, 2), tensor("int64", [1], data=(31337).to_bytes(8, "little"))
        )
    with refused(UNAUTHENTICATED, "not one that"):
        list_sessions(alice, "sesame!", "trace-7")
    line = event(server, request_id="trace-7")
    assert (line["code"], line["action"]) == ("UNAUTHENTICATED", "list_sessions")
    assert "127.0.0.1" in line["peer"]
    assert events(server)[count:] == [line]


@pytest.mark.parametrize("given", ['a" code="OK', "x" * 200])
def test_an_unfit_request_id_is_replaced(server, alice, given):
    count = len(events(server))
    with refused(UNAUTHENTICATED, "not one that"):
        list_sessions(alice, "wrong", given)
    wait_until(lambda: events(server)[count:])
    assert re.fullmatch("[0-9a-f]{16}", events(server)[-1]["request_id"])


def test_a_bug_gives_the_client_an_id_and_the_log_a_traceback(server, alice):
    with alice.session() as session, alice.stream("0123456789abcdef") as stream:
        with pytest.raises(grpc.RpcError) as caught:
            session.call("DeleteVariable", name="private")
        reply = stream.ask(session, delete_variable={"name": "private"})
    assert (caught.value.code(), reply.error.code) == (INTERNAL, INTERNAL.value[0])
    assert reply.error.message.endswith("the request id 01234567-1")
    for message in (caught.value.details(), reply.error.message):
        assert not re.search(r"private|Traceback|\.py", message)
        line = event(server, request_id=message.split()[-1])
        assert (line["level"], line["tenant"]) == ("error", "alice")
        assert re.search("in delete_variable\nLookupError$", line["traceback"])
    assert "private" not in server.log


def test_failed_authentication_is_logged_at_a_bounded_rate(server, alice):
    def fail(request_id):
        with refused(UNAUTHENTICATED, "not one that"):
            list_sessions(alice, "wrong", request_id)

    for _ in range(200):
        fail("flood")
    wait_until(lambda: fail("later") or events(server, request_id="later"))
    lines = [*events(server, request_id="flood"), event(server, request_id="later")]
    assert len(lines) < 100
    assert len(lines) + sum(line.get("skipped", 0) for line in lines) > 200
    assert Scrape(server)("unlogged_lines_total", cause="rate") > 100


@pytest.mark.slow
def test_at_the_level_debug_each_call_has_a_line_and_text_stays_text(tmp_path):
    with buggy(tmp_path, log_level="DEBUG") as server, Runtime(server.address, "sesame") as alice:
        with alice.session() as session, refused(INTERNAL, "internal error"):
            session.call("DeleteVariable", name="\x1b[2J\u202e\n2020 ERROR forged")
        list_sessions(alice, "sesame", "trace-7")
        wait_until(lambda: "trace-7" in server.log)
        fields = "request_id=trace-7 tenant=alice interface=unary action=list_sessions code=OK"
        assert re.search(rf"^\S+Z DEBUG answered a call {fields} seconds=", server.log, re.M)
        assert "LookupError: \\x1b[2J\\u202e\n  2020 ERROR forged" in server.log
        assert all(map(str.isprintable, server.log.split("\n")))


def test_a_failed_start_is_a_line_of_json_too(tmp_path):
    (tokens := tmp_path / "tokens").touch()
    assert '"message": "cannot start: the token file' in refusal(
        tmp_path, token_file=tokens, log_format="json"
    )


@pytest.mark.slow
def test_a_stalled_stderr_holds_up_neither_calls_nor_the_exit(tmp_path):
    options = Server(tmp_path, log_level="debug").options
    command = [sys.executable, "-m", "tensord_server", "serve", "--supervised", *flags(options)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        try:
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            with Runtime(process.stdout.readline().strip()) as runtime, runtime.stream() as stream:
                # More lines than the pipe and the server hold.
                stream.send(*(pb.Command(sequence=n) for n in range(1, 6001)))
                assert [stream.receive().sequence for _ in range(6000)] == [*range(1, 6001)]
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
