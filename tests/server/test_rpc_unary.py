"""Each unary call."""

import numpy as np
import pytest
from raw import (
    INVALID,
    NOT_FOUND,
    PRECONDITION,
    Session,
    attribute,
    floats,
    node,
    packed,
    refused,
    tensor,
    unpacked,
)


def test_a_named_session_is_reopened_with_the_types_of_its_variables(runtime):
    with runtime.session(name="reopened") as first:
        first.assign("x", floats(1, 2))
        first.call("CloseSession")
        again = runtime.call("CreateSession", name="reopened", must_exist=True)
        assert again.session == first.id
        assert [(v.name, v.value) for v in again.variables] == [("x", tensor("float32", [2]))]
        assert Session(runtime, "reopened").read("x") == floats(1, 2)


def test_a_fork_shares_no_later_write_and_outlives_its_parent(runtime):
    with runtime.session() as parent:
        parent.assign("x", floats(1))
        fork = runtime.session(parent=parent.id)
        parent.assign("x", floats(2))
        fork.assign("y", floats(3))
        assert parent.contents() == {"x": floats(2)}
    with fork:
        assert fork.contents() == {"x": floats(1), "y": floats(3)}


def test_a_session_cannot_be_reopened_with_another_parent(runtime, scratch):
    with runtime.session(name="orphan"), refused(PRECONDITION, "is no fork"):
        runtime.session(name="orphan", parent=scratch.id)


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"name": "absent", "must_exist": True}, NOT_FOUND, "no session 'absent'"),
        ({"parent": "absent"}, NOT_FOUND, "no session 'absent'"),
        ({"compile": "always"}, INVALID, "auto, strict, never, not 'always'"),
        ({"ttl_seconds": -1}, INVALID, "ttl"),
        ({"ttl_seconds": float("nan")}, INVALID, "ttl"),
        ({"name": "n" * 1025}, INVALID, "1024"),
    ],
)
def test_a_bad_request_creates_no_session(runtime, fields, code, cause):
    before = runtime.session_ids()
    with refused(code, cause):
        runtime.session(**fields)
    assert set(runtime.session_ids()) <= set(before)


def test_sessions_are_listed_oldest_first(runtime):
    with runtime.session(name="elder") as elder:
        elder.assign("x", floats(1, 2, 3))
        with runtime.session(parent="elder") as younger:
            *_, first, second = runtime.call("ListSessions").sessions
    assert (first.id, first.name, first.HasField("ttl_seconds")) == (elder.id, "elder", False)
    assert (second.id, second.parent, second.ttl_seconds) == (younger.id, "elder", 600)
    assert (second.variables, second.variable_bytes) == (1, 12)


def test_a_variable_may_change_its_shape_but_not_its_dtype(scratch):
    scratch.assign("x", floats(1))
    scratch.assign("x", floats(1, 2))
    with refused(INVALID, "'x' is float32, but the value is float64"):
        scratch.assign("x", packed(np.zeros(2)))
    assert scratch.read("x") == floats(1, 2)


def test_a_deleted_variable_is_unset_and_may_take_another_dtype(scratch):
    scratch.assign("x", floats(1))
    scratch.call("DeleteVariable", name="x")
    for method in ("ReadVariable", "DeleteVariable"):
        with refused(NOT_FOUND, "variable 'x' is unset"):
            scratch.call(method, name="x")
    scratch.assign("x", packed(np.int8(1)))
    assert scratch.read("x") == packed(np.int8(1))


def test_variables_are_listed_in_the_order_of_their_first_assignment(scratch):
    for name in ("b", "a", "b"):
        scratch.assign(name, floats(1))
    assert list(scratch.contents()) == ["b", "a"]
    (listed,) = scratch.call("ListVariables", names=["a", "unset"]).variables
    assert (listed.name, listed.value) == ("a", tensor("float32", [1]))


def test_an_id_differs_from_the_texts_that_look_like_it(scratch):
    values = {"#7": floats(1), "7": floats(2), "##7": floats(3)}
    for name, value in values.items():
        scratch.assign(name, value)
    assert scratch.contents() == values
    assert scratch.run([node("read_variable", 0)], [1], [packed(np.int32(7))]) == [floats(1)]


@pytest.mark.parametrize(("name", "cause"), [("", "1024"), ("n" * 1025, "1024"), ("#x", "double")])
def test_a_bad_name_is_refused(scratch, name, cause):
    with refused(INVALID, cause):
        scratch.assign(name, floats(1))


def test_an_op_takes_variables_values_and_attributes(scratch):
    scratch.assign("m", tensor("float32", [2, 2], floats=[1, 2, 3, 4]))
    assert scratch.run_op("matmul", "m", floats(1, 10)) == floats(21, 43)
    assert scratch.run_op("sum", "m", attributes={"axis": attribute(0)}) == floats(4, 6)


def test_an_op_promotes_its_operands(scratch):
    result = scratch.run_op("add", packed(np.int32([1])), floats(0.5), as_numbers=True)
    assert result == tensor("float64", [1], floats=[1.5])


def test_an_op_assigns_its_result_instead_of_returning_it(scratch):
    scratch.assign("x", floats(1))
    assert scratch.run_op("add", "x", floats(2), assign_to="x").WhichOneof("kind") is None
    assert scratch.read("x") == floats(3)


@pytest.mark.parametrize("mode", ["auto", "strict", "never"])
def test_a_graph_runs_its_nodes_in_order(runtime, mode):
    nodes = [
        node("accumulate_variable", 0, name="total"),
        node("read_variable", name="total"),
        node("multiply", 2, 2),
        node("assign_variable", 3, name="square"),
    ]
    with runtime.session(compile=mode) as session:
        assert session.run(nodes, [3, 0], [floats(2)]) == [floats(4), floats(2)]
        assert session.run(nodes, [3, 0], [floats(1)]) == [floats(9), floats(1)]
        assert session.contents() == {"total": floats(3), "square": floats(9)}


def test_the_counters_and_the_cache_show_a_compile_and_its_hits(runtime):
    before = runtime.call("GetStats").counters
    with runtime.session(compile="strict") as session:
        session.assign("x", packed(np.zeros(37, np.float32)))
        for _ in range(3):
            assert unpacked(session.run_op("cosh", "x")).tolist() == [1] * 37
        own, after = session.call("GetStats").counters, runtime.call("GetStats").counters
    assert (own["compiles"], own["compiled_runs"], own["variable_bytes"]) == (1, 3, 148)
    assert after["compiles"] - before["compiles"] == 1
    latest = runtime.call("ListCache").entries[0]
    assert (latest.program, latest.tier, latest.hits) == ("cosh", "compiled", 2)
    assert "float32[37]" in latest.signature
