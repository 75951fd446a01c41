"""Whatever Alice has, Bob can neither see nor use, on any interface. He is even an admin."""

import dataclasses
import json

import numpy as np
import pytest
from raw import NOT_FOUND, Runtime, Session, assert_failed, floats, refused, tensor
from tritonclient.grpc import InferenceServerClient, InferenceServerException, InferInput

import tensord as td
from servers import Server, run_tensord
from tensord.v1 import runtime_pb2 as pb

ONES = np.ones(3, np.float32)
ALICE, BOB = ({"authorization": f"Bearer {token}"} for token in ("a1", "b1"))
ECHO = pb.Program(graph={"outputs": [0]}, parameters=[tensor("float32", [1]).tensor])
# The unary calls that name a session, with what else each needs.
IN_A_SESSION = {
    "AssignVariable": {"name": "total", "value": floats(9)},
    "CloseSession": {},
    "DeleteSession": {},
    "DeleteVariable": {"name": "total"},
    "GetStats": {},
    "ListVariables": {},
    "ReadVariable": {"name": "total"},
    "ResetModel": {"model": "her_function"},
    "Run": {"model": "her_function"},
    "RunOp": {"op": "negative", "operands": [{"variable": "total"}]},
}


@td.function
def her_program(s, x):
    s["total"] += x
    return s["total"]


def infer(triton, headers, **sequence):
    (x := InferInput("x", [3], "FP32")).set_data_from_numpy(ONES)
    return triton.infer("her_function", [x], headers=headers, **sequence).as_numpy("output")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "tokens").write_text("a1 alice\nb1 bob admin\nc1 carol\nd1 dave admin\n")
    with Server(folder / "data", token_file=folder / "tokens") as shared:
        yield shared


@pytest.fixture(scope="module")
def triton(server):
    with InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture(scope="module", autouse=True)
def hers(server, triton):
    """References to Alice's sessions. At the end, all that she has must be as she left it."""
    with server.connect(token="a1") as alice:
        named, scratch = (alice.session(name, compile="strict") for name in ("her_name", None))
        for s in (named, scratch):
            s["total"] = ONES
            her_program(s, ONES)
        alice.publish("her_function", her_program, ONES, parent=named)
        infer(triton, ALICE, sequence_id=7, sequence_start=True)
        references = ["her_name", *(info.id for info in alice.sessions())]
        assert len(references) == 4
        yield references
        assert [info.id for info in alice.sessions()] == references[1:]
        assert named["total"].tolist() == scratch["total"].tolist() == [2, 2, 2]
        assert infer(triton, ALICE, sequence_id=7).tolist() == [4, 4, 4]


@pytest.fixture
def bob(server):
    with server.connect(token="b1") as client:
        yield client


@pytest.fixture
def raw_bob(server):
    with Runtime(server.address, "b1") as runtime:
        yield runtime


def test_the_client_lists_and_counts_nothing_of_anothers(server):
    with server.connect(token="c1") as carol, server.connect(token="a1") as alice:
        assert carol.sessions() == carol.cache() == carol.models() == []
        assert set(dataclasses.astuple(carol.stats())) == {0}
        own = alice.stats()
        assert min(own.sessions, own.commits, own.compiles, own.cache_hits, own.cache_entries) > 0


def test_the_client_cannot_open_fork_or_delete_anothers_session(bob, hers):
    for reference in hers:
        with pytest.raises(td.NotFoundError, match="no session"):
            bob.session(reference, create=False)
        with pytest.raises(td.NotFoundError, match="no session"):
            bob.session(parent=reference)
        with pytest.raises(td.NotFoundError, match="no session"):
            bob.delete_session(reference)


def test_names_are_a_tenants_own(server):
    with server.connect(token="d1") as dave:
        with pytest.raises(td.NotFoundError, match="those served are: none"):
            dave.model("her_function")
        with pytest.raises(td.NotFoundError):
            dave.unload_model("her_function")
        model = dave.publish("her_function", td.function(lambda x: -x), ONES)
        assert model(x=ONES)["output"].tolist() == [-1, -1, -1]
        dave.unload_model("her_function")
        with dave.session("her_name") as s:
            assert list(s) == []
            s["total"] = 0
        dave.delete_session("her_name")


