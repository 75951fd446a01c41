"""Gradients. The client only traces the function: JAX differentiates it on the server."""

import functools
from collections.abc import Callable
from typing import Any

from tensord.array.expr import Expr, record
from tensord.array.promotion import cast, dtype_of
from tensord.array.tensor import Tensor
from tensord.ir.errors import InvalidArgumentError
from tensord.tracing import nests
from tensord.tracing.body import Body, record_nested


def value_and_grad(f: Callable[..., Any], has_aux: bool = False) -> Callable[..., tuple[Any, Any]]:
    """A function that returns what `f` does, and its gradient with respect to the first argument.

    That argument is a float tensor, or tuples, lists and dicts of them, and the gradient has the
    same form. `f` returns a float scalar, or with `has_aux`, a pair of one and more tensors.
    """

    @functools.wraps(f, updated=())
    def differentiated(at: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        body, point = Body(always_runs=True), _exprs(at)
        variables = nests.rebuild(at, (body.parameter(x.type) for x in point))
        result = body.call(f, variables, *args, **kwargs)
        _check_form(result, has_aux)
        results = record_nested("grad", point, {"body": (body, _exprs(result))}, varied=len(point))
        gradient, value = nests.rebuild((at, result), iter(results))
        return value, gradient

    return differentiated


def grad(f: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """Like `value_and_grad`, but it returns the gradient, or with `has_aux`, `(gradient, aux)`."""
    both = value_and_grad(f, has_aux)

    @functools.wraps(f, updated=())
    def differentiated(at: Any, /, *args: Any, **kwargs: Any) -> Any:
        value, gradient = both(at, *args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


def stop_gradient(x: Any, /) -> Any:
    """The same tensor, or tuples, lists and dicts of them, as constants to any gradient."""
    return nests.rebuild(x, (record("stop_gradient", (expr,)) for expr in _exprs(x)))


def _exprs(nest: Any) -> list[Expr]:
    return [cast(leaf, dtype_of(leaf)) for leaf in nests.leaves(nest)]


def _check_form(result: Any, has_aux: bool) -> None:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise InvalidArgumentError("grad: with has_aux the function must return (value, aux)")
    value = result[0] if has_aux else result
    if not (isinstance(value, Tensor | float) or hasattr(value, "dtype")):
        hint = "; for (value, aux), pass has_aux=True" if is_pair and not has_aux else ""
        raise InvalidArgumentError(
            f"grad: the function must return a float scalar, not {type(value).__name__}{hint}"
        )
