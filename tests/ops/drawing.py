"""Seeded random operands."""

import zlib

import numpy as np

import tensord as td
from ops.checking import COMPLEX, INTEGERS, LARGE, edge_values

REAL_FLOATS = [td.float32, td.float64]
STANDARD_DTYPES = [td.bool, *INTEGERS, *REAL_FLOATS, *COMPLEX]


class Draw:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(zlib.crc32(repr(seed).encode()))

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.one(False, True)

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def dtype(self):
        """Half are floats, which have the most ways to go wrong."""
        return self.one(*self.one(STANDARD_DTYPES, STANDARD_DTYPES[-4:]))

    def shape(self, least=0, most=4, *, large=True):
        """One in six is empty, and one in six large."""
        sizes = [self.integer(1, 4) for _ in range(self.integer(least, most))]
        if sizes and (odd := self.integer(0, 5)) <= large:
            axis = self.axis(len(sizes))
            sizes[axis] = odd * -(-LARGE * sizes[axis] // int(np.prod(sizes)))
        return tuple(sizes)

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.one(n, n, 1) for n in shape[self.one(0, self.integer(0, len(shape))) :])

    def axis(self, rank):
        return self.integer(-rank, max(rank - 1, 0))

    def axes(self, rank, least=0):
        chosen = self.rng.permutation(rank)[: self.integer(min(least, rank), rank)]
        return tuple(int(axis) - self.one(0, rank) for axis in chosen)

    def array(self, shape=None, dtype=None):
        """Of edge values: NaN, infinities, zeros of both signs and the extremes."""
        values = edge_values(self.dtype() if dtype is None else dtype)
        return np.asarray(self.rng.choice(values, self.shape() if shape is None else shape))

    def summable(self, shape=None, dtype=None):
        """With floats whose sum doesn't depend on its order. Some have a NaN or an infinity."""
        x = self.array(shape, dtype)
        if x.dtype in REAL_FLOATS:
            x[...] = self.rng.integers(-16, 17, x.shape) / 4
            if x.size:
                x.flat[self.integer(0, x.size - 1)] = self.one(1, 2, 3, np.nan, np.inf, -np.inf)
        return x

    def normal(self, shape, dtype=None):
        dtype = self.one(*REAL_FLOATS, *COMPLEX) if dtype is None else dtype
        real, imaginary = self.rng.normal(size=(2, *shape))
        return np.asarray(real + 1j * imaginary if dtype in COMPLEX else real, dtype)

    def indices(self, shape, size):
        return np.asarray(self.rng.integers(-size, size, shape))

    def matrices(self, *, square=False):
        rows, columns = (self.one(0, 1, 2, 3, 4, 5, 7, 20) for _ in range(2))
        return self.normal((*self.shape(0, 2, large=False), rows, rows if square else columns))

    def invertible(self):
        x = self.matrices(square=True)
        order = x.shape[-1]
        return x / (4 * order**0.5 + 1) + np.eye(order, dtype=x.dtype)[self.rng.permutation(order)]

    def positive_definite(self):
        x = self.invertible()
        return x @ x.mT.conj()
