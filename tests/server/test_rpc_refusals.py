"""A bad request gets the right code and a message with its cause, and changes nothing."""

import functools
import struct

import numpy as np
import pytest
from raw import (
    EXHAUSTED,
    INVALID,
    NOT_FOUND,
    Session,
    assert_failed,
    floats,
    node,
    operand,
    packed,
    refused,
    tensor,
)

from tensord.v1 import runtime_pb2 as pb

PAIR = tensor("float32", [2])
MODES = ["auto", "strict", "never"]


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


@pytest.fixture
def mode():
    return "never"


@pytest.fixture
def intact(runtime, mode):
    """A session with one variable, `x`, which must be as it was once the test is over."""
    with runtime.session(compile=mode) as session:
        session.assign("x", floats(1, 2))
        yield session
        assert session.contents() == {"x": floats(1, 2)}


def nested(depth):
    return functools.reduce(lambda v, _: pb.Value(optional={"items": [v]}), range(depth), floats(1))


BAD_VALUES = {
    "no kind": (pb.Value(), "must be a tensor, list"),
    "no dtype": (tensor("", data=b"1234"), "unknown dtype ''"),
    "unknown dtype": (tensor("float8", data=b"1"), "unknown dtype 'float8'"),
    "negative size": (tensor("int8", [-1]), "non-negative"),
    "rank": (tensor("int8", [1] * 33, data=b"1"), "rank 33"),
    "no elements": (tensor("float32"), "takes 4 bytes, but 0"),
    "few bytes": (tensor("float32", [2], data=bytes(7)), "takes 8 bytes, but 7"),
    "many bytes": (tensor("float32", [2], data=bytes(9)), "takes 8 bytes, but 9"),
    "size wraps to 0": (tensor("int8", [2**32, 2**32]), f"takes {2**64} bytes"),
    "huge but empty": (tensor("int8", [0, 2**62, 2**62]), f"int8[0, {2**62}, {2**62}]"),
    "few numbers": (tensor("float32", [2], floats=[1]), "takes 2 floats, but 1"),
    "half a complex": (tensor("complex64", floats=[1]), "takes 2 floats, but 1"),
    "two forms": (tensor("int8", data=b"1", ints=[1]), "both data and ints"),
    "wrong list": (tensor("int32", floats=[1.5]), "not `floats`"),
    "too high": (tensor("uint8", ints=[300]), "300 is out of range for uint8"),
    "too low": (tensor("uint64", ints=[-1]), "-1 is out of range for uint64"),
    "above int64": (tensor("int64", uints=[2**63]), f"{2**63} is out of range for int64"),
    "bool byte": (tensor("bool", [3], data=b"\0\1\2"), "0 or 1"),
    "no lengths": (tensor("string", [2], data=bytes(8)), "lengths alone take 16 bytes"),
    "long string": (tensor("string", data=struct.pack("<Q", 2**64 - 1)), "lengths call for"),
    "no attachment": (tensor("int8", attachment=0), "attachment 0"),
    "mixed list": (pb.Value(list={"items": [floats(1), packed(np.int8(1))]}), "cannot hold int8"),
    "repeated key": (pb.Value(dict={"entries": [{"name": "k", "value": floats(1)}] * 2}), "twice"),
    "deep": (nested(17), "at most 16 deep"),
}


@cases(("value", "cause"), BAD_VALUES)
def test_a_malformed_value_is_refused_by_every_call(intact, stream, value, cause):
    with refused(INVALID, cause):
        intact.assign("y", value)
    with refused(INVALID, cause):
        intact.run_op("zeros_like", value, assign_to="y")
    with refused(INVALID, cause):
        intact.run([node("assign_variable", 0, name="y")], inputs=[value])
    assert_failed(stream.ask(intact, assign_variable={"name": "y", "value": value}), INVALID, cause)


# Each follows `x` as value 0, and two good nodes that write it.
BAD_NODES = {
    "unknown op": ([node("frobnicate", 0)], "node 2: unknown op 'frobnicate'"),
    "no op": ([node("")], "node 2: unknown op ''"),
    "own result": ([node("negative", 3)], "node 2: value 3 is used"),
    "later value": ([node("negative", 4), node("negative", 0)], "node 2: value 4 is used"),
    "few operands": ([node("add", 0)], "node 2: add"),
    "many operands": ([node("negative", 0, 0)], "node 2: negative"),
    "unknown attribute": ([node("negative", 0, fast=True)], "fast"),
    "attribute's type": ([node("reshape", 0, shape="wide")], "node 2: reshape"),
    "shapes": ([node("reshape", 0, shape=(3,))], "cannot reshape float32[2] to [3]"),
    "dtypes": ([node("bitwise_and", 0, 0)], "not defined for float32"),
    "bool byte": ([node("constant", value=tensor("bool", data=b"\7"))], "0 or 1"),
    "two, unused": ([node("bitwise_and", 0, 0), node("frobnicate")], "node 2: bitwise_and"),
    "two, swapped": ([node("frobnicate"), node("bitwise_and", 0, 0)], "node 2: unknown op"),
}


def writing_graph(*nodes):
    return [node("negative", 0), node("assign_variable", 1, name="x"), *nodes]


def writing_program(*nodes, outputs=(1,), parameters=(), writes=PAIR):
    return pb.Program(
        graph={"nodes": [node("negative", 0), node("negative", 0), *nodes], "outputs": outputs},
        reads=[{"name": "x", "value": PAIR}],
        writes=[{"name": "x", "value": writes}],
        parameters=[type_.tensor for type_ in parameters],
    )


def test_the_graph_and_the_program_write_when_nothing_is_wrong(scratch, stream):
    scratch.assign("x", floats(1, 2))
    scratch.run(writing_graph(), inputs=["x"])
    assert scratch.read("x") == floats(-1, -2)
    stream.call(scratch, writing_program())
    assert scratch.read("x") == floats(1, 2)


