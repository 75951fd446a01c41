"""Inputs that once crashed the server, got an internal error, or cost far more than their size."""

import pytest

import tensord as td
from abuse.gauges import peak_bytes
from server.raw import (
    EXHAUSTED,
    INVALID,
    Runtime,
    assert_failed,
    floats,
    node,
    refused,
    tensor,
    unpacked,
)
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import encode_attribute

MIB = 1 << 20


@pytest.fixture(scope="module")
def runtime(subject):
    with Runtime(subject.server.address) as connected:
        yield connected


@pytest.fixture
def scratch(runtime):
    with runtime.session(compile="never") as session:
        yield session


def program(*nodes):
    return pb.Program(graph={"nodes": nodes, "outputs": [len(nodes) - 1]})


@pytest.mark.parametrize(("mode", "expected"), [("min", 2), ("max", 3), ("multiply", 6)])
def test_a_scalar_takes_a_partial_write(s, mode, expected):
    s.update(x=3.0, y=2.0)
    assert float(getattr(s["x"].at[()], mode)(s["y"])) == expected


def test_a_branch_with_a_large_result_is_interpreted(session):
    x = td.ones(1 << 20)
    assert float(td.sum(td.cond(x[0] > 0, lambda y: y + 1, lambda y: y, x))) == 2 << 20


def test_an_attribute_cannot_pose_as_an_operand(runtime, scratch):
    with runtime.stream() as stream:
        reply = stream.call(scratch, program(node("stop_gradient", x=floats(1))))
    assert_failed(reply, INVALID, "stop_gradient: cannot take")


@pytest.mark.parametrize("size", [1.0, True])
def test_a_size_is_refused_even_after_an_equal_integer(runtime, scratch, size):
    with runtime.stream() as stream:
        assert stream.call(scratch, program(node("iota", size=1))).results == [bytes(8)]
        assert_failed(stream.call(scratch, program(node("iota", size=size))), INVALID, "a shape is")


def test_an_attribute_beyond_64_bits_is_refused():
    with pytest.raises(td.InvalidArgumentError, match="64 bits"):
        encode_attribute(2**64, pb.Attribute())


def test_attention_takes_its_flag_by_truth(scratch):
    with refused(INVALID, "rank 3 or more"):
        scratch.run([node("attention", 0, 0, 0, enable_gqa=-1)], [1], [floats(1)])


def test_pooling_a_huge_tensor_allocates_nothing_before_it_is_admitted(scratch):
    nodes = [node("ones", shape=(1, 1, 2**40)), node("avg_pool", 0, kernel_size=2, padding=1)]
    with refused(EXHAUSTED, "a step in which"):
        scratch.run([*nodes, node("sum", 1)], [2])


def test_a_variant_nested_in_itself_is_refused(scratch):
    nodes = [node("optional", *[level] * 100) for level in range(8)]
    with refused(EXHAUSTED, "the graph expands to over"):
        scratch.run(nodes, [], [pb.Value(unset={})])


@pytest.mark.slow
@pytest.mark.parametrize(
    "nodes",
    [
        [node("ones", shape=(1, 1, 2**25)), node("max_pool", 1, kernel_size=2**24, stride=1)],
        [node("ones", shape=(2**16,)), *[node("unstack", 1)] * 100],
        [node("list"), *(node("list_append", i, 0) for i in range(1, 30_000))],
    ],
    ids=["window", "unstack", "append"],
)
def test_a_graph_cannot_expand_without_bound(scratch, nodes):
    with refused(EXHAUSTED, "the graph expands to over"):
        scratch.run(nodes, [], [floats(1)])


def test_a_long_graph_runs(scratch):
    (total,) = scratch.run([node("add", i, 0) for i in range(2000)], [2000], [floats(1)])
    assert unpacked(total) == 2001


def field(number, content):
    """Serialized by hand, since protobuf would need gigabytes to hold these messages."""
    header, size = bytearray([number << 3 | 2]), len(content)
    while size > 127:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size]) + content


def empty_items(number):
    return field(number, b"") * (16 * MIB)


# Each would take from 0.5 to 2 GiB once parsed.
INTRICATE = {
    "items": ("tensord.v1.Runtime/AssignVariable", lambda: field(3, field(2, empty_items(1)))),
    "nodes": ("tensord.v1.Runtime/Run", lambda: field(2, empty_items(1))),
    "strings": ("tensord.v1.Runtime/AssignVariable", lambda: field(3, field(1, empty_items(9)))),
    "inputs": ("inference.GRPCInferenceService/ModelInfer", lambda: empty_items(5)),
    "commands": ("tensord.v1.Runtime/Execute", lambda: empty_items(1)),
    "releases": ("tensord.v1.Runtime/Execute", lambda: field(1, field(4, bytes(32 * MIB)))),
    "bodies": ("tensord.v1.Runtime/Execute", lambda: field(3, field(2, empty_items(9)))),
}


@pytest.mark.parametrize(("method", "make"), INTRICATE.values(), ids=INTRICATE)
def test_millions_of_empty_parts_are_refused_unparsed(subject, method, make):
    before = peak_bytes(subject.server)
    assert subject.stream(f"/{method}", [make()])[0] == "RESOURCE_EXHAUSTED"
    assert peak_bytes(subject.server) - before < 256 * MIB


def test_many_tensors_and_long_lists_of_numbers_pass(scratch):
    numbers = tensor("int32", [500_000], ints=range(500_000))
    rows = [floats(*range(100))] * 15_000
    scratch.assign("x", pb.Value(optional={"items": [numbers, *rows]}))
    assert len(scratch.read("x").optional.items) == 15_001
