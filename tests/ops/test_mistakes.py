"""A mistake raises at its line, and the message names the op and the operands."""

import numpy as np
import pytest

import tensord as td
from tensord.ir.rules import infer
from tensord.ir.types import TensorType


def ones(dtype, *shape):
    """Of host data: a lazy tensor that outlives a test would be computed by any `td.sync()`."""
    return td.asarray(np.ones(shape, dtype))


X, Y, EMPTY = ones(td.float32, 2, 3), ones(td.float32, 4, 5), ones(td.float32, 0, 3)
CUBE, INDICES, FLAGS = ones(td.bfloat16, 2, 3, 4), ones(td.int32, 2), ones(td.bool, 2)
WAVES, WORDS = ones(td.complex64, 2), td.asarray([b"a", b"b"])

# The mistake, the op that its message starts with, and what else the message has.
MISTAKES = [
    (lambda: X + Y, "add", "float32[2, 3] with float32[4, 5]"),
    (lambda: np.ones((4, 5), td.float32) - X, "subtract", "float32[4, 5] with float32[2, 3]"),
    (lambda: X & X, "bitwise_and", "float32"),
    (lambda: -FLAGS, "negative", "bool"),
    (lambda: WAVES < WAVES, "less", "complex64"),
    (lambda: WORDS + WORDS, "add", "string"),
    (lambda: WORDS == INDICES, "equal", "string with int32"),
    (lambda: td.positive(WORDS), "positive", "string"),
    (lambda: (+INDICES).__iadd__(0.5), "add", "float64 into a tensor of int32"),
    (lambda: (+X).__iadd__(X[None]), "add", "float32[1, 2, 3]"),
    (lambda: td.where(FLAGS, X, 0), "where", "float32[2, 3]"),
    (lambda: td.clip(X, Y), "clip", "float32[4, 5]"),
    (lambda: td.clip(INDICES, 0.5), "clip", "int32"),
    (lambda: X @ Y, "matmul", "float32[2, 3] by float32[4, 5]: 3 != 4"),
    (lambda: X @ 2, "matmul", "[2, 3]"),
    (lambda: WORDS @ X, "matmul", "string with float32"),
    (lambda: CUBE @ td.ones((5, 4, 3), dtype=td.bfloat16), "matmul", "bfloat16[5, 4, 3]: 2 != 5"),
    (lambda: td.vecdot(X, Y), "vecdot", "float32[4, 5]"),
    (lambda: td.tensordot(X, Y, axes=1), "tensordot", "float32[4, 5]"),
    (lambda: td.tensordot(X, Y, axes=-1), "tensordot", "-1"),
    (lambda: td.tensordot(X, Y, axes=[[0]]), "tensordot", "[[0]]"),
    (lambda: td.matrix_transpose(FLAGS), "matrix_transpose", "bool[2]"),
    (lambda: td.asarray([[1], [2, 3]]), "asarray", "cannot make a tensor"),
    (lambda: td.asarray([1], dtype="float"), "asarray", "unknown dtype 'float'"),
    (lambda: td.asarray([1], dtype=dict), "asarray", "unknown dtype"),
    (lambda: td.asarray([2**70]), "asarray", str(2**70)),
    (lambda: td.astype(WAVES, td.float32), "astype", "complex64[2]"),
    (lambda: td.astype(WORDS, td.int32), "astype", "string[2]"),
    (lambda: td.zeros((2, -1)), "zeros", "(2, -1)"),
    (lambda: td.ones(2.5), "ones", "2.5"),
    (lambda: td.full(2, X), "full", "float32[2, 3]"),
    (lambda: td.arange(0, 5, 0), "arange", "by 0"),
    (lambda: td.arange("5"), "arange", "5"),
    (lambda: td.linspace(0, 1, -1), "linspace", "-1"),
    (lambda: td.eye(-2), "eye", "-2"),
    (lambda: td.tril(FLAGS), "tril", "bool[2]"),
    (lambda: td.reshape(X, (4, 2)), "reshape", "float32[2, 3] to [4, 2]"),
    (lambda: td.reshape(X, (-1, 4)), "reshape", "float32[2, 3] to [-1, 4]"),
    (lambda: td.reshape(X, (-1, -1)), "reshape", "float32[2, 3]"),
    (lambda: td.broadcast_to(X, (2, 4)), "broadcast_to", "float32[2, 3]"),
    (lambda: td.broadcast_arrays(X, Y), "broadcast_arrays", "[4, 5]"),
    (lambda: td.permute_dims(X, (0, 0)), "permute_dims", "float32[2, 3]"),
    (lambda: td.moveaxis(X, 2, 0), "moveaxis", "float32[2, 3]"),
    (lambda: td.expand_dims(X, axis=3), "expand_dims", "float32[2, 3]"),
    (lambda: td.squeeze(X, axis=0), "squeeze", "float32[2, 3]"),
    (lambda: td.concat([X, Y]), "concat", "float32[2, 3] and float32[4, 5]"),
    (lambda: td.concat([X, X], axis=2), "concat", "float32[2, 3]"),
    (lambda: td.concat([]), "concat", "at least one"),
    (lambda: td.stack([X, Y]), "stack", "float32[2, 3] and float32[4, 5]"),
    (lambda: td.unstack(X, axis=2), "unstack", "float32[2, 3]"),
    (lambda: td.flip(X, axis=2), "flip", "float32[2, 3]"),
    (lambda: td.roll(X, (1, 2), axis=0), "roll", "float32[2, 3]"),
    (lambda: td.tile(X, (-1,)), "tile", "float32[2, 3]"),
    (lambda: td.take(X, INDICES), "take", "float32[2, 3]"),
    (lambda: td.take(X, FLAGS, axis=0), "take", "bool[2]"),
    (lambda: td.take_along_axis(X, INDICES), "take_along_axis", "int32[2]"),
    (lambda: td.take_along_axis(INDICES, FLAGS), "take_along_axis", "bool[2]"),
    (lambda: td.sum(X, axis=2), "sum", "float32[2, 3]"),
    (lambda: td.sum(WORDS), "sum", "string[2]"),
    (lambda: td.mean(CUBE, axis=(0, -3)), "mean", "bfloat16[2, 3, 4]"),
    (lambda: td.std(X, axis=1.0), "std", "float32[2, 3]"),
    (lambda: td.max(EMPTY), "max", "float32[0, 3]"),
    (lambda: td.argmin(EMPTY, axis=0), "argmin", "float32[0, 3]"),
    (lambda: td.argmax(X, axis=(0, 1)), "argmax", "float32[2, 3]"),
    (lambda: td.cumulative_sum(X), "cumulative_sum", "float32[2, 3]"),
    (lambda: td.sort(WAVES), "sort", "complex64[2]"),
    (lambda: td.argsort(X, axis=2, descending=True), "argsort", "float32[2, 3]"),
    (lambda: td.nn.softmax(X, axis=2), "softmax", "float32[2, 3]"),
    (lambda: td.nn.gelu(X, approximate="fast"), "gelu", "'fast'"),
    (lambda: td.nn.layer_norm(X, (2,)), "layer_norm", "float32[2, 3]"),
    (lambda: td.nn.layer_norm(X, bias=X[:, :1]), "layer_norm", "float32[2, 1]"),
    (lambda: td.nn.rms_norm(X, weight=X), "rms_norm", "float32[2, 3]"),
    (lambda: td.nn.attention(X, Y, Y), "attention", "float32[4, 5]"),
    (lambda: td.nn.top_k(X, 4), "top_k", "float32[2, 3]"),
    (lambda: td.nn.top_k(X, 1.5), "top_k", "1.5"),
    (lambda: td.nn.one_hot(X, 3), "one_hot", "float32[2, 3]"),
    (lambda: td.linalg.inv(X), "inv", "square"),
    (lambda: td.linalg.svd(FLAGS), "svd", "rank 2"),
    (lambda: td.linalg.det(WORDS[None]), "det", "string"),
    (lambda: td.linalg.solve(X[:, :2], Y), "solve", "2 equations cannot have 4"),
    (lambda: td.linalg.qr(X, mode="r"), "qr", "'r'"),
    (lambda: td.linalg.svd(td.ones((1 << 20, 1))), "svd", "over 268435456 elements"),
    (lambda: td.linalg.matrix_power(X, 2), "matrix_power", "float32[2, 3]"),
    (lambda: td.linalg.matrix_norm(X, ord=3), "matrix_norm", "not 3"),
    (lambda: td.linalg.cross(Y, Y), "cross", "size 3"),
    (lambda: td.fft.fft(X, n=0), "fft", "0 points"),
    (lambda: td.fft.fft(X, norm="both"), "fft", "'both'"),
    (lambda: td.fft.rfft(WAVES), "rfft", "complex64[2]"),
    (lambda: td.fft.fftn(X, s=(2,), axes=(0, 1)), "fftn", "differ in length"),
    (lambda: td.einsum("ij,jk", X, Y), "einsum", "3 != 4"),
    (lambda: td.einsum("ii", X), "einsum", "both 2 and 3"),
    (lambda: td.einsum("ij->k", X), "einsum", "'k'"),
    (lambda: td.einsum("i", X), "einsum", "rank 2"),
    (lambda: td.einsum("i,j", FLAGS), "einsum", "1 operands"),
    (lambda: td.searchsorted(X, 1), "searchsorted", "float32[2, 3]"),
    (lambda: td.searchsorted(INDICES, 1, side="up"), "searchsorted", "'up'"),
    (lambda: td.nonzero(1), "nonzero", "scalar"),
    (lambda: td.unique_values(X, size=-1), "unique_values", "-1"),
    (lambda: td.repeat(X, -1), "repeat", "-1 times"),
    (lambda: td.repeat(X, INDICES), "repeat", "int32[2]"),
    (lambda: td.diff(X, n=-1), "diff", "-1"),
    (lambda: td.meshgrid(INDICES, indexing="yx"), "meshgrid", "'yx'"),
    (lambda: td.finfo(td.int8), "finfo", "int8"),
    (lambda: td.isdtype(td.int8, "whole"), "isdtype", "'whole'"),
    (lambda: td.broadcast_shapes((2,), (3,)), "broadcast_shapes", "2 != 3"),
    (lambda: X[2], "gather", "index 2 is out of bounds for axis 0 with size 2"),
    (lambda: X[2**64], "gather", str(2**64)),
    (lambda: X[0, 0, 0], "gather", "float32[2, 3]"),
    (lambda: X[..., ...], "gather", "one ellipsis"),
    (lambda: X[0.5], "gather", "float64[]"),
    (lambda: X[:0.5], "gather", "0.5"),
    (lambda: X[::0], "gather", "step"),
    (lambda: X[:, FLAGS], "gather", "bool[2]"),
    (lambda: X[INDICES, [0, 1, 2]], "gather", "[2] with [3]"),
    (lambda: X.at[0].set(Y), "at[...].set", "float32[4, 5]"),
    (lambda: X.at[FLAGS].add(Y[0]), "at[...].add", "float32[5]"),
    (lambda: X.at[:, -4].max(1), "at[...].max", "index -4"),
    (lambda: INDICES.at[0].add(0.5), "at[...].add", "float64 into a tensor of int32"),
    (lambda: WAVES.at[0].min(1), "at[...].min", "complex64"),
    (lambda: WORDS.at[0].add(b"a"), "at[...].add", "string"),
]


