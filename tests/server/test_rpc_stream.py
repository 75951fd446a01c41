"""The Execute stream: order, resending, handles and uploads."""

import numpy as np
import pytest
from raw import (
    EXHAUSTED,
    INVALID,
    NOT_FOUND,
    PRECONDITION,
    assert_failed,
    floats,
    node,
    operand,
    refused,
    tensor,
    unpacked,
)

from tensord.v1 import runtime_pb2 as pb

ONE = tensor("float32", [1])
INCREMENT = pb.RunRequest(
    graph={"nodes": [node("accumulate_variable", 0, name="n")], "outputs": [1]},
    inputs=[operand(floats(1))],
)
NEGATE = pb.Program(graph={"nodes": [node("negative", 0)], "outputs": [1]}, parameters=[ONE.tensor])


def upload_command(stream, session, size):
    assign = {"name": "x", "value": tensor("float32", [size // 4], attachment=0)}
    return stream.command(session, assign_variable=assign, attachments=[size])


def test_commands_sent_without_waiting_apply_in_order(scratch, stream):
    for _ in range(20):
        stream.send(*[stream.command(scratch, run=INCREMENT) for _ in range(10)])
    replies = [stream.receive() for _ in range(200)]
    assert [(r.sequence, r.run.outputs[0]) for r in replies] == [
        (n, floats(n)) for n in range(1, 201)
    ]


def test_commands_are_answered_after_the_client_ends_its_side(scratch, stream):
    stream.send(stream.command(scratch, run=INCREMENT))
    (response,) = stream.finish()
    assert response.replies[0].run.outputs == [floats(1)]


def test_resent_commands_get_their_first_replies(runtime, scratch):
    with runtime.stream("resender") as first:
        commands = [first.command(scratch, run=INCREMENT) for _ in range(3)]
        first.send(*commands[:2])
        replies = [first.receive(), first.receive()]
    with runtime.stream("resender") as second:
        second.send(*commands)
        assert [second.receive(), second.receive()] == replies
        assert second.receive().run.outputs == [floats(3)]
    assert scratch.read("n") == floats(3)


def test_a_resent_command_that_had_failed_fails_again(scratch, stream):
    command = stream.command(scratch, delete_variable={"name": "x"})
    stream.send(command)
    failure = stream.receive()
    assert_failed(failure, NOT_FOUND, "'x' is unset")
    assert failure.error.reason == "UNINITIALIZED_VARIABLE"
    scratch.assign("x", floats(1))
    stream.send(command)
    assert stream.receive() == failure
    assert scratch.read("x") == floats(1)


def test_resending_creates_one_session_and_deletes_it_once(runtime, stream):
    create = pb.Command(sequence=1, create_session={})
    stream.send(create, create)
    id_ = stream.receive().create_session.session
    assert stream.receive().create_session.session == id_
    delete = pb.Command(sequence=2, session=id_, delete_session={})
    stream.send(delete, delete)
    assert [stream.receive(), stream.receive()] == [pb.Reply(sequence=2, delete_session={})] * 2
    assert id_ not in runtime.session_ids()


def test_an_acknowledged_command_is_never_applied_again(scratch, stream):
    first = stream.command(scratch, run=INCREMENT)
    stream.send(first, stream.command(scratch, run=INCREMENT, acknowledged=2), first)
    *_, last = [stream.receive() for _ in range(3)]
    assert_failed(last, PRECONDITION, "sequence 1")
    assert scratch.read("n") == floats(2)


def test_each_client_has_its_own_sequence(runtime, scratch):
    for expected in (1, 2):
        with runtime.stream() as stream:
            reply = stream.ask(scratch, run=INCREMENT)
            assert (reply.sequence, reply.run.outputs[0]) == (1, floats(expected))


def test_a_program_can_be_called_until_it_is_forgotten(scratch, stream):
    call = {"program": 7, "arguments": [np.float32(2).tobytes()]}
    stream.send(stream.command(scratch, call=call), define={7: NEGATE}, forget=[7])
    assert stream.receive().results == [np.float32(-2).tobytes()]
    assert_failed(stream.ask(scratch, call=call), NOT_FOUND, "program 7 is not defined")


def test_a_handle_keeps_a_value_until_it_is_released(scratch, stream):
    scratch.assign("x", floats(2))
    stream.ask(scratch, pins=[{"variable": "x", "handle": 5}])
    scratch.assign("x", floats(3))
    assert stream.call(scratch, NEGATE, {"handle": 5}).results == [np.float32(-2).tobytes()]
    assert_failed(stream.call(scratch, NEGATE, {"handle": 5}, release=[5]), NOT_FOUND, "handle 5")


def test_a_stale_call_gets_the_present_types_and_breaks_its_chain(scratch, stream):
    scratch.assign("x", floats(1, 2))
    program = pb.Program(graph=NEGATE.graph, reads=[{"name": "x", "value": ONE}])
    stale = stream.call(scratch, program, chain=9)
    assert_failed(stale, PRECONDITION, "was float32[1] when the step was traced")
    assert stale.list_variables.variables[0].value == tensor("float32", [2])
    assert stream.ask(scratch, run=INCREMENT, chain=9).error.reason == "STALE"
    assert stream.ask(scratch, run=INCREMENT, chain=10).run.outputs == [floats(1)]


def test_an_upload_cut_halfway_leaves_the_old_value_and_can_be_resent(runtime, scratch):
    scratch.assign("x", floats(1))
    new = np.arange(1 << 20, dtype=np.float32)
    with runtime.stream("uploader") as cut:
        command = upload_command(cut, scratch, new.nbytes)
        cut.send(command)
        cut.upload(new[: new.size // 2].tobytes())
        assert cut.finish() == []
    assert scratch.read("x") == floats(1)
    with runtime.stream("uploader") as whole:
        whole.send(command)
        whole.upload(new.tobytes())
        assert whole.receive() == pb.Reply(sequence=1, assign_variable={})
    assert np.array_equal(unpacked(scratch.read("x")), new)


def test_a_cut_upload_gives_its_memory_back(runtime, scratch):
    # Two of these are more than the server has, and it would answer the second with an error.
    for _ in range(2):
        with runtime.stream() as stream:
            stream.send(upload_command(stream, scratch, 600 << 20))
            assert stream.finish() == []


@pytest.mark.parametrize("size", [2 << 30, 2**63])
def test_an_upload_too_big_for_memory_fails_and_the_stream_goes_on(scratch, stream, size):
    stream.send(upload_command(stream, scratch, size))
    stream.upload(bytes(100))
    assert_failed(stream.receive(), EXHAUSTED, "the upload needs")
    assert stream.ask(scratch, run=INCREMENT).run.outputs == [floats(1)]


def test_a_chunk_past_the_end_of_its_attachment_ends_the_stream(scratch, stream):
    stream.send(upload_command(stream, scratch, 8))
    stream.upload(bytes(9))
    with refused(INVALID, "past the end"):
        stream.receive()
    assert scratch.contents() == {}


def test_a_command_in_the_middle_of_an_upload_ends_the_stream(scratch, stream):
    stream.send(upload_command(stream, scratch, 8))
    with refused(INVALID, "before any later command"):
        stream.ask(scratch, run=INCREMENT)
    assert scratch.contents() == {}
