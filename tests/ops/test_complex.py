"""Complex functions on their branch cuts, and of infinities and NaN."""

import numpy as np
import pytest
from numpy import inf, nan

import tensord as td
from ops.checking import check

PARTS = [-inf, -2, -0.5, -0.0, 0.0, 0.5, 2, inf, nan]
GRID = np.array([complex(real, imaginary) for real in PARTS for imaginary in PARTS])

AS_IN_NUMPY = "abs acos acosh asin asinh atan atanh cos cosh exp log log1p sin sinh sqrt"
# The standard's, where NumPy has others.
SPECIAL_CASES = {
    "expm1": {
        (-0.0, 0.0): (0.0, 0.0),
        (inf, 0.0): (inf, 0.0),
        (-inf, inf): (-1, 0.0),
        (inf, nan): (inf, nan),
        (nan, 0.0): (nan, 0.0),
    },
    "sign": {(-0.0, -0.0): (0.0, 0.0), (inf, nan): (nan, nan)},
    "tanh": {(inf, 2): (1, 0.0), (inf, inf): (1, 0.0), (nan, 0.0): (nan, 0.0)},
}


def parts(xp, z):
    return xp.stack([xp.real(z), xp.imag(z + 0j if z.dtype.kind == "f" else z)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [td.complex64, td.complex128], ids=str)
def test_cuts_infinities_and_nan_match_numpy(s, dtype):
    z, cases = GRID.astype(dtype), {}
    for name in AS_IN_NUMPY.split():
        with np.errstate(all="ignore"):
            cases[name] = parts(td, getattr(td, name)(z)), parts(np, getattr(np, name)(z))
    check(cases, ulps=16, normwise=True)


def test_special_cases_are_the_standards(s):
    cases = {"cut": (parts(td, td.sqrt(complex(-4, -0.0))), [0.0, -2.0])}
    for name, rows in SPECIAL_CASES.items():
        result = getattr(td, name)([complex(*z) for z in rows])
        cases[name] = parts(td, result), np.transpose(list(rows.values()))
    check(cases)