@pytest.mark.parametrize(("mistake", "op", "detail"), MISTAKES, ids=[row[1] for row in MISTAKES])
def test_a_mistake_raises_at_once_and_names_the_op(mistake, op, detail):
    with pytest.raises(td.InvalidArgumentError) as caught:
        mistake()
    assert str(caught.value).startswith(f"{op}: ")
    assert detail in str(caught.value)


def fourier(**changed):
    return "fourier", {"axes": (0,), "kind": "fftn", "lengths": (2,), "norm": "ortho"} | changed


# Nodes that no function records, but that a hand-written graph can hold.
BAD_NODES = [
    ([WAVES], *fourier(kind="fftshift")),
    ([WAVES], *fourier(lengths=(1 << 40,))),
    ([WAVES], *fourier(axes=(), lengths=())),
    ([WAVES], *fourier(axes=(-1,))),
    ([CUBE], "svd", {"full": False, "vectors": True}),
    ([X], "qr", {"full": "yes"}),
    ([X, X], "qr", {"full": True}),
    ([ones(td.float32, 2, 2), ones(td.float32, 3, 2, 2)], "solve", {}),
    ([X], "top_places", {"k": 4, "largest": True}),
    ([X], "top_places", {"k": 1.5, "largest": True}),
    ([FLAGS], "true_places", {"size": -1}),
    ([INDICES], "true_places", {"size": 1}),
    ([INDICES, X], "searchsorted", {"side": "left"}),
]


