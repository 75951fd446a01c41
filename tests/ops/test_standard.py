"""Every function of the Array API standard against array-api-strict, on seeded random calls."""

import inspect
import operator
import warnings

import array_api_strict as strict
import numpy as np
import pytest

import tensord as td
from ops import calls, test_elementwise
from ops.checking import check
from ops.drawing import Draw
from ops.test_functions import labelled

GROUPS = {
    "pointwise": (calls.POINTWISE, {"ulps": 32}),
    "exact": (calls.EXACT, {}),
    "data-dependent": (calls.DATA_DEPENDENT, {"normwise": True}),
    "normwise": (calls.NORMWISE, {"ulps": 64, "normwise": True}),
    "extensions": (calls.EXTENSIONS, {"ulps": 512, "normwise": True}),
}
# These give no tensor: see test_inspection.py.
QUESTIONS = {"broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type"}


def corrected(name):
    """With the standard's signs of zero and infinite quotients, which NumPy lacks."""

    def reference(a, b):
        dtype = np.from_dlpack(getattr(strict, name)(a, b)).dtype
        operands = (np.asarray(from_strict(x), dtype) for x in (a, b))
        return test_elementwise.REFERENCES[name](*operands)

    return reference


REFERENCES = {
    **{name: corrected(name) for name in ("floor_divide", "maximum", "minimum")},
    "empty": strict.zeros,
    "empty_like": strict.zeros_like,
    # array-api-strict ignores `invert`, and leaves ties and NaNs in no set order.
    "isin": lambda a, b, invert: strict.isin(a, b) ^ invert,
    "sort": lambda x, axis, descending: strict.take_along_axis(
        x, strict.argsort(x, axis=axis, descending=descending), axis=axis
    ),
    "unique_inverse": lambda x: strict.unique_all(x)[::2],
    "unique_values": lambda x: strict.unique_all(x).values,
}


def adjoint(xp, x):
    return xp.conj(x.mT)


def svd_facts(xp, u, s, vh):
    count = s.shape[-1]
    whole = (u[..., :count] * s[..., None, :]) @ vh[..., :count, :]
    return s, whole, adjoint(xp, u) @ u, vh @ adjoint(xp, vh)


# Signs, bases and some orders are free, so compare what the standard does fix.
FACTS = {
    "linalg.eig": lambda xp, w, v: ((v * w[..., None, :]) @ xp.linalg.inv(v), xp.sort(abs(w))),
    "linalg.eigh": lambda xp, w, v: (w, (v * w[..., None, :]) @ adjoint(xp, v)),
    "linalg.eigvals": lambda xp, w: (xp.sort(xp.real(w)), xp.sort(xp.imag(w))),
    "linalg.qr": lambda xp, q, r: (q @ r, adjoint(xp, q) @ q, xp.tril(r, k=-1)),
    "linalg.svd": svd_facts,
}


def converted(x, array, dtype):
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(converted(i, array, dtype) for i in x)
    if isinstance(x, dict):
        return {key: converted(item, array, dtype) for key, item in x.items()}
    if isinstance(x, np.ndarray | np.generic):
        return array(x)
    return dtype(x) if isinstance(x, np.dtype) else x


def from_strict(x):
    if isinstance(x, tuple):
        return tuple(map(from_strict, x))
    return np.from_dlpack(x) if hasattr(x, "__dlpack__") else x


def facts(xp, name, result):
    if name not in FACTS:
        return result
    return FACTS[name](xp, *(result if isinstance(result, tuple) else [result]))


def accepted_call(name, draw, d):
    """The first call that the standard defines, and its result."""
    reference = REFERENCES.get(name) or operator.attrgetter(name)(strict)
    for _ in range(1000):
        with warnings.catch_warnings(action="ignore"):
            try:
                drawn = draw(d)
                args, kwargs = converted(drawn, strict.asarray, lambda t: getattr(strict, t.name))
                return drawn, from_strict(facts(strict, name, reference(*args, **kwargs)))
            except (TypeError, ValueError, IndexError, ZeroDivisionError):
                continue
    pytest.fail(f"array-api-strict takes no call of {name}")


def compare(group, seeds):
    (table, tolerance), cases = GROUPS[group], {}
    for name, draw in table.items():
        for seed in seeds:
            drawn, wanted = accepted_call(name, draw, Draw(name, seed))
            args, kwargs = converted(drawn, lambda x: td.asarray(x).concrete_input(), np.dtype)
            result = operator.attrgetter(name)(td)(*args, **kwargs)
            cases |= labelled(f"{name}{args}{kwargs}"[:200], seed, facts(td, name, result), wanted)
    check(cases, **tolerance)


@pytest.mark.parametrize("group", GROUPS)
def test_the_interpreter_matches_the_standard(session, group):
    compare(group, range(3))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 100, 20))
@pytest.mark.parametrize("group", GROUPS)
def test_the_interpreter_matches_the_standard_on_many_more_calls(session, group, first):
    compare(group, range(first, first + 20))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("group", GROUPS)
def test_the_compiler_matches_the_standard(strict_session, group, seed):
    compare(group, [seed])


def standard_functions():
    for prefix, module in {"": strict, "linalg.": strict.linalg, "fft.": strict.fft}.items():
        for name, function in inspect.getmembers(module, inspect.isfunction):
            is_own = function.__module__ == module.__name__ or name in module.__all__
            if is_own and name[0] != "_" and "array_api_strict" not in name:
                yield prefix + name, function


def test_every_function_of_the_standard_has_a_case():
    drawn = {name for table, _ in GROUPS.values() for name in table}
    assert drawn | QUESTIONS == dict(standard_functions()).keys()
    assert td.__array_api_version__ == strict.__array_api_version__


def test_signatures_are_the_standards_but_for_further_keywords():
    def parameters(function):
        return [(p.name, p.kind) for p in inspect.signature(function).parameters.values()]

    further = [(name, inspect.Parameter.KEYWORD_ONLY) for name in ("size", "fill_value")]
    for name, function in standard_functions():
        ours = parameters(operator.attrgetter(name)(td))
        assert [p for p in ours if p not in further] == parameters(function), name