@cases(("nodes", "cause"), BAD_NODES)
def test_a_graph_is_refused_for_its_first_bad_node(intact, stream, nodes, cause):
    with refused(INVALID, cause):
        intact.run(writing_graph(*nodes), inputs=["x"])
    request = {"graph": {"nodes": writing_graph(*nodes)}, "inputs": [operand("x")]}
    assert_failed(stream.ask(intact, run=request), INVALID, cause)


@cases(("nodes", "cause"), BAD_NODES)
def test_a_program_is_refused_for_its_first_bad_node(intact, stream, nodes, cause):
    assert_failed(stream.call(intact, writing_program(*nodes)), INVALID, cause)


def test_a_graph_cannot_return_a_value_that_it_lacks(intact):
    with refused(INVALID, "value 3 is used, but only 3 are defined"):
        intact.run(writing_graph(), [3], ["x"])


def test_a_graph_that_reads_an_unset_variable_writes_nothing(intact):
    with refused(NOT_FOUND, "node 2: variable 'y' is unset"):
        intact.run(writing_graph(node("read_variable", name="y")), inputs=["x"])


@pytest.mark.parametrize("mode", MODES)
def test_a_graph_that_fails_as_it_runs_writes_nothing(intact):
    index = node("constant", value=packed(np.int64([2**32 + 1])))
    with refused(INVALID, f"index {2**32 + 1} is out of bounds"):
        intact.run(writing_graph(index, node("take", 0, 3)), [4], ["x"])


def test_an_unknown_op_is_refused(intact):
    with refused(INVALID, "unknown op 'frobnicate'"):
        intact.run_op("frobnicate", "x", assign_to="x")


TAKES_BOOL = writing_program(parameters=[tensor("bool")], outputs=[2])
BAD_CALLS = {
    "no such output": (writing_program(outputs=[9]), [], INVALID, "value 9 is used"),
    "no output": (writing_program(outputs=[]), [], INVALID, "first outputs are missing"),
    "wrong write": (writing_program(writes=tensor("float32", [3])), [], INVALID, "float32[3]"),
    "no argument": (TAKES_BOOL, [], INVALID, "expected 1 tensors, but 0"),
    "argument's size": (TAKES_BOOL, [b"\0\0"], INVALID, "takes 1 bytes, but 2"),
    "bool byte": (TAKES_BOOL, [b"\2"], INVALID, "0 or 1"),
    "no attachment": (TAKES_BOOL, [b""], INVALID, "takes 1 bytes, but 0"),
    "unknown handle": (TAKES_BOOL, [{"handle": 5}], NOT_FOUND, "handle 5"),
    "unknown lender": (TAKES_BOOL, [{"session": "absent"}], NOT_FOUND, "'absent'"),
}


@cases(("program", "arguments", "code", "cause"), BAD_CALLS)
def test_a_bad_call_fails_and_the_stream_goes_on(intact, stream, program, arguments, code, cause):
    assert_failed(stream.call(intact, program, *arguments), code, cause)
    assert stream.ask(intact, read_variable={"name": "x"}).read_variable.value == floats(1, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(2**31, 2**31), (2**62, 2**62), (2**15, 2**15)], ids=str)
def test_a_result_too_big_for_memory_is_refused(intact, stream, shape):
    huge = node("sum", 0, axis=(0,), keepdims=False), node("broadcast_to", 3, shape=shape)
    # In `auto`, a signature that recurs is one that would be compiled.
    for _ in range(3):
        with refused(EXHAUSTED, f"float32{list(shape)} needs"):
            intact.run(writing_graph(*huge, node("assign_variable", 4, name="y")), inputs=["x"])
        reply = stream.call(intact, writing_program(*huge, outputs=[1, 4]))
        assert_failed(reply, EXHAUSTED, f"float32{list(shape)} needs")


@pytest.mark.parametrize("mode", MODES)
def test_a_small_result_of_a_huge_intermediate_is_refused(intact):
    nodes = node("ones", shape=(2**31, 2**31)), node("cumulative_sum", 3, axis=0), node("max", 4)
    with refused(EXHAUSTED, "of memory"):
        intact.run(writing_graph(*nodes), [5], ["x"])


SESSION_CALLS = [
    *("DeleteSession", "AssignVariable", "ReadVariable", "DeleteVariable", "ListVariables"),
    *("RunOp", "Run", "GetStats"),
]


@pytest.mark.parametrize("method", SESSION_CALLS)
def test_an_unknown_session_is_not_found(runtime, method):
    with refused(NOT_FOUND, "no session 'absent'"):
        runtime.call(method, session="absent")


def test_an_unknown_session_is_not_found_on_the_stream(runtime, stream):
    reply = stream.call(Session(runtime, "absent"), writing_program())
    assert_failed(reply, NOT_FOUND, "no session 'absent'")


def test_a_call_without_a_session_says_where_to_get_one(runtime):
    with refused(INVALID, "CreateSession"):
        runtime.call("ReadVariable", name="x")


def test_bytes_that_are_no_message_are_refused(runtime):
    with refused(INVALID, "not a valid RunRequest"):
        runtime.channel.unary_unary("/tensord.v1.Runtime/Run")(b"\xff\xff")
    with refused(INVALID, "not a valid ExecuteRequest"):
        list(runtime.channel.stream_stream("/tensord.v1.Runtime/Execute")(iter([b"\xff\xff"])))


def test_a_long_name_does_not_cost_the_error_its_code(intact):
    with refused(NOT_FOUND, "is unset"):
        intact.read("\N{GRINNING FACE}" * 100_000)
