"""Errors in the caller's terms: the function that was called, not the ops that it is made of."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from tensord.array.expr import Expr
from tensord.ir.dtypes import NAMES
from tensord.ir.errors import InvalidArgumentError

P = ParamSpec("P")
R = TypeVar("R")

# What an inner op has added around the problem itself.
_FRAME = re.compile(r"^[\w.\[\]]+: | \(given [^()]*\)$")
_MAX_SHOWN = 4


def blame(op: str, error: InvalidArgumentError, operands: Iterable[Any]) -> InvalidArgumentError:
    """The same error, naming `op` and the types of its operands."""
    problem = _FRAME.sub("", error.message)
    types = list(dict.fromkeys(_types(operands)))[:_MAX_SHOWN]
    if all(type_ in problem for type_ in types):
        return type(error)(f"{op}: {problem}")
    return type(error)(f"{op}: {problem} (given {', '.join(types)})")


def takes_blame(function: Callable[P, R]) -> Callable[P, R]:
    """Reports any mistake in a call under the function's own name."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except InvalidArgumentError as error:
            raise blame(function.__name__, error, [*args, *kwargs.values()]) from None

    return call


def _types(operands: Iterable[Any]) -> Iterator[str]:
    for x in operands:
        if isinstance(x, list | tuple):
            yield from _types(x[:_MAX_SHOWN])
        elif isinstance(x, Expr):
            yield str(x.type)
        elif hasattr(x, "dtype") and isinstance(getattr(x, "shape", None), tuple):
            yield f"{NAMES.get(x.dtype, x.dtype)}{list(x.shape)}"
