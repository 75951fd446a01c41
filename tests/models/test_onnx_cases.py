"""ONNX's own operator tests: each that plain ONNX Runtime passes must pass through the server.

Run with -s to list those left out.
"""

import warnings
from collections import defaultdict

import makers
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.backend.test.case.node import collect_testcases

import tensord as td

pytestmark = pytest.mark.slow

CARRIED = {"bool", "string", "float16", "bfloat16", "float", "double", "complex64", "complex128"}
CARRIED |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
RANDOM, RUNTIME_FAILS = "its results are random", "plain ONNX Runtime fails it"


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def check(case, run):
    """Raises unless `run` gives the case's outputs, as a list, for its inputs by name."""
    names = [port.name for port in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        results = run(dict(zip(names, map(as_array, inputs), strict=True)))
        check_value(case, results, list(outputs))


def check_value(case, actual, expected):
    expected = as_array(expected)
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            check_value(case, *pair)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind in "OU":
        assert encoded(actual).tolist() == encoded(expected).tolist()
    elif expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)


def encoded(strings):
    items = [item.encode() if isinstance(item, str) else item for item in strings.flat]
    return np.array(items, object).reshape(strings.shape)


def runtime_passes(case):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        plain = ort.InferenceSession(case.model.SerializeToString(), options)
        check(case, lambda inputs: plain.run(None, inputs))
    except Exception:
        return False
    return True


def foreign_type(graph):
    """A type among the inputs and outputs that tensord does not carry, or None."""
    inputs = [
        port.type.optional_type.elem_type if port.type.HasField("optional_type") else port.type
        for port in graph.input
    ]
    for type_ in [*inputs, *(port.type for port in graph.output)]:
        if not type_.HasField("tensor_type"):
            return type_.WhichOneof("value").removesuffix("_type")
        element = onnx.TensorProto.DataType.Name(type_.tensor_type.elem_type).lower()
        if element not in CARRIED:
            return element
    return None


def serve(client, case):
    model = client.model("case")

    def run(inputs):
        given = {n: encoded(x) if x.dtype.kind in "OU" else x for n, x in inputs.items()}
        outputs = model(**given)
        return [outputs[port.name].numpy() for port in case.model.graph.output]

    check(case, run)


def test_every_case_that_the_runtime_passes_and_whose_types_are_carried_passes(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    passed, failed, left_out = [], {}, defaultdict(list)
    with td.local(models=tmp_path) as client:
        for case in cases:
            if "bernoulli" in case.name:
                left_out[RANDOM].append(case.name)
                continue
            if not runtime_passes(case):
                left_out[RUNTIME_FAILS].append(case.name)
                continue
            makers.write(tmp_path / "case.onnx", case.model.SerializeToString())
            if foreign := foreign_type(case.model.graph):
                with pytest.raises(td.Error, match=r"must be tensors of|is optional"):
                    client.load_model("case")
                left_out[foreign].append(case.name)
                continue
            try:
                client.load_model("case")
                serve(client, case)
                passed.append(case.name)
            except (td.Error, AssertionError) as error:
                failed[case.name] = str(error)

    print(f"\n{len(passed)} of {len(cases)} passed. Left out:")
    for reason, names in sorted(left_out.items()):
        print(f"{reason} ({len(names)}): {' '.join(names)}")
    assert failed == {}
    assert set(left_out) == {RANDOM, RUNTIME_FAILS, "optional", "sequence"}
    assert left_out["optional"] == ["test_if_opt"]  # Of a sequence.
    assert len(passed) > 1500
