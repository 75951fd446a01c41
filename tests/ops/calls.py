"""For each function of the standard, how to draw a call. The reference may refuse it."""

import numpy as np

import tensord as td
from ops.checking import INTEGERS
from ops.test_elementwise import BINARY, UNARY
from ops.test_functions import call


def each(names, draw):
    return dict.fromkeys(names.split(), draw)


def unary(d):
    x = d.array()
    # Nothing defines the complex functions at their poles.
    return call(np.where(np.isin(x, [0, 1, -1, 1j, -1j]), 3j, x) if x.dtype.kind == "c" else x)


def binary(d):
    a = d.array()
    b = d.array(d.narrowed(a.shape), d.one(a.dtype, None))
    if b.dtype.kind == "c" or a.dtype.kind == "c":
        a, b = (np.where(abs(x) < 9, x, 1) + (x == 0) for x in (a, b))
    number = {"b": True, "i": 3, "u": 3, "f": -2.5, "c": 2j}[a.dtype.kind]
    return call(*d.one((a, b), (a, b), (b, a), (a, number), (number, a)))


def power(d):
    """NumPy takes a lone exponent of 0.5 for a root, which the standard doesn't allow."""
    a, b = binary(d)[0]
    if hasattr(b, "dtype") and b.dtype.kind == "i":
        return call(a, np.maximum(b, 0))
    return call(a, b + b if np.all(b == 0.5) else b)


def where(d):
    a, b = binary(d)[0]
    return call(d.array(np.broadcast_shapes(np.shape(a), np.shape(b)), td.bool), a, b)


def clip(d):
    x = d.array()
    bounds = d.array((2, *d.narrowed(x.shape)), x.dtype)
    # Between two zeros, either will do.
    low, high = np.sort(bounds + (bounds == 0), axis=0)
    return call(x, d.one(None, low), d.one(None, high))


def with_array(options, values="array", least=0):
    """One operand of at least this rank, and keywords that depend on its rank."""

    def draw(d):
        x = getattr(d, values)(d.shape(least))
        return call(x, **options(d, x.ndim))

    return draw


def reducing(d, rank):
    return {"axis": d.one(None, d.axis(rank) if rank else None, d.axes(rank)), "keepdims": d.flag()}


def factors(draw):
    """Floats become powers of two whose products stay in range."""

    def tamed(d):
        (x,), options = draw(d)
        if x.dtype.kind in "fc":
            x = np.where(np.isfinite(x), np.where(x.real < 0, -1, 1), x).astype(x.dtype)
            x.flat[:9] *= 2
        return call(x, **options)

    return tamed


def spread(d):
    x = d.summable()
    return call(x, correction=d.one(0, 0.5, x.size > 1), axis=None) if d.flag() else mean(d)


mean = with_array(reducing, "summable")
running = with_array(lambda d, n: {"axis": d.axis(n), "include_initial": d.flag()}, "summable", 1)


def diff(d):
    x = d.summable(d.shape(1))
    ends = {end: d.one(None, d.summable(x.shape, x.dtype)) for end in ("prepend", "append")}
    return call(x, axis=d.axis(x.ndim), n=d.integer(1, 5), **ends)


def joined(d):
    x = d.array()
    others = [d.array(x.shape, d.one(x.dtype, None)) for _ in range(d.integer(0, 2))]
    return call([x, *others], axis=d.axis(x.ndim))


def rearranged(arguments):
    """One operand, and further arguments that depend on it."""

    def draw(d):
        x = d.array()
        return call(x, *arguments(d, x))

    return draw


def moved_axes(d, x):
    source = d.axes(x.ndim)
    return source, d.axes(x.ndim, x.ndim)[: len(source)]


def roll(d):
    x = d.array()
    axes = d.axes(x.ndim, 1)
    shifts = tuple(d.integer(-9, 9) for _ in axes)
    return call(x, shifts, axis=axes) if axes and d.flag() else call(x, d.integer(-9, 9))


def repeat(d):
    x = d.array()
    axis = d.one(None, d.axis(x.ndim)) if x.ndim else None
    counts = d.rng.integers(0, 4, d.one(1, x.size if axis is None else x.shape[axis]))
    return call(x, d.one(d.integer(0, 3), counts.astype(d.one(*INTEGERS))), axis=axis)


