"""`td.Interpreter`: graphs built by tensor index."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensord as td
from tensord.array.catalog import FUNCTIONS
from tensord.ir.elementwise import ELEMENTWISE


def build(s, inputs, nodes, outputs):
    """An interpreter whose first tensors are inputs with these values. It is not yet allocated."""
    interpreter = td.Interpreter(s)
    interpreter.add_tensors(10)
    interpreter.set_inputs(range(len(inputs)))
    interpreter.set_outputs(outputs)
    for index, value in enumerate(inputs):
        interpreter.set_tensor(index, value)
    for op, operands, results, *attributes in nodes:
        interpreter.add_node(op, operands, results, **dict(*attributes))
    return interpreter


def run(s, inputs, nodes, outputs):
    interpreter = build(s, inputs, nodes, outputs)
    interpreter.allocate_tensors()
    interpreter.invoke()
    return [interpreter.get_tensor(index) for index in outputs]


def assign_then_read(s):
    interpreter = td.Interpreter(s)
    assert interpreter.add_tensors(4) == 0
    for index, dtype in enumerate([td.int32, td.int32, td.float32, td.float32]):
        interpreter.set_tensor_type(index, dtype, [])
    interpreter.set_inputs([0, 1, 2])
    interpreter.set_outputs([3])
    interpreter.add_node("assign_variable", [0, 2], [])
    interpreter.add_node("read_variable", [1], [3])
    return interpreter


def invoke(interpreter, *inputs):
    for index, value in enumerate(inputs):
        interpreter.set_tensor(index, value)
    interpreter.invoke()
    return interpreter.get_tensor(3)


@pytest.fixture
def interpreter(s):
    interpreter = assign_then_read(s)
    interpreter.allocate_tensors()
    return interpreter


class TestVariables:
    def test_a_scalar_is_assigned_and_read(self, interpreter):
        assert_array_equal(invoke(interpreter, 1, 1, 1717), np.float32(1717), strict=True)
        assert type(interpreter.get_tensor(3)) is np.ndarray

    def test_reading_an_unset_variable_fails_the_whole_invoke(self, s, interpreter):
        with pytest.raises(td.UninitializedVariableError, match="node 1: variable 2 is unset"):
            invoke(interpreter, 1, 2, 1717)
        assert list(s) == []

    def test_ids_are_read_at_each_invoke(self, s, interpreter):
        steps = [(1, 1, 10), (2, 1, 20), (1, 2, 30), (2, 1, 40), (1, 2, 50)]
        assert [invoke(interpreter, *step) for step in steps] == [10, 10, 20, 30, 40]
        assert {name: float(value) for name, value in s.items()} == {1: 50, 2: 40}

    def test_a_resized_input_gives_the_variable_and_the_output_its_shape(self, s, interpreter):
        invoke(interpreter, 1, 1, 1717)
        interpreter.resize_input(2, [2])
        interpreter.allocate_tensors()
        assert float(s[1]) == 1717
        assert invoke(interpreter, 1, 1, [1717, 2121]).tolist() == [1717, 2121]
        assert s[1].shape == (2,)

    def test_variables_are_the_sessions(self, s, interpreter):
        s[5] = np.float32([1, 2])
        s[1] = np.float32(0)
        held = s[1]
        assert invoke(interpreter, 1, 5, 7).tolist() == [1, 2]
        assert (float(s[1]), float(held)) == (7, 0)

    def test_sessions_share_nothing(self, client, interpreter):
        invoke(interpreter, 1, 1, 1717)
        with client.session() as other:
            second = assign_then_read(other)
            second.allocate_tensors()
            with pytest.raises(td.UninitializedVariableError, match="variable 1 "):
                invoke(second, 2, 1, 0)

    def test_a_variable_keeps_its_dtype(self, s, interpreter):
        s[1] = 5
        with pytest.raises(td.InvalidArgumentError, match="variable 1 is int64"):
            invoke(interpreter, 1, 1, 0.5)

    def test_an_output_of_another_dtype_than_declared_fails_the_invoke(self, s, interpreter):
        s[2] = 5
        with pytest.raises(td.InvalidArgumentError, match=r"node 1: .*int64.*float32"):
            invoke(interpreter, 1, 2, 0.5)
        assert list(s) == [2]

    def test_nodes_run_in_the_order_added(self, s):
        s[1] = 10
        nodes = [
            ("read_variable", [0], [2]),
            ("accumulate_variable", [0, 1], []),
            ("read_variable", [0], [3]),
            ("multiply", [2, 3], [4]),
            ("assign_variable", [0, 4], []),
        ]
        assert run(s, [np.int32(1), 5], nodes, [2, 3]) == [10, 15]
        assert int(s[1]) == 150

    def test_an_id_may_come_from_a_variable(self, s):
        nodes = [("read_variable", [0], [1]), ("read_variable", [1], [2])]
        s.update({1: 10, 2: 20})
        for pointer in (1, 2):
            s[0] = np.int32(pointer)
            assert run(s, [np.int32(0)], nodes, [2]) == [pointer * 10]

    def test_an_invoke_is_one_round_trip(self, s, interpreter, cost):
        with cost(s) as spent:
            for value in range(3):
                invoke(interpreter, 1, 1, value)
        assert spent.round_trips == 3

    def test_a_later_node_that_fails_on_its_values_undoes_a_write(self, s):
        nodes = [("assign_variable", [0, 1], []), ("take", [1, 2], [3])]
        with pytest.raises(IndexError, match="index 2"):
            run(s, [np.int32(1), [1, 2], [2]], nodes, [3])
        assert list(s) == []


class TestAllocation:
    def test_invoke_needs_allocate_tensors(self, session):
        with pytest.raises(td.FailedPreconditionError, match="allocate_tensors"):
            invoke(assign_then_read(session), 1, 1, 0)

    def test_a_real_resize_needs_it_again(self, interpreter):
        interpreter.resize_input(2, [1])
        with pytest.raises(td.FailedPreconditionError, match="allocate_tensors"):
            invoke(interpreter, 1, 1, [0])

    def test_a_resize_to_the_same_shape_changes_nothing(self, interpreter):
        invoke(interpreter, 1, 1, 1717)
        interpreter.resize_input(2, [])
        assert invoke(interpreter) == 1717

    def test_every_input_needs_a_value(self, interpreter):
        with pytest.raises(td.FailedPreconditionError, match="tensor 2 has no value"):
            invoke(interpreter, 1, 1)

    def test_a_failed_invoke_leaves_no_outputs(self, interpreter):
        invoke(interpreter, 1, 1, 0)
        with pytest.raises(td.UninitializedVariableError):
            invoke(interpreter, 1, 2, 0)
        with pytest.raises(td.FailedPreconditionError, match="tensor 3 has no value"):
            interpreter.get_tensor(3)

    @pytest.mark.parametrize(
        ("value", "remedy"), [([1.0], "resize_input"), (np.float64(1), "astype")]
    )
    def test_a_value_must_have_its_tensors_type(self, session, value, remedy):
        with pytest.raises(td.InvalidArgumentError, match=rf"tensor 2 is float32\[\].*{remedy}"):
            assign_then_read(session).set_tensor(2, value)

    def test_arrays_are_copied_in_and_out(self, session):
        given, embedded = np.ones(2), np.ones(2)
        nodes = [("constant", [], [1], {"value": embedded}), ("add", [0, 1], [2])]
        interpreter = build(session, [given], nodes, [2])
        given[:] = embedded[:] = 0
        interpreter.allocate_tensors()
        interpreter.invoke()
        interpreter.get_tensor(2)[:] = 0
        assert interpreter.get_tensor(2).tolist() == [2, 2]

    @pytest.mark.parametrize(
        ("node", "message"),
        [
            (("frobnicate", [0], [3]), "unknown op"),
            (("matmul", [0, 1], [3]), "cannot multiply"),
            (("add", [0], [3]), "add"),
            (("add", [0, 9], [3]), "tensor 9 is no input"),
            (("add", [0, 99], [3]), "no tensor 99"),
            (("add", [0, 0], [3, 4]), "has 1 outputs, not 2"),
            (("sum", [0], [3], {"axis": 5}), "axis"),
            (("sum", [0], [3], {"colour": 5}), "colour"),
            (("read_variable", [0], [3]), "an id is one int32"),
            (("assign_variable", [0], []), "takes 2 inputs"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_the_first_bad_node_is_reported_by_its_index(self, session, node, message):
        nodes = [("unstack", [0], [5, 6]), node, ("also bad", [0], [7])]
        interpreter = build(session, [np.ones(2), np.ones(3)], nodes, [5])
        with pytest.raises(td.InvalidArgumentError, match=f"^node 1: .*{message}"):
            interpreter.allocate_tensors()
        with pytest.raises(td.FailedPreconditionError):
            interpreter.invoke()

    def test_a_node_that_is_bad_for_a_variables_type_is_reported_by_invoke(self, session):
        session[1] = np.ones(3)
        nodes = [("unstack", [1], [2, 3]), ("read_variable", [0], [4]), ("add", [1, 4], [5])]
        with pytest.raises(td.InvalidArgumentError, match=r"^node 2: add: cannot broadcast"):
            run(session, [np.int32(1), np.ones(2)], nodes, [5])


X = np.array([[0.25, 0.5], [0.75, 0.125]], np.float32)
INTS = np.array([[1, 0], [1, 1]], np.int32)
LIST = td.TensorList([X, td.UNSET])
DTYPE = {"dtype": td.float16}
# The operands and attributes of each op that takes more than one float matrix, or less.
CASES = {
    **dict.fromkeys(["add_n", "broadcast_arrays", "concat", "stack", "list"], ([X, X], {})),
    **dict.fromkeys(["matmul", "tensordot", "vecdot"], ([X, X], {})),
    **dict.fromkeys(["empty", "ones", "zeros"], ([], {"shape": [2, 1], **DTYPE})),
    **dict.fromkeys(["cumulative_prod", "cumulative_sum", "expand_dims"], ([X], {"axis": 1})),
    **dict.fromkeys(["zero", "one", "epsilon", "nan_value", "min_value", "max_value"], ([], DTYPE)),
    **dict.fromkeys(["min_finite_value", "max_finite_value"], ([], DTYPE)),
    **dict.fromkeys(["fftfreq", "rfftfreq"], ([], {"n": 4, "d": 0.5})),
    **dict.fromkeys(["meshgrid", "outer", "searchsorted"], ([X[0], X[1]], {})),
    **dict.fromkeys(["nonzero", "unique_all", "unique_counts"], ([INTS], {"size": 3})),
    **dict.fromkeys(["unique_inverse", "unique_values"], ([INTS], {"size": 3})),
    **dict.fromkeys(["avg_pool", "max_pool"], ([X], {"kernel_size": [2]})),
    "conv": ([X, X[None]], {"padding": 1}),
    "cholesky": ([X @ X.T], {}),
    "cross": ([np.float32([1, 2, 3]), np.float32([0, 1, 5])], {}),
    "einsum": ([X, X], {"subscripts": "ij,kj"}),
    "matrix_power": ([X], {"n": 3}),
    "repeat": ([X], {"repeats": 2}),
    "min_positive_normal_value": ([], DTYPE),
    "arange": ([], {"start": 1, "stop": 4}),
    "astype": ([X], DTYPE),
    "attention": ([X, X, X], {"is_causal": True}),
    "broadcast_to": ([X], {"shape": (3, 2, 2)}),
    "check_dtype": ([X], {"dtype": td.float32}),
    "clip": ([X], {"min": 0.3, "max": 0.6}),
    "constant": ([], {"value": np.float32(1.5)}),
    "eye": ([], {"n_rows": 2}),
    "full": ([], {"shape": 2, "fill_value": np.int8(3)}),
    "full_like": ([X], {"fill_value": 2}),
    "imag": ([X * 1j], {}),
    "layer_norm": ([X, X[0], X[1]], {}),
    "linspace": ([], {"start": 0, "stop": 1, "num": 3}),
    "list_append": ([LIST, X], {}),
    "list_get": ([LIST], {"index": 0}),
    "list_set": ([LIST, X], {"index": 1}),
    "list_stack": ([LIST], {}),
    "moveaxis": ([X], {"source": 0, "destination": 1}),
    "one_hot": ([INTS], {"num_classes": 3}),
    "permute_dims": ([X], {"axes": [1, 0]}),
    "reshape": ([X], {"shape": [-1]}),
    "rms_norm": ([X, X[0]], {}),
    "roll": ([X], {"shift": 1}),
    "scalar": ([], {"value": 4, **DTYPE}),
    "scalar_like": ([X], {"value": 4}),
    "squeeze": ([X[:1]], {"axis": 0}),
    "take": ([X, INTS[0]], {"axis": 0}),
    "take_along_axis": ([X, INTS], {}),
    "tile": ([X], {"repetitions": [2, 1]}),
    "top_k": ([X], {"k": 1}),
    "where": ([X > 0.3, X, -X], {}),
}


def case(op):
    if op in CASES:
        return CASES[op]
    if op in ELEMENTWISE:
        kinds = ELEMENTWISE[op].kinds
        return [X if "f" in kinds else INTS if "i" in kinds else INTS > 0] * ELEMENTWISE[
            op
        ].arity, {}
    parameters = inspect.signature(FUNCTIONS[op]).parameters
    return [X] * (2 if "x2" in parameters else 1), {}


@pytest.mark.parametrize("op", sorted(FUNCTIONS))
def test_every_op_can_be_a_node(request, op):
    session = request.getfixturevalue("strict_session" if op == "conv" else "session")
    operands, attributes = case(op)
    direct = session.run(op, *operands, **attributes)
    expected = [x.numpy() for x in (direct if isinstance(direct, tuple) else [direct])]
    outputs = range(len(operands), len(operands) + len(expected))
    actual = run(session, operands, [(op, range(len(operands)), outputs, attributes)], outputs)
    assert repr(actual) == repr(expected)


def test_the_ops_are_the_public_functions():
    public = {
        name for module in (td, td.fft, td.linalg, td.nn, td.constants) for name in dir(module)
    }
    variants = {"list", "list_append", "list_get", "list_set", "list_stack", "optional"}
    assert FUNCTIONS.keys() - public == {"check_dtype", "constant", *variants}


def test_a_small_network_matches_numpy(s):
    nodes = [
        ("matmul", [0, 1], [2]),
        ("subtract", [2, 0], [3]),
        ("relu", [3], [4]),
        ("top_k", [4], [5, 6], {"k": 1}),
    ]
    hidden = np.maximum(X @ X.T - X, 0)
    values, indices = run(s, [X, X.T], nodes, [5, 6])
    assert_array_equal(values, hidden.max(axis=1, keepdims=True), strict=True)
    assert_array_equal(indices, hidden.argmax(axis=1, keepdims=True))
