"""Questions about dtypes and the namespace, devices, and DLPack."""

import importlib
import itertools

import array_api_strict as strict
import numpy as np
import pytest

import tensord as td
from ops.drawing import STANDARD_DTYPES, Draw

KINDS = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
KINDS += ["complex floating", ("bool", "complex floating")]


def theirs(dtype):
    return getattr(strict, dtype.name)


@pytest.mark.parametrize("dtype", STANDARD_DTYPES[1:], ids=str)
def test_limits_are_the_standards_as_python_numbers(dtype):
    name = "iinfo" if dtype.kind in "iu" else "finfo"
    info, wanted = getattr(td, name)(td.zeros(1, dtype=dtype)), getattr(strict, name)(theirs(dtype))
    assert repr(info._replace(dtype=theirs(info.dtype))._asdict()) == repr(vars(wanted))


def test_bfloat16_is_a_real_float_with_limits():
    assert td.finfo(td.bfloat16)[:2] == (16, 2**-7)
    assert td.isdtype(td.bfloat16, "real floating")
    assert not td.isdtype(td.string, ("numeric", "bool"))


def test_kinds_are_the_standards():
    info = td.__array_namespace_info__()
    for kind in KINDS:
        wanted = strict.__array_namespace_info__().dtypes(kind=kind).keys()
        assert {dtype.name for dtype in STANDARD_DTYPES if td.isdtype(dtype, kind)} == wanted
        assert info.dtypes(kind=kind) == {name: getattr(td, name) for name in wanted}


def test_dtypes_promote_and_cast_as_in_numpy():
    for a, b in itertools.product(STANDARD_DTYPES, repeat=2):
        assert td.result_type(a, td.zeros((), dtype=b)) == np.result_type(a, b)
        assert td.can_cast(a, b) is np.can_cast(a, b)
    for dtype, number in itertools.product(STANDARD_DTYPES, [True, 1, 1.0, 1j]):
        assert td.result_type(number, dtype) == np.result_type(number, dtype)


def test_shapes_broadcast_as_in_numpy():
    for d in map(Draw, range(30)):
        shape = d.shape()
        shapes = [d.narrowed(shape) for _ in range(d.integer(0, 3))]
        assert td.broadcast_shapes(*shapes) == np.broadcast_shapes(*shapes)


def test_the_default_device_is_the_current_session(session):
    info = td.__array_namespace_info__()
    assert info.devices() == (info.default_device(),) == (session,)
    assert info.default_dtypes()["real floating"] == td.zeros(1).dtype
    assert info.default_dtypes()["indexing"] == td.argmax([1]).dtype


def test_a_tensor_gives_its_namespace_for_known_versions_only():
    x = td.asarray(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is td
    with pytest.raises(ValueError, match=r"not '2020\.10'"):
        x.__array_namespace__(api_version="2020.10")


@pytest.mark.parametrize("name", ["linalg", "fft"])
def test_an_extension_is_a_module_with_the_standards_names(name):
    module = importlib.import_module(f"tensord.{name}")
    assert module is getattr(td, name)
    assert set(getattr(strict, name).__all__) <= set(module.__all__) <= set(dir(module))


def test_to_device_takes_a_value_to_another_session(client, session):
    session["x"] = [1, 2]
    with client.session() as other:
        other["y"] = [10, 20]
        for moved in (session["x"].to_device(other), td.from_dlpack(session["x"], device=other)):
            assert moved.device is other
            assert (moved + other["y"]).tolist() == [11, 22]


def test_dlpack_carries_values_both_ways_and_shares_no_memory(session):
    source = np.arange(3.0)
    x = td.from_dlpack(source)
    source[0] = np.from_dlpack(x)[1] = 9
    assert np.from_dlpack(x + 1).tolist() == [1, 2, 3]
    assert x.__dlpack_device__() == source.__dlpack_device__()
    with pytest.raises(ValueError, match="needs a copy"):
        td.from_dlpack(source, copy=False)
