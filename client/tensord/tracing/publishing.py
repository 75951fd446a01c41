"""A function as a model: one trace, with a name for each tensor that goes in or out."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from tensord.ir.errors import InvalidArgumentError
from tensord.ir.graph import Program
from tensord.ir.types import named_leaves
from tensord.tracing import trees
from tensord.tracing.function import Function
from tensord.tracing.trees import Structure
from tensord.tracing.variables import Variables


def trace_for_publishing(
    f: Function[Any], session: Variables, example_args: Sequence[Any]
) -> tuple[Program, list[str], list[str]]:
    """The program, and the names of its inputs and outputs."""
    if not isinstance(f, Function):
        raise InvalidArgumentError(f"only a td.function can be published, not {f!r:.60}")
    args = [session if isinstance(x, Variables) else x for x in example_args]
    parameters = list(inspect.signature(f).parameters.values())
    if not any(x is session for x in args) and _wants_session(parameters, len(args)):
        args.insert(0, session)
    for parameter, example in zip(parameters, args, strict=False):
        if isinstance(example, str) and parameter.name not in f.static:
            raise InvalidArgumentError(
                f"the string {parameter.name!r} would be a constant; make it static, "
                "or give bytes to make it an input"
            )
    session._scope.backend.types = None  # type: ignore[attr-defined]
    program, arguments, results = f.trace(session, args)

    labels = [p.name for p in parameters if p.kind is not p.VAR_POSITIONAL]
    labels += [f"input_{position}" for position in range(len(labels), len(args))]
    inputs = [name for pair in zip(arguments, labels, strict=False) for name in _names(*pair)]
    is_dict = results[0] is dict or (results[0] == trees.VARIANT and results[1].kind == "dict")
    is_named = is_dict or hasattr(results[0], "_fields")
    return program, inputs, list(_names(results, "" if is_named else "output"))


def _wants_session(parameters: list[inspect.Parameter], given: int) -> bool:
    if not parameters:
        return False
    first = parameters[0]
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return "Session" in str(first.annotation) or given == len(required) - 1


def _names(structure: Structure, label: str) -> Iterator[str]:
    tag = structure[0]
    if tag in (trees.TENSOR, trees.NUMBER):
        yield label
    elif tag == trees.VARIANT:
        yield from (name for name, _ in named_leaves(structure[1], label, "_"))
    elif isinstance(tag, type):
        items = structure[1 + (tag is dict) :]
        keys = structure[1] if tag is dict else getattr(tag, "_fields", range(len(items)))
        for key, item in zip(keys, items, strict=True):
            yield from _names(item, f"{label}_{key}" if label else str(key))