@pytest.mark.parametrize(("operands", "op", "attributes"), BAD_NODES)
def test_a_rule_refuses_what_its_kernel_cannot_take(operands, op, attributes):
    types = tuple(TensorType(x.dtype, x.shape) for x in operands)
    with pytest.raises(td.InvalidArgumentError, match=f"^{op}: "):
        infer(op, types, tuple(attributes.items()))


def test_a_huge_order_of_differences_is_refused_before_anything_is_recorded():
    with pytest.raises(td.ResourceExhaustedError, match="above the limit"):
        td.diff(td.zeros(1 << 40), n=1 << 39)


def test_a_decomposition_is_admitted_by_its_scratch_and_not_its_result(session):
    with pytest.raises(td.ResourceExhaustedError):
        td.linalg.svdvals(td.ones((16_000, 16_000), dtype=td.float32)).numpy()


def test_a_composed_function_speaks_of_its_own_operands():
    with pytest.raises(td.InvalidArgumentError) as caught:
        td.nn.softmax(CUBE, axis=3)
    assert str(caught.value) == (
        "softmax: axis 3 is out of bounds for rank 3 (given bfloat16[2, 3, 4])"
    )


def test_an_index_out_of_range_is_an_index_error_too():
    with pytest.raises(IndexError):
        X[2]


@pytest.mark.parametrize("index", [-1, 3])
def test_one_hot_fails_the_step_for_an_index_outside_the_classes(s, index):
    with pytest.raises(td.InvalidArgumentError, match=f"one_hot: index {index} is out of bounds"):
        td.nn.one_hot([0, index], 3).numpy()
