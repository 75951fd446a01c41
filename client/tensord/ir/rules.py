"""The type rule of each primitive op.

A rule takes the operands' types and the op's attributes, and returns the result's type. Rules never
promote: the array layer writes every cast into the graph. They are the server's only check of a
graph, so a rule must refuse whatever its kernel cannot take. Its operands are positional only, or
an attribute could pose as one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from tensord.ir import dtypes
from tensord.ir.constant import Constant
from tensord.ir.dtypes import KINDS, NAMES, as_dtype
from tensord.ir.elementwise import ELEMENTWISE
from tensord.ir.errors import Error, InvalidArgumentError
from tensord.ir.fourier import fourier_rule
from tensord.ir.indexing import Key, selected_shape
from tensord.ir.learning import LEARNING_RULES
from tensord.ir.linalg import LINALG_RULES
from tensord.ir.nested import NESTED_RULES
from tensord.ir.searching import SEARCHING_RULES
from tensord.ir.shapes import broadcast, normalize_axes
from tensord.ir.types import Shape, TensorType, TupleType, checked_shape

NUMBERS = "biufc"
SCATTER_KINDS = {"set": "biufcs", "add": NUMBERS, "multiply": NUMBERS, "min": "biuf", "max": "biuf"}
# Constants and bodies are rarely equal and can be large.
_UNMEMOIZED = frozenset(["constant", *NESTED_RULES])
# The memo outlives every session, so it must keep nothing large.
_MAX_MEMOIZED_OPERANDS, _MAX_MEMOIZED_SPELLING = 16, 512


def infer(
    op: str, operands: tuple[TensorType, ...], attributes: tuple[tuple[str, Any], ...]
) -> TensorType:
    """The type of a node's result. Raises an error that names the op if the node is bad."""
    if op not in _UNMEMOIZED and len(operands) <= _MAX_MEMOIZED_OPERANDS:
        # In text too, since 1, 1.0 and True are equal as keys but not as attributes.
        spelling = repr(attributes) if attributes else ""
        if len(spelling) <= _MAX_MEMOIZED_SPELLING:
            return _infer_memoized(op, operands, attributes, spelling)
    return _infer(op, operands, attributes)


def _infer(
    op: str, operands: tuple[TensorType, ...], attributes: tuple[tuple[str, Any], ...], _: str = ""
) -> TensorType:
    if op not in RULES:
        raise InvalidArgumentError(f"unknown op {op!r:.60}")
    try:
        if op != "item" and TupleType in map(type, operands):
            raise InvalidArgumentError("cannot take a tuple; pick an item first")
        result = RULES[op](*operands, **dict(attributes))
        checked_shape(result.shape)
    except Error as error:
        raise type(error)(f"{op}: {error}") from None
    except TypeError:
        given = [*map(str, operands), *(f"{key}={value!r}" for key, value in attributes)]
        raise InvalidArgumentError(f"{op}: cannot take ({', '.join(given):.200})") from None
    return result


_infer_memoized = functools.lru_cache(maxsize=8192)(_infer)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidArgumentError(problem)


def _common_dtype(kinds: str, *operands: TensorType) -> dtypes.DType:
    _require(bool(operands), "needs an operand")
    dtype = operands[0].dtype
    for other in operands:
        _require(other.dtype == dtype, f"{operands[0]} and {other} must have one dtype")
    _require(KINDS[dtype] in kinds, f"not defined for {NAMES[dtype]}")
    return dtype


def _axes(axes: Any, x: TensorType) -> tuple[int, ...]:
    _require(normalize_axes(axes, len(x.shape)) == axes, f"axes {axes} must be a normalized tuple")
    return checked_shape(axes)


def _elementwise(op: str, /, *operands: TensorType) -> TensorType:
    spec = ELEMENTWISE[op]
    _require(len(operands) == spec.arity, f"takes {spec.arity} operands, not {len(operands)}")
    dtype = _common_dtype(spec.kinds, *operands)
    return TensorType(spec.returns(dtype), broadcast(*(x.shape for x in operands), of=operands))


def _constant(*, value: Constant) -> TensorType:
    _require(isinstance(value, Constant), "its value must be a tensor")
    return value.type


def _iota(*, size: int) -> TensorType:
    return TensorType(dtypes.int64, (size,))


def _astype(x: TensorType, /, *, dtype: str) -> TensorType:
    target = as_dtype(dtype)
    kinds = KINDS[x.dtype] + KINDS[target]
    _require("s" not in kinds, f"cannot cast {x} to {dtype}")
    _require(kinds not in ("ci", "cu", "cf"), f"cannot cast {x} to {dtype}; take real or abs first")
    return TensorType(target, x.shape)


def _check_range(x: TensorType, /, *, low: int, high: int, message: str) -> TensorType:
    """Passes `x` through, or fails the step with `message`, whose `{}` is the first bad element."""
    _common_dtype("iu", x)
    _require((type(low), type(high), type(message)) == (int, int, str), "malformed bounds")
    _require(bool(message), "needs a message")
    return x


def _where(condition: TensorType, yes: TensorType, no: TensorType, /) -> TensorType:
    _common_dtype("b", condition)
    dtype = _common_dtype("biufcs", yes, no)
    return TensorType(dtype, broadcast(condition.shape, yes.shape, no.shape))


