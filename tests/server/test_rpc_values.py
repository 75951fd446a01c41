"""Values come back as they were sent."""

import struct

import ml_dtypes
import numpy as np
import pytest
from raw import EXHAUSTED, floats, node, packed, refused, tensor, unpacked

from tensord.v1 import runtime_pb2 as pb

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
UNSET = pb.Value(unset={})


def assert_same(scratch, as_list, as_bytes):
    """Whichever form goes in, both come out."""
    for sent in (as_list, as_bytes):
        scratch.assign("x", sent)
        assert scratch.read("x") == as_bytes
        assert scratch.read("x", as_numbers=True) == as_list


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_are_exact_to_their_limits(scratch, dtype):
    limits = np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, limits.max - 1, limits.max]
    listed = tensor(dtype, [4], **{"uints" if dtype == "uint64" else "ints": numbers})
    assert_same(scratch, listed, packed(np.array(numbers, dtype)))


@pytest.mark.parametrize("dtype", REALS)
def test_floats_are_exact_to_their_limits(scratch, dtype):
    limits = ml_dtypes.finfo(dtype)
    numbers = [-0.0, 1.5, float(limits.max), float(limits.smallest_subnormal), -np.inf]
    assert_same(scratch, tensor(dtype, [5], floats=numbers), packed(np.array(numbers, dtype)))


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_numbers_are_listed_in_pairs(scratch, dtype):
    listed = tensor(dtype, [2], floats=[1, 2, 3, -4])
    assert_same(scratch, listed, packed(np.array([1 + 2j, 3 - 4j], dtype)))


def test_bools_are_the_bytes_0_and_1(scratch):
    assert_same(
        scratch, tensor("bool", [2], bools=[True, False]), tensor("bool", [2], data=b"\1\0")
    )


def test_strings_are_any_bytes(scratch):
    strings = [b"", b"nul\0", b"\xff\xfe"]
    data = struct.pack("<3Q", 0, 4, 2) + b"".join(strings)
    assert_same(scratch, tensor("string", [3], strings=strings), tensor("string", [3], data=data))


@pytest.mark.parametrize("field", ["ints", "uints"])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "bfloat16"])
def test_a_list_of_integers_fills_any_dtype_that_holds_them(scratch, dtype, field):
    scratch.assign("x", tensor(dtype, [2], **{field: [0, 200]}))
    assert scratch.read("x") == packed(np.array([0, 200], dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_bit_pattern_of_a_half_comes_back(scratch, dtype):
    every = tensor(dtype, [1 << 16], data=np.arange(1 << 16, dtype="<u2").tobytes())
    scratch.assign("x", every)
    assert scratch.read("x") == every


@pytest.mark.parametrize("mode", ["strict", "never"])
@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0), (1, 12, 0, 64)], ids=str)
def test_scalars_and_empty_tensors_keep_their_shapes(runtime, shape, mode):
    ones = np.ones(shape, np.int16)
    with runtime.session(compile=mode) as session:
        assert_same(session, tensor("int16", shape, ints=[1] * ones.size), packed(ones))
        assert session.run_op("negative", "x") == packed(-ones)


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *REALS, *COMPLEX, "string"])
def test_an_empty_tensor_keeps_its_dtype(scratch, dtype):
    assert_same(scratch, tensor(dtype, [2, 0]), tensor(dtype, [2, 0]))


def list_of(*items):
    return pb.Value(list={"items": items, "dtype": "float32"})


VARIANTS = {
    "unset": UNSET,
    "empty list": list_of(),
    "ragged list": list_of(floats(1), UNSET, floats(2, 3)),
    "nested list": list_of(list_of(floats(1)), list_of()),
    "none": pb.Value(optional={}),
    "some": pb.Value(optional={"items": [floats(1), packed(np.int8(2))]}),
    "dict": pb.Value(dict={"entries": [{"name": "w", "value": list_of(floats(1))}]}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_keeps_its_structure(scratch, name):
    scratch.assign("v", VARIANTS[name])
    assert scratch.read("v") == VARIANTS[name]
    assert scratch.run([], [0], [VARIANTS[name]]) == [VARIANTS[name]]


def test_ops_take_and_return_variants(scratch):
    total = scratch.run_op("add_n", list_of(floats(5), UNSET), list_of(floats(1), UNSET))
    assert total == list_of(floats(6), UNSET)


@pytest.fixture(scope="module", params=[5, 64], ids="{}MiB".format)
def large(request):
    return np.arange(request.param << 18, dtype=np.int32)


def test_a_large_tensor_is_assigned_and_read(scratch, large):
    scratch.assign("x", packed(large))
    assert np.array_equal(unpacked(scratch.read("x")), large)


def test_a_large_tensor_goes_through_an_op(scratch, large):
    assert np.array_equal(unpacked(scratch.run_op("negative", packed(large))), -large)


def test_a_large_tensor_goes_through_a_graph(scratch, large):
    (result,) = scratch.run([node("negative", 0)], [1], [packed(large)])
    assert np.array_equal(unpacked(result), -large)


def test_a_large_tensor_is_a_constant_in_a_graph(scratch, large):
    (result,) = scratch.run([node("constant", value=packed(large)), node("negative", 0)], [1])
    assert np.array_equal(unpacked(result), -large)


def test_a_large_tensor_goes_through_the_stream_in_chunks(scratch, stream, large):
    program = pb.Program(
        graph={"nodes": [node("negative", 0)], "outputs": [1]},
        parameters=[{"dtype": "int32", "shape": large.shape}],
    )
    call = {"program": 1, "arguments": [b""]}
    stream.send(stream.command(scratch, call=call, attachments=[large.nbytes]), define={1: program})
    stream.upload(large.tobytes(), chunk_bytes=999_999)
    (size,) = stream.receive().attachments
    assert np.array_equal(np.frombuffer(stream.download(size), np.int32), -large)


def test_a_reply_too_large_for_a_message_is_refused_before_anything_is_written(scratch):
    nodes = [node("zeros", shape=(257 << 20,), dtype="uint8"), node("assign_variable", 0, name="x")]
    with refused(EXHAUSTED, "a message's limit of 256 MiB"):
        scratch.run(nodes, [1], [floats(1)])
    assert scratch.contents() == {}
