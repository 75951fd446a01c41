"""Ops by name, for `Session.run`, the interpreter and the wire."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from tensord.array import (
    constants,
    creation,
    einsum,
    elementwise,
    fft,
    linalg,
    manipulation,
    nn,
    products,
    reductions,
    searching,
    variants,
    windows,
)
from tensord.array.expr import record
from tensord.array.tensor import Tensor, as_expr
from tensord.array.variants import Value
from tensord.ir.constant import Constant
from tensord.ir.dtypes import NAMES, as_dtype
from tensord.ir.errors import Error, InvalidArgumentError
from tensord.ir.rules import RULES

_INTERNAL = {
    "from_dlpack",
    "matrices",
    "top_places",
    "as_name",
    "fetch",
    "fill_like",
    "flatten",
    "iota",
    "to_host",
    "unflatten",
    "widened",
}
_NAMESPACES = {"fft": fft.__all__, "linalg": linalg.__all__, "nn": nn.__all__}
# These take all their operands as one sequence.
_VARIADIC = {"add_n", "concat", "stack"}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (
        constants,
        creation,
        elementwise,
        fft,
        linalg,
        manipulation,
        nn,
        products,
        reductions,
        searching,
        variants,
        windows,
    )
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and name[0] != "_" and name not in _INTERNAL
}


def _constant(*, value: Any, dtype: Any = None) -> Tensor:
    return creation.asarray(value, dtype=dtype)


def _check_dtype(x: Value, *, dtype: Any) -> Value:
    """Passes a value through, unless it is a tensor of another dtype."""
    if isinstance(x, variants.Variant):
        return x
    x = Tensor(as_expr(x))
    if x.dtype != (expected := as_dtype(dtype)):
        raise InvalidArgumentError(f"gives {x._expr.type}, but {NAMES[expected]} was declared")
    return x


def _with_operands(function: Callable[..., Tensor], *names: str) -> Callable[..., Tensor]:
    """Lets a graph give as further operands what the function takes after an attribute."""

    def call(x: Value, *operands: Value, **attributes: Any) -> Tensor:
        if not all(isinstance(operand, Tensor | np.ndarray) for operand in operands):
            return function(x, *operands, **attributes)
        if len(operands) > len(names):
            raise TypeError(f"takes at most {len(names) + 1} operands")
        return function(x, **dict(zip(names, operands, strict=False)), **attributes)

    return call


def _einsum(*operands: Any, subscripts: str | None = None) -> Tensor:
    """A graph's operands are tensors, so it gives the subscripts as an attribute."""
    return einsum.einsum(*operands) if subscripts is None else einsum.einsum(subscripts, *operands)


FUNCTIONS |= {
    "check_dtype": _check_dtype,
    "constant": _constant,
    "einsum": _einsum,
    "layer_norm": _with_operands(nn.layer_norm, "weight", "bias"),
    "rms_norm": _with_operands(nn.rms_norm, "weight"),
    "list": lambda *items, dtype=None: variants.TensorList(items, dtype),
    "list_append": variants.TensorList.append,
    "list_get": variants.TensorList.__getitem__,
    "list_set": lambda items, item, index: variants.TensorList.set(items, index, item),
    "list_stack": variants.TensorList.stack,
    "optional": variants.Optional,
}


@functools.cache
def _positional_only(function: Callable[..., Any]) -> list[str]:
    """A graph names these too, as it has no other way to give what is not a tensor."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]


def _unqualified(op: str) -> str:
    namespace, _, name = op.partition(".")
    return name if name in _NAMESPACES.get(namespace, ()) else op


def check_op(op: str) -> None:
    if _unqualified(op) not in FUNCTIONS and op not in RULES:
        raise InvalidArgumentError(f"unknown op {op!r:.60}")


def apply(op: str, operands: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
    """Calls the function named `op`, or else records the primitive of that name."""
    check_op(op)
    op = _unqualified(op)
    settings = {k: v.array() if isinstance(v, Constant) else v for k, v in attributes.items()}
    try:
        if op not in FUNCTIONS:
            return Tensor(
                record(op, tuple(map(as_expr, operands)), tuple(sorted(settings.items())))
            )
        if op in _VARIADIC and not (len(operands) == 1 and isinstance(operands[0], list | tuple)):
            operands = [operands]
        by_position = _positional_only(FUNCTIONS[op])[len(operands) :]
        given = [settings.pop(name) for name in takewhile(settings.__contains__, by_position)]
        return FUNCTIONS[op](*operands, *given, **settings)
    except Error:
        raise
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        # The attributes come from the caller, and can be of any type.
        raise InvalidArgumentError(f"{op}: {error}") from None
