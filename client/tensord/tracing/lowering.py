"""From a graph of named ops to a Program.

Such a graph is what a person writes by hand, or builds with `Interpreter`: it promotes, takes
variants and uses variables. Lowering calls the same functions that Python code would.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensord.array import catalog
from tensord.array.tensor import Tensor
from tensord.array.variants import Optional, Value, as_name, flatten, unflatten
from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import Error, InvalidArgumentError
from tensord.ir.graph import Node, Program, pick
from tensord.ir.types import Name, Type, leaves, parse_name
from tensord.tracing.transaction import Transaction

# For each, how many operands it takes besides an id.
VARIABLE_OPS = {"read_variable": 0, "assign_variable": 1, "accumulate_variable": 1}


def lower(
    nodes: Sequence[Node],
    outputs: Sequence[int],
    inputs: Sequence[Type | Name],
    variables: Mapping[Name, Type],
    evaluate: Callable[[Program], HostArray],
) -> tuple[Program, list[Type]]:
    """The program and the types of its outputs. An input is a parameter's type, or a variable.

    A variable's id may be computed by the graph. `evaluate` then gets a program that returns it.
    """
    transaction = Transaction(variables)
    values = [
        parameter(transaction, x) if isinstance(x, tuple) else transaction.read(x) for x in inputs
    ]
    with transaction.recording():
        for position, (op, operands, attributes) in enumerate(nodes):
            with blaming(position):
                given, settings = pick(values, operands), dict(attributes)
                if op not in VARIABLE_OPS:
                    values.append(apply(op, given, settings))
                    continue
                name = variable_of(op, given, settings)
                if isinstance(name, Tensor):
                    name = int(evaluate(transaction.program([name._expr], pure=True)).item())
                if op == "assign_variable":
                    transaction.write({name: given[-1]})
                elif op == "accumulate_variable":
                    transaction.accumulate(name, given[-1])
                values.append(transaction.read(name))
        results = [flatten(value) for value in pick(values, outputs)]
    label = nodes[0].op if len(nodes) == 1 else ""
    program = transaction.program([expr for _, exprs in results for expr in exprs], label)
    return program, [type_ for type_, _ in results]


def parameter(transaction: Transaction, type_: Type) -> Value:
    return unflatten(type_, (Tensor(transaction.parameter(leaf)) for leaf in leaves(type_)))


def apply(op: str, operands: Sequence[Value], attributes: Mapping[str, Any]) -> Value:
    """A node's one value: several results come as an Optional, for `list_get` to pick from."""
    result = catalog.apply(op, operands, attributes)
    return Optional(*result) if isinstance(result, tuple) else result


def variable_of(op: str, operands: Sequence[Value], attributes: Mapping[str, Any]) -> Name | Tensor:
    """The name that a variable op gives, or the tensor that holds its id."""
    if unknown := attributes.keys() - {"name"}:
        raise InvalidArgumentError(f"{op}: unknown attribute {min(unknown)!r:.60}")
    if len(operands) != (expected := VARIABLE_OPS[op] + (not attributes)):
        raise InvalidArgumentError(f"{op}: takes {expected} inputs, not {len(operands)}")
    if attributes:
        name = as_name(attributes["name"])
        return parse_name(name) if isinstance(name, str) else name
    id_ = operands[0]
    if not isinstance(id_, Tensor) or id_.dtype != dtypes.int32 or id_.size != 1:
        raise InvalidArgumentError(f"{op}: an id is one int32, not {flatten(id_)[0]}")
    return id_


@contextlib.contextmanager
def blaming(position: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"node {position}: {error}") from None


@contextlib.contextmanager
def renumbering(positions: Sequence[int]) -> Iterator[None]:
    """Makes an error that blames node `i` blame `positions[i]`."""
    try:
        yield
    except Error as error:
        message = re.sub(r"^node (\d+)", lambda m: f"node {positions[int(m[1])]}", error.message)
        raise type(error)(message) from None