def test_anothers_compile_gives_no_hit_in_memory_or_on_disk(bob):
    before = bob.stats()
    with bob.session(compile="strict") as s:
        s["total"] = ONES
        her_program(s, ONES)
    after = bob.stats()
    assert after.compiles == before.compiles + 1
    assert (after.cache_hits, after.disk_hits) == (before.cache_hits, 0)
    assert bob.cache()[0].miss == "a new program"


def test_the_table_has_every_unary_call_that_names_a_session():
    methods = pb.DESCRIPTOR.services_by_name["Runtime"].methods
    assert {m.name for m in methods if "session" in m.input_type.fields_by_name} == {*IN_A_SESSION}


@pytest.mark.parametrize("method", IN_A_SESSION)
def test_no_unary_call_finds_anothers_session(raw_bob, hers, method):
    for reference in hers:
        with refused(NOT_FOUND, "no session"):
            raw_bob.call(method, session=reference, **IN_A_SESSION[method])


def test_a_function_cannot_be_published_on_anothers_session(raw_bob, hers):
    function = {"name": "copy", "program": ECHO, "inputs": ["x"], "outputs": ["y"]}
    for reference in hers:
        with refused(NOT_FOUND, "no session"):
            raw_bob.call("Publish", **function, parent=reference)


def test_a_call_cannot_borrow_anothers_variable(raw_bob, hers):
    with raw_bob.session() as his, raw_bob.stream() as stream:
        for reference in hers:
            borrowed = stream.call(his, ECHO, {"session": reference, "variable": "total"})
            assert_failed(borrowed, NOT_FOUND, "no session")


def test_anothers_client_name_gives_neither_its_handles_nor_its_replies(server, raw_bob):
    with (
        Runtime(server.address, "a1") as alice,
        alice.session() as session,
        alice.stream("twin") as her_stream,
        raw_bob.session() as his,
        raw_bob.stream("twin") as his_stream,
    ):
        session.assign("x", floats(5))
        her_stream.ask(session, pins=[{"variable": "x", "handle": 1}])
        assert not her_stream.call(session, ECHO, {"handle": 1}).HasField("error")
        created = her_stream.ask(Session(alice, ""), create_session={}).create_session.session
        with Session(alice, created):
            assert_failed(his_stream.ask(Session(raw_bob, session.id)), NOT_FOUND, "no session")
            assert_failed(his_stream.call(his, ECHO, {"handle": 1}), NOT_FOUND, "handle 1")
            # The same sequence as hers, whose reply the server remembers.
            again = his_stream.ask(Session(raw_bob, ""), create_session={}).create_session.session
            with Session(raw_bob, again):
                assert again != created


def test_the_inference_protocol_has_neither_her_function_nor_her_sequence(triton, bob):
    assert not triton.is_model_ready("her_function", headers=BOB)
    assert not triton.get_model_repository_index(headers=BOB).models
    for ask in (triton.get_model_metadata, triton.get_model_config, triton.unload_model):
        with pytest.raises(InferenceServerException, match="no model"):
            ask("her_function", headers=BOB)
    with pytest.raises(InferenceServerException, match="no model"):
        infer(triton, BOB, sequence_id=7, sequence_start=True)
    with bob.session() as parent:
        parent["total"] = 10 * ONES
        bob.publish("her_function", her_program, ONES, parent=parent)
    with pytest.raises(InferenceServerException, match="not under way"):
        infer(triton, BOB, sequence_id=7)
    whole = {"sequence_id": 7, "sequence_start": True, "sequence_end": True}
    assert infer(triton, BOB, **whole).tolist() == [11, 11, 11]
    bob.unload_model("her_function")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sessions", "cache", "models", "top --once --interval=0.05"])
def test_the_commands_list_only_the_callers(server, command):
    def output(token):
        variables = {"TENSORD_ADDRESS": server.address, "TENSORD_TOKEN": token}
        return str(json.loads(run_tensord(*command.split(), "--json", **variables).stdout))

    assert ("her_" in output("a1"), "her_" in output("c1")) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["vars her_name", "get her_name total", "delete her_name"])
def test_the_commands_do_not_find_anothers_session(server, command):
    result = run_tensord(*command.split(), TENSORD_ADDRESS=server.address, TENSORD_TOKEN="b1")
    assert (result.returncode, result.stdout) == (1, "")
    assert "session 'her_name'" in result.stderr
