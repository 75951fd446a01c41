"""Branches and loops that run on the server."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensord.array.expr import Expr
from tensord.array.promotion import Operand, astype, cast, dtype_of, is_weak, result_dtype
from tensord.array.tensor import TensorLike, as_expr
from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.shapes import as_integer
from tensord.ir.types import TensorType
from tensord.tracing import nests
from tensord.tracing.body import Body, record_nested


def cond(pred: TensorLike, yes: Callable[..., Any], no: Callable[..., Any], *operands: Any) -> Any:
    """`yes(*operands)` if the scalar `pred` is true, else `no(*operands)`.

    Both are traced, and must return the same types. Only one runs, so the other cannot fail.
    """
    predicate, given = _truth(pred), nests.leaves(operands)
    first, second = Body(), Body()
    result = first.call(yes, *nests.rebuild(operands, iter(given)))
    other = second.call(no, *nests.rebuild(operands, iter(given)))
    ours, theirs = nests.leaves(result), _matching("cond: the second branch", result, other)
    pairs = list(zip(ours, theirs, strict=True))
    bodies = {
        "yes": (first, [_yielding(x, to=y) for x, y in pairs]),
        "no": (second, [_yielding(y, to=x) for x, y in pairs]),
    }
    return nests.rebuild(result, iter(record_nested("cond", [predicate], bodies)))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any = None, length: int | None = None
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, or `length` times.

    Returns the last carry, and the `y`s stacked. The carry must keep its types.
    """
    scanned = list(map(_strong, nests.leaves(xs)))
    if length is None:
        if not (scanned and scanned[0].type.shape):
            raise InvalidArgumentError("scan: needs xs with a first axis, or a length")
        length = scanned[0].type.shape[0]

    def step(body: Body, state: Any) -> tuple[Any, Any]:
        slices = (body.parameter(TensorType(x.type.dtype, x.type.shape[1:])) for x in scanned)
        returned = body.call(f, state, nests.rebuild(xs, slices))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise InvalidArgumentError("scan: the function must return (carry, y); y may be None")
        return returned[0], returned[1]

    loop = _trace_loop("scan", step, carry)
    results = record_nested(
        "scan",
        loop.start + scanned,
        {"body": (loop.body, [*loop.next, *map(_strong, nests.leaves(loop.output))])},
        carried=len(loop.start),
        scanned=len(scanned),
        length=as_integer(length),
    )
    return nests.rebuild((carry, loop.output), iter(results))  # type: ignore[no-any-return]


def while_loop(
    cond: Callable[[Any], TensorLike], body: Callable[[Any], Any], carry: Any, max_steps: int
) -> Any:
    """Runs `carry = body(carry)` while `cond(carry)` is true, but at most `max_steps` times.

    Returns the last carry, which must keep its types.
    """
    loop = _trace_loop("while_loop", lambda step, state: (step.call(body, state), None), carry)
    test = Body()
    state = (test.parameter(x.type, weak=x.weak) for x in loop.body.parameters)
    goes_on = _truth(test.call(cond, nests.rebuild(carry, state)))
    bodies = {"test": (test, [goes_on]), "body": (loop.body, loop.next)}
    results = record_nested("while_loop", loop.start, bodies, length=as_integer(max_steps))
    return nests.rebuild(carry, iter(results))


class _Loop(NamedTuple):
    body: Body
    # The carry before the first step, and after the one that was traced.
    start: list[Expr]
    next: list[Expr]
    output: Any


def _trace_loop(op: str, step: Callable[[Body, Any], tuple[Any, Any]], carry: Any) -> _Loop:
    """A Python number in the carry takes the dtype that a step gives it, and is traced again."""
    start = nests.leaves(carry)
    while True:
        body = Body()
        state = (body.parameter(_strong(x).type, weak=is_weak(x)) for x in start)
        returned, output = step(body, nests.rebuild(carry, state))
        pairs = list(zip(start, _matching(f"{op}: the next carry", carry, returned), strict=True))
        if not any(_must_yield(x, to=y) for x, y in pairs):
            following = [_yielding(y, to=x) for x, y in pairs]
            return _Loop(body, list(map(_strong, start)), following, output)
        start = [_strong(_yielding(x, to=y)) if _must_yield(x, to=y) else x for x, y in pairs]


def _must_yield(x: Operand, *, to: Operand) -> bool:
    return is_weak(x) and not (is_weak(to) and dtypes.holds_kind(dtype_of(x), dtype_of(to)))


def _yielding(x: Operand, *, to: Operand) -> Expr:
    """A tensor as it is, and a Python number in the dtype that it would take beside `to`."""
    return cast(x, result_dtype([x, to]) if is_weak(x) else dtype_of(x))


def _strong(x: Operand) -> Expr:
    return astype(cast(x, dtype_of(x)), dtype_of(x))


def _truth(x: TensorLike) -> Expr:
    return astype(as_expr(x), dtypes.bool_)


def _matching(what: str, model: Any, nest: Any) -> Sequence[Operand]:
    try:
        return list(nests.leaves_like(model, nest))
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{what}: {error}") from None
