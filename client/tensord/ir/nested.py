"""The type rules of the ops that hold graphs: control flow and gradients.

A body sees nothing of the graph around it. What it closes over comes as the op's last operands,
which are its own last inputs. Each op gives a tuple, from which `item` takes the tensors.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tensord.ir import dtypes
from tensord.ir.errors import InvalidArgumentError
from tensord.ir.types import TensorType, TupleType, checked_shape

if TYPE_CHECKING:
    from tensord.ir.graph import Graph

MAX_BODY_NESTING = 8
MAX_STEPS = 2**31 - 1

_FLAG = TensorType(dtypes.bool_, ())


def _results(body: "Graph", operands: Sequence[TensorType]) -> list[TensorType]:
    """What the body returns, once it is found to be well typed and to take these."""
    from tensord.ir.graph import Graph  # Which is checked by these rules, so it imports them.

    if not isinstance(body, Graph):
        raise InvalidArgumentError(f"a body must be a graph, not {body!r:.60}")
    if body.nesting >= MAX_BODY_NESTING:
        raise InvalidArgumentError(f"bodies are nested more than {MAX_BODY_NESTING} deep")
    _expect("the body's inputs", body.inputs, operands)
    return [body.types[output] for output in body.outputs]


def _expect(what: str, found: Sequence[TensorType], expected: Sequence[TensorType]) -> None:
    if list(found) != list(expected):
        raise InvalidArgumentError(
            f"{what} must be {TupleType(expected)!s:.200}, not {TupleType(found)!s:.200}"
        )


def _count(name: str, number: int, most: int) -> int:
    if type(number) is not int or not 0 <= number <= most:
        raise InvalidArgumentError(f"{name} must be from 0 to {most}, not {number!r:.60}")
    return number


def _item(results: TensorType, /, *, index: int) -> TensorType:
    if not isinstance(results, TupleType):
        raise InvalidArgumentError(f"{results} is no tuple")
    return results.items[_count("index", index, len(results.items) - 1)]


def _cond(predicate: TensorType, /, *operands: TensorType, yes: "Graph", no: "Graph") -> TupleType:
    _expect("the predicate", [predicate], [_FLAG])
    results = _results(yes, operands)
    _expect("the second branch's results", _results(no, operands), results)
    return TupleType(results)


def _scan(
    *operands: TensorType, body: "Graph", carried: int, scanned: int, length: int
) -> TupleType:
    """Takes the carry, then the tensors to slice. Gives the last carry, then the rest stacked."""
    _count("length", length, MAX_STEPS)
    end = _count("carried", carried, len(operands))
    end += _count("scanned", scanned, len(operands) - carried)
    carry, xs = operands[:carried], operands[carried:end]
    for x in xs:
        if x.shape[:1] != (length,):
            raise InvalidArgumentError(f"cannot take {length} steps along {x}")
    slices = [TensorType(x.dtype, x.shape[1:]) for x in xs]
    results = _results(body, [*carry, *slices, *operands[end:]])
    _expect("the next carry", results[:carried], carry)
    stacked = [TensorType(y.dtype, checked_shape((length, *y.shape))) for y in results[carried:]]
    return TupleType([*carry, *stacked])


def _while_loop(*operands: TensorType, test: "Graph", body: "Graph", length: int) -> TupleType:
    """Replaces its first operands by the body's results, at most `length` times."""
    _count("max_steps", length, MAX_STEPS)
    _expect("the condition", _results(test, operands), [_FLAG])
    carry = _results(body, operands)
    _expect("the next carry", carry, operands[: len(carry)])
    return TupleType(carry)


def _grad(*operands: TensorType, body: "Graph", varied: int) -> TupleType:
    """Gives the gradients of the body's first result by the first operands, then its results."""
    variables = operands[: _count("varied", varied, len(operands))]
    for x in variables:
        if dtypes.KINDS[x.dtype] not in "fc":
            raise InvalidArgumentError(f"cannot differentiate with respect to {x}; use astype")
    results = _results(body, operands)
    if not results or results[0].shape or dtypes.KINDS[results[0].dtype] != "f":
        found = results[0] if results else "nothing"
        raise InvalidArgumentError(f"the function must return a float scalar, not {found}")
    return TupleType([*variables, *results])


NESTED_RULES: dict[str, Callable[..., TensorType]] = {
    "cond": _cond,
    "grad": _grad,
    "item": _item,
    "scan": _scan,
    "while_loop": _while_loop,
}