def take(d):
    x = d.array(d.shape(1))
    axis = d.axis(x.ndim)
    return call(x, d.indices(d.shape(1, 1, large=False), x.shape[axis]), axis=axis)


def take_along_axis(d):
    x = d.array(d.shape(1))
    axis, shape = d.axis(x.ndim), list(x.shape)
    shape[axis] = d.integer(0, 3)
    return call(x, d.indices(shape, x.shape[axis]), axis=axis)


def searchsorted(d):
    x = d.array(d.shape(1, 1))
    sought, side = d.array(dtype=d.one(x.dtype, None)), d.one("left", "right")
    if d.flag():
        return call(x, sought, side=side, sorter=np.argsort(x))
    return call(np.sort(x), sought, side=side)


def product(d):
    a = d.summable(d.shape(1, large=False))
    shape = d.one(a.shape[-1:], (*d.narrowed(a.shape[:-2]), a.shape[-1], d.one(0, 3, 700)))
    return call(a, d.summable(shape, a.dtype))


def tensordot(d):
    a = d.summable(d.shape(large=False))
    axes = d.axes(a.ndim)
    b = d.summable((2, *(a.shape[axis] for axis in axes)), a.dtype)
    return call(a, b, axes=d.one(0, (axes, tuple(range(1, b.ndim)))))


def vectors(length):
    def draw(d):
        stack, after = d.shape(0, 2), d.shape(0, 1, large=False)
        a = d.summable((*stack, length or d.integer(0, 5), *after))
        b = d.summable(d.narrowed(stack) + a.shape[len(stack) :], a.dtype)
        return call(a, b, axis=-1 - len(after))

    return draw


def solve(d):
    a = d.invertible()
    shape = d.one(a.shape[-1:], (*d.narrowed(a.shape[:-2]), a.shape[-1], d.integer(0, 3)))
    return call(a, d.normal(shape, a.dtype))


def deficient(d):
    x = d.matrices()
    x[..., :1] *= d.flag()
    return call(x, rtol=d.one(1e-3, np.full(x.shape[:-2], 0.25, x.real.dtype)))


def norming(d):
    return {"norm": d.one("backward", "ortho", "forward")}


def transform(d):
    x = d.normal(d.shape(1))
    axis = d.axis(x.ndim)
    # To pad an empty spectrum, NumPy reads memory that it never wrote.
    n = d.one(None, d.integer(1, 9)) if x.shape[axis] else None
    return call(x, n=n, axis=axis, **norming(d))


def transform_n(d):
    x = d.normal(d.shape(1))
    axes = d.axes(x.ndim, 1)
    sizes = d.one(None, tuple(d.one(-1, 1, 2, 5, 6) for _ in axes)) if x.size else None
    return call(x, **d.one({}, {"axes": axes, "s": sizes}), **norming(d))


def like(d):
    return call(d.array(), dtype=d.one(None, d.dtype()))


def offsetting(d, rank):
    return {"offset": d.integer(-5, 5)}


# Each result is within a few roundings of the reference's.
POINTWISE = {
    **{name: unary for name in UNARY if name != "erf"},
    **dict.fromkeys(BINARY, binary),
    "clip": clip,
    "pow": power,
}

