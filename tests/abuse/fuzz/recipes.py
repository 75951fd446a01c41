"""For each primitive op, how to add a node that its rule should accept."""

import math

from abuse.fuzz.dice import HUGE
from tensord.ir import dtypes
from tensord.ir.dtypes import NAMES
from tensord.ir.elementwise import ELEMENTWISE
from tensord.ir.fourier import NORMS, spectrum_lengths
from tensord.ir.indexing import ELLIPSIS, OPERAND, selected_shape
from tensord.ir.linalg import FACTORS
from tensord.ir.rules import SCATTER_KINDS
from tensord.ir.types import TensorType

RECIPES = {}
_HAS_AXES = range(1, 33)
_FLAG = TensorType(dtypes.bool_, ())


def _recipe(*ops):
    return lambda recipe: RECIPES.update(dict.fromkeys(ops, recipe))


def _stretching_to(b, dtype, shape):
    start = b.dice.choice([0, 0, len(shape) // 2, len(shape)])
    return b.of(dtype, [1 if b.dice.chance(0.2) else size for size in shape[start:]])


def _axis(b, x):
    return b.dice.randrange(len(x.type.shape))


@_recipe(*(op for op, spec in ELEMENTWISE.items() if spec.arity == 1))
def _unary(b, op):
    b.add(op, b.some(ELEMENTWISE[op].kinds))


@_recipe(*(op for op, spec in ELEMENTWISE.items() if spec.arity == 2))
def _binary(b, op):
    x = b.some(ELEMENTWISE[op].kinds)
    b.add(op, *b.dice.sample([x, _stretching_to(b, *x.type)], 2))


@_recipe("constant", "iota", "stop_gradient", "erfinv", "threefry")
def _simple(b, op):
    match op:
        case "constant":
            b.of(b.dice.dtype(), b.dice.shape())
        case "iota":
            b.add(op, size=b.dice.size(0.4))
        case "stop_gradient":
            b.add(op, b.some())
        case "erfinv":
            b.add(op, b.of(dtypes.float64, b.dice.shape()))
        case "threefry":
            b.add(op, b.of(dtypes.uint32, (2,)), b.of(dtypes.uint64, b.dice.shape()))


@_recipe("astype")
def _astype(b, op):
    b.add(op, b.some("biufc"), dtype=NAMES[b.dice.dtype("biufc")])


@_recipe("check_range")
def _check_range(b, op):
    b.add(op, b.some("iu"), low=b.dice.integer(), high=b.dice.integer(), message=b.dice.text("{}"))


@_recipe("where")
def _where(b, op):
    x = b.some()
    b.add(op, _stretching_to(b, dtypes.bool_, x.type.shape), x, _stretching_to(b, *x.type))


@_recipe("reshape", "permute_dims", "broadcast_to")
def _move(b, op):
    x, dice = b.some(), b.dice
    shape = x.type.shape
    if op == "permute_dims":
        b.add(op, x, axes=tuple(dice.sample(range(len(shape)), len(shape))))
    elif op == "broadcast_to":
        stretched = [dice.size(0.3) if size == 1 else size for size in shape]
        b.add(op, x, shape=(*dice.shape(dice.randint(0, 2), 0.3), *stretched))
    elif 0 in shape:
        b.add(op, x, shape=(*dice.shape(hostility=0.5), 0, *dice.shape(hostility=0.5)))
    else:
        b.add(op, x, shape=dice.choice([(math.prod(shape),), shape[::-1], (1, *shape, 1)]))


@_recipe("concat")
def _concat(b, op):
    x = b.some(ranks=_HAS_AXES)
    (dtype, shape), axis = x.type, _axis(b, x)
    rest = [b.of(dtype, (*shape[:axis], b.dice.size(), *shape[axis + 1 :])) for _ in b.dice.few()]
    b.add(op, x, *rest, axis=axis)


def _index(b, x):
    """A key and its operands."""
    dice, key, common = b.dice, [], b.dice.shape()
    for _ in range(dice.randint(0, min(len(x.type.shape), dice.choice([3, 32])))):
        bounds = tuple(dice.integer() if dice.chance(0.5) else None for _ in range(3))
        key += [None] * dice.chance(0.15) + [dice.choice([OPERAND, bounds])]
    if dice.chance(0.3):
        key.insert(dice.randint(0, len(key)), ELLIPSIS)
    indices = [_stretching_to(b, dice.dtype("iu"), common) for _ in range(key.count(OPERAND))]
    return tuple(key), indices


@_recipe("gather")
def _gather(b, op):
    key, indices = _index(b, x := b.some())
    b.add(op, x, *indices, key=key)


@_recipe("scatter")
def _scatter(b, op):
    mode = b.dice.choice(list(SCATTER_KINDS))
    key, indices = _index(b, x := b.some(SCATTER_KINDS[mode]))
    shape = selected_shape(x.type.shape, key, [index.type for index in indices])
    b.add(op, x, _stretching_to(b, x.type.dtype, shape), *indices, key=key, mode=mode)


@_recipe("sum", "prod", "all", "any", "max", "min")
def _reduction(b, op):
    x = b.some({"all": "b", "any": "b", "sum": "iufc", "prod": "iufc"}.get(op, "biuf"))
    rank = len(x.type.shape)
    axes = tuple(b.dice.sample(range(rank), b.dice.randint(0, rank)))
    b.add(op, x, axis=axes, keepdims=b.dice.chance(0.5))


@_recipe("argmax", "argmin", "sort", "argsort", "cumulative_sum", "cumulative_prod")
def _along_an_axis(b, op):
    x = b.some("iufc" if op.startswith("cumulative") else "biuf", _HAS_AXES)
    b.add(op, x, axis=_axis(b, x))


@_recipe("matmul")
def _matmul(b, op):
    x = b.some("biufc", _HAS_AXES)
    dtype, shape = x.type
    matrix = (shape[-1], b.dice.size())
    b.add(op, x, b.of(dtype, b.dice.choice([matrix, matrix[:1], (*shape[:-2], *matrix)])))


@_recipe("fourier")
def _fourier(b, op):
    dice, kind = b.dice, b.dice.choice(["fftn", "ifftn", "rfftn", "irfftn"])
    shape = list(dice.shape(dice.randint(1, 4)))
    axes = tuple(dice.sample(range(len(shape)), dice.randint(1, min(len(shape), 3))))
    lengths = tuple(shape[axis] or 1 for axis in axes)
    for axis, size in zip(
        axes, spectrum_lengths(lengths) if kind == "irfftn" else lengths, strict=True
    ):
        shape[axis] = size
    dtype = dice.dtype("c")
    x = b.of(dtypes.real_part(dtype) if kind == "rfftn" else dtype, shape)
    b.add(op, x, axes=axes, kind=kind, lengths=lengths, norm=dice.choice(NORMS))


@_recipe("conv")
def _conv(b, op):
    dice, dtype, rank = b.dice, b.dice.dtype("f"), b.dice.randint(1, 3)

    def sizes(count, least=1):
        return tuple(min(max(size, least), 2**24) for size in dice.shape(count))

    groups, channels, filters = sizes(3)
    x = b.of(dtype, (dice.size(), groups * channels, *(size + 4 for size in sizes(rank))))
    weight = b.of(dtype, (groups * filters, channels, *sizes(rank)))
    padding = {"before": sizes(rank, 0), "after": sizes(rank, 0)}
    b.add(op, x, weight, stride=sizes(rank), dilation=sizes(rank), groups=groups, **padding)


@_recipe(*FACTORS)
def _decomposition(b, op):
    dice, dtype = b.dice, b.dice.dtype("c")
    dtype = dice.choice([dtype, dtypes.real_part(dtype)])
    stack, (rows, columns) = dice.shape(dice.randint(0, 2)), dice.shape(2)
    wide, square = (*stack, rows, columns), (*stack, rows, rows)
    shapes = {"qr": [wide], "svd": [wide], "solve": [square, wide]}.get(op, [square])
    flags = {"eig": ["vectors"], "eigh": ["vectors"], "qr": ["full"], "svd": ["full", "vectors"]}
    settings = {flag: dice.chance(0.5) for flag in flags.get(op, ())}
    b.add(op, *(b.of(dtype, shape) for shape in shapes), **settings)


@_recipe("isin", "searchsorted", "top_places", "true_places")
def _search(b, op):
    dice, x = b.dice, b.some("biuf", _HAS_AXES)
    match op:
        case "isin":
            b.add(op, x, b.of(x.type.dtype, dice.shape(1)))
        case "searchsorted":
            b.add(op, b.of(x.type.dtype, dice.shape(1)), x, side=dice.choice(["left", "right"]))
        case "top_places":
            b.add(op, x, k=min(dice.size(0.3), x.type.shape[-1]), largest=dice.chance(0.5))
        case "true_places":
            b.add(op, b.of(dtypes.bool_, dice.shape(1, 0.3)), size=dice.size(0.3))


def _types(operands):
    return [x.type for x in operands]


def _new_types(b):
    return [TensorType(b.dice.dtype(), b.dice.shape()) for _ in b.dice.few(2)]


@_recipe("cond", "item")
def _cond(b, _):
    operands = [b.some() for _ in b.dice.few(2)]
    results = _types(operands[:1]) + _new_types(b)
    yes, no = (b.body(_types(operands), results) for _ in range(2))
    b.add("cond", b.of(*_FLAG), *operands, yes=yes, no=no)


@_recipe("scan")
def _scan(b, op):
    length = min(b.dice.size(), HUGE[0])
    carry, captured = ([b.some() for _ in b.dice.few(most)] for most in (2, 1))
    slices = _new_types(b)
    xs = [b.of(dtype, (length, *shape)) for dtype, shape in slices]
    body = b.body(_types(carry) + slices + _types(captured), _types(carry) + _new_types(b))
    b.add(op, *carry, *xs, *captured, body=body, carried=len(carry), scanned=len(xs), length=length)


@_recipe("while_loop")
def _while_loop(b, op):
    operands = [b.some() for _ in b.dice.few()]
    types = _types(operands)
    test, body = b.body(types, [_FLAG]), b.body(types, types[: b.dice.randint(0, len(types))])
    b.add(op, *operands, test=test, body=body, length=min(b.dice.size(), HUGE[0]))


@_recipe("grad")
def _grad(b, op):
    varied, others = [b.some("ffc") for _ in b.dice.few(2)], [b.some() for _ in b.dice.few(1)]
    results = [TensorType(b.dice.dtype("f"), ()), *_new_types(b)[:1]]
    b.add(op, *varied, *others, body=b.body(_types(varied + others), results), varied=len(varied))