def _reshape(x: TensorType, /, *, shape: Shape) -> TensorType:
    _require(math.prod(checked_shape(shape)) == x.size, f"cannot reshape {x} to {list(shape)}")
    return TensorType(x.dtype, shape)


def _broadcast_to(x: TensorType, /, *, shape: Shape) -> TensorType:
    trailing = zip(reversed(x.shape), reversed(checked_shape(shape)), strict=False)
    fits = len(x.shape) <= len(shape) and all(size in (1, target) for size, target in trailing)
    _require(fits, f"cannot broadcast {x} to {list(shape)}")
    return TensorType(x.dtype, shape)


def _permute_dims(x: TensorType, /, *, axes: tuple[int, ...]) -> TensorType:
    _require(len(_axes(axes, x)) == len(x.shape), f"{axes} is no permutation of the axes of {x}")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))


def _concat(*parts: TensorType, axis: int) -> TensorType:
    dtype = _common_dtype("biufcs", *parts)
    first = parts[0]
    _axes((axis,), first)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        others = part.shape[:axis] + part.shape[axis + 1 :]
        fits = len(part.shape) == len(first.shape) and others == before + after
        _require(fits, f"cannot join {first} and {part} along axis {axis}")
    return TensorType(dtype, (*before, sum(part.shape[axis] for part in parts), *after))


def _gather(x: TensorType, /, *indices: TensorType, key: Key) -> TensorType:
    return TensorType(x.dtype, selected_shape(x.shape, key, indices))


def _scatter(
    x: TensorType, updates: TensorType, /, *indices: TensorType, key: Key, mode: str
) -> TensorType:
    _require(mode in SCATTER_KINDS, f"the mode must be one of {', '.join(SCATTER_KINDS)}")
    _common_dtype(SCATTER_KINDS[mode], x, updates)
    _broadcast_to(updates, shape=selected_shape(x.shape, key, indices))
    return x


def _reduction(kinds: str, *, has_identity: bool) -> Callable[..., TensorType]:
    def rule(x: TensorType, /, *, axis: tuple[int, ...], keepdims: bool) -> TensorType:
        _require(isinstance(keepdims, bool), "keepdims must be a bool")
        reduced = [x.shape[i] for i in _axes(axis, x)]
        _require(has_identity or 0 not in reduced, f"cannot reduce an empty axis of {x}")
        sizes = [(i in axis, size) for i, size in enumerate(x.shape)]
        shape = tuple(1 if gone else size for gone, size in sizes if keepdims or not gone)
        return TensorType(_common_dtype(kinds, x), shape)

    return rule


def _arg_reduction(x: TensorType, /, *, axis: int) -> TensorType:
    reduced = _reduction("biuf", has_identity=False)(x, axis=(axis,), keepdims=False)
    return TensorType(dtypes.int64, reduced.shape)


def _cumulative(x: TensorType, /, *, axis: int) -> TensorType:
    _axes((axis,), x)
    return TensorType(_common_dtype("iufc", x), x.shape)


def _sort(x: TensorType, /, *, axis: int) -> TensorType:
    _axes((axis,), x)
    return TensorType(_common_dtype("biuf", x), x.shape)


def _argsort(x: TensorType, /, *, axis: int) -> TensorType:
    return TensorType(dtypes.int64, _sort(x, axis=axis).shape)


def _matmul(a: TensorType, b: TensorType, /) -> TensorType:
    dtype = _common_dtype(NUMBERS, a, b)
    problem = f"cannot multiply {a} by {b}"
    _require(bool(a.shape and b.shape), f"{problem}: a scalar has no axis to contract")
    inner, columns = (b.shape[-2], b.shape[-1:]) if len(b.shape) > 1 else (b.shape[0], ())
    _require(a.shape[-1] == inner, f"{problem}: {a.shape[-1]} != {inner}")
    batch = broadcast(a.shape[:-2], b.shape[:-2], of=(a, b))
    return TensorType(dtype, (*batch, *a.shape[-2:-1], *columns))


RULES: dict[str, Callable[..., TensorType]] = {
    **{op: functools.partial(_elementwise, op) for op in ELEMENTWISE},
    "constant": _constant,
    "iota": _iota,
    "astype": _astype,
    "check_range": _check_range,
    "where": _where,
    "reshape": _reshape,
    "broadcast_to": _broadcast_to,
    "permute_dims": _permute_dims,
    "concat": _concat,
    "gather": _gather,
    "scatter": _scatter,
    "sum": _reduction("iufc", has_identity=True),
    "prod": _reduction("iufc", has_identity=True),
    "all": _reduction("b", has_identity=True),
    "any": _reduction("b", has_identity=True),
    "max": _reduction("biuf", has_identity=False),
    "min": _reduction("biuf", has_identity=False),
    "argmax": _arg_reduction,
    "argmin": _arg_reduction,
    "cumulative_sum": _cumulative,
    "cumulative_prod": _cumulative,
    "sort": _sort,
    "argsort": _argsort,
    "matmul": _matmul,
    "fourier": fourier_rule,
    **LEARNING_RULES,
    **LINALG_RULES,
    **NESTED_RULES,
    **SEARCHING_RULES,
}