# These move or count, so even the signs of zeros agree.
EXACT = {
    "arange": lambda d: call(*(d.integer(-20, 20) * d.one(1, 0.25) for _ in range(3))),
    "asarray": lambda d: call(d.array().tolist()),
    "astype": lambda d: call(abs(d.normal(d.shape(), td.float32)) * 9, d.dtype()),
    "eye": lambda d: call(*d.shape(1, 2, large=False), k=d.integer(-4, 4), dtype=d.dtype()),
    "from_dlpack": lambda d: call(d.array()),
    "full": lambda d: call(d.shape(), (x := d.array(())).item(), dtype=x.dtype),
    "full_like": rearranged(lambda d, x: [d.array((), x.dtype).item()]),
    "meshgrid": lambda d: call(
        *[d.array((n,), td.int8) for n in d.shape()], indexing=d.one("xy", "ij")
    ),
    **each("empty ones zeros", lambda d: call(d.shape(), dtype=d.one(None, d.dtype()))),
    **each("empty_like ones_like zeros_like", like),
    **each("tril triu", with_array(lambda d, n: {"k": d.integer(-4, 4)}, least=2)),
    "broadcast_arrays": rearranged(lambda d, x: [d.array(d.narrowed(x.shape))]),
    "broadcast_to": lambda d: call(d.array(d.narrowed(shape := d.shape())), shape),
    **each("concat stack", joined),
    "expand_dims": rearranged(lambda d, x: [d.one(d.axis(x.ndim + 1), (0, -1))]),
    "flip": with_array(lambda d, n: {"axis": d.one(None, d.axes(n))}),
    "moveaxis": rearranged(moved_axes),
    "permute_dims": rearranged(lambda d, x: [d.axes(x.ndim, x.ndim)]),
    "repeat": repeat,
    "reshape": rearranged(lambda d, x: [d.one((-1,), x.shape[::-1], (1, *x.shape[1:], -1))]),
    "roll": roll,
    "squeeze": rearranged(lambda d, x: [d.axes(x.ndim, 1)]),
    "tile": rearranged(lambda d, x: [d.shape(large=False)]),
    "unstack": lambda d: call(x := d.array(d.shape(1, large=False)), axis=d.axis(x.ndim)),
    "take": take,
    "take_along_axis": take_along_axis,
    "where": where,
    **each("all any count_nonzero", with_array(reducing)),
    **each("argmax argmin", with_array(reducing)),
    **each(
        "argsort sort",
        with_array(lambda d, n: {"axis": d.axis(n), "descending": d.flag()}, least=1),
    ),
    "searchsorted": searchsorted,
    "isin": lambda d: call(d.array(), d.array(), invert=d.flag()),
    **each("matrix_transpose linalg.matrix_transpose", lambda d: call(d.array(d.shape(2)))),
    "linalg.diagonal": with_array(offsetting, least=2),
    **each("fft.fftshift fft.ifftshift", with_array(lambda d, n: {"axes": d.axes(n, 1)}, least=1)),
}

# These run at once, so each call is a program of its own.
DATA_DEPENDENT = each(
    "nonzero unique_all unique_counts unique_inverse unique_values", lambda d: call(d.array())
)

# Their errors are in proportion to the largest element.
NORMWISE = {
    "linspace": lambda d: call(d.one(-3, 0.1, 2j), 7.5, d.integer(0, 9), endpoint=d.flag()),
    **each("max min", with_array(reducing)),
    **each("mean sum", mean),
    **each("std var", spread),
    "prod": factors(mean),
    "cumulative_sum": running,
    "cumulative_prod": factors(running),
    "diff": diff,
    **each("matmul linalg.matmul", product),
    **each("tensordot linalg.tensordot", tensordot),
    **each("vecdot linalg.vecdot", vectors(None)),
}

EXTENSIONS = {
    "linalg.cholesky": lambda d: call(d.positive_definite(), upper=d.flag()),
    "linalg.cross": vectors(3),
    **each("linalg.det linalg.inv linalg.slogdet", lambda d: call(d.invertible())),
    **each("linalg.eig linalg.eigvals", lambda d: call(d.invertible())),
    **each("linalg.eigh linalg.eigvalsh", lambda d: call(d.positive_definite())),
    "linalg.matrix_norm": lambda d: call(
        d.matrices(), keepdims=d.flag(), ord=d.one("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
    ),
    "linalg.matrix_power": lambda d: call(d.invertible(), d.integer(-6, 6)),
    **each("linalg.matrix_rank linalg.pinv", deficient),
    "linalg.outer": lambda d: call(d.summable(d.shape(1, 1)), d.summable((d.integer(0, 3),))),
    "linalg.qr": lambda d: call(d.matrices(), mode=d.one("reduced", "complete")),
    "linalg.solve": solve,
    "linalg.svd": lambda d: call(d.matrices(), full_matrices=d.flag()),
    "linalg.svdvals": lambda d: call(d.matrices()),
    "linalg.trace": with_array(offsetting, "summable", 2),
    "linalg.vector_norm": with_array(
        lambda d, n: reducing(d, n) | {"ord": d.one(2, 2, 1, 0, 3, -1.5, np.inf, -np.inf)},
        "summable",
    ),
    **each("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft", transform),
    **each("fft.fftn fft.ifftn fft.rfftn fft.irfftn", transform_n),
    **each(
        "fft.fftfreq fft.rfftfreq",
        lambda d: call(d.integer(1, 9), d=d.one(1, 0.1), dtype=d.one(None, td.float32)),
    ),
}
