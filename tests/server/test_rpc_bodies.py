"""Programs with nested graphs, as only a hand-written client could send them."""

import pytest
from raw import EXHAUSTED, INVALID, assert_failed, node

from tensord.v1 import runtime_pb2 as pb

SCALAR = pb.Tensor(dtype="int64")
ONE = (1).to_bytes(8, "little")


def body(*nodes, inputs=(SCALAR,), outputs=None):
    last = [len(inputs) + len(nodes) - 1]
    return pb.Body(inputs=inputs, graph=pb.Graph(nodes=nodes, outputs=outputs or last))


def holding(holder, **positions):
    for key, position in positions.items():
        holder.attributes[key].body = position
    return holder


def scan(position, **settings):
    settings = {"carried": 1, "scanned": 0, "length": 2} | settings
    return holding(node("scan", 0, **settings), body=position)


def program(nodes, *bodies):
    return pb.Program(graph=body(*nodes).graph, parameters=[SCALAR], bodies=bodies)


FIRST = node("item", 1, index=0)
DOUBLE = body(node("add", 0, 0))


def nested(depth):
    inner = [body(scan(position), FIRST) for position in range(depth - 1)]
    return program([scan(depth - 1, length=1), FIRST], body(node("negative", 0)), *inner)


def test_bodies_may_nest_eight_deep(stream, scratch):
    reply = stream.call(scratch, nested(8), ONE)
    assert not reply.HasField("error")
    assert reply.results == [ONE]


MALFORMED = {
    "too deep": (nested(9), "nested more than 8 deep"),
    "far too deep": (nested(5000), "nested more than 8 deep"),
    "a missing body": (program([scan(1), FIRST], DOUBLE), "body 1 is undefined"),
    "a body used twice": (program([scan(0), scan(0), FIRST], DOUBLE), "already used"),
    "a body inside itself": (program([scan(0), FIRST], body(scan(0), FIRST)), "undefined"),
    "a number for a body": (
        program([node("scan", 0, body=0, carried=1, scanned=0, length=1), FIRST]),
        "must be a graph",
    ),
    "a body for a number": (program([holding(node("iota"), size=0)], DOUBLE), "iota"),
    "a bad node inside": (
        program([scan(0), FIRST], body(node("sin", 0))),
        "node 0: scan: node 0: sin: not defined for int64",
    ),
    "a value from outside": (program([scan(0), FIRST], body(node("add", 0, 5))), "value 5 is used"),
    "other inputs": (
        program([scan(0), FIRST], body(inputs=[pb.Tensor(dtype="int8")])),
        "inputs must be (int64[]), not (int8[])",
    ),
    "too many carried": (program([scan(0, carried=2), FIRST], DOUBLE), "carried must be"),
    "a float length": (program([scan(0, length=2.0), FIRST], DOUBLE), "length must be"),
    "a missing item": (program([scan(0), node("item", 1, index=1)], DOUBLE), "index must be"),
    "an item of a tensor": (program([node("item", 0, index=0)]), "is no tuple"),
    "a tuple as an operand": (program([scan(0), node("abs", 1)], DOUBLE), "cannot take a tuple"),
    "a tuple as an output": (program([scan(0)], DOUBLE), "cannot be an output"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_body_is_refused(stream, scratch, case):
    message, cause = MALFORMED[case]
    assert_failed(stream.call(scratch, message, ONE), INVALID, cause)


def test_the_nodes_of_bodies_count_towards_the_limit(stream, scratch):
    half = body(*[node("abs", 0)] * 500_001)
    reply = stream.call(scratch, program([scan(0), scan(1), FIRST], half, half), ONE)
    assert_failed(reply, EXHAUSTED, "above the limit of 1000000")
