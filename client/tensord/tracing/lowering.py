"""From a graph of named ops to a Program.

Such a graph is what a person writes by hand, or builds with `Interpreter`: it promotes, takes
variants and uses variables. Lowering calls the same functions that Python code would.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensord.array import catalog
from tensord.array.expr import Expr
from tensord.array.options import options
from tensord.array.tensor import Tensor
from tensord.array.variants import Optional, Value, as_name, flatten, unflatten
from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import Error, InvalidArgumentError, ResourceExhaustedError
from tensord.ir.graph import Node, Program, pick
from tensord.ir.types import UNSET_TYPE, Name, Type, VariantType, leaves, parse_name
from tensord.tracing.transaction import Transaction

# For each, how many operands it takes besides an id.
VARIABLE_OPS = {"read_variable": 0, "assign_variable": 1, "accumulate_variable": 1}

# What a graph may expand to, in ops: this many, and more for each node and tensor that it brings.
FREE_OPS, OPS_A_PART, MAX_OPS = 300_000, 32, 4_000_000
# What else takes about as much time and memory as an op does.
_OPERANDS_AN_OP, _ITEMS_AN_OP, _OPS_AN_EVALUATION = 8, 4, 16


class _Metered(Transaction):
    """Keeps the work of lowering in proportion to the graph.

    A few bytes can ask for a window of millions, or nest a list in itself again and again.
    """

    def __init__(self, variables: Mapping[Name, Type], parts: int) -> None:
        super().__init__(variables)
        self._parts, self._spent = parts, 0.0

    def spend(self, ops: float) -> None:
        self._spent += ops
        if self._spent > (limit := min(FREE_OPS + OPS_A_PART * self._parts, MAX_OPS)):
            raise ResourceExhaustedError(
                f"the graph expands to over {limit} ops, the limit for one of its size; split it"
            )

    def compute_early(self, expr: Expr) -> None:
        self.spend(1 + len(expr.operands) / _OPERANDS_AN_OP)

    def note_items(self, count: float) -> None:
        self.spend(count / _ITEMS_AN_OP)

    def read(self, name: Name) -> Value:
        parts = _count_parts(self._type_of(name) or UNSET_TYPE)
        self._parts += 0 if name in self._reads or name in self._writes else parts
        self.note_items(parts)
        return super().read(name)


def _count_parts(type_: Type) -> int:
    return 1 + (sum(map(_count_parts, type_.items)) if isinstance(type_, VariantType) else 0)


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
    parts = len(nodes) + sum(_count_parts(x) for x in inputs if isinstance(x, tuple))
    transaction = _Metered(variables, parts)
    values = [
        parameter(transaction, x) if isinstance(x, tuple) else transaction.read(x) for x in inputs
    ]
    # Without laziness, each op is offered to `compute_early`, which only counts it.
    with transaction.recording(), options(lazy=False):
        for position, (op, operands, attributes) in enumerate(nodes):
            with blaming(position):
                given, settings = pick(values, operands), dict(attributes)
                if op not in VARIABLE_OPS:
                    values.append(apply(op, given, settings))
                    continue
                name = variable_of(op, given, settings)
                if isinstance(name, Tensor):
                    program = transaction.program([name._expr], pure=True)
                    graph = program.graph
                    transaction.spend(_OPS_AN_EVALUATION + len(graph.nodes))
                    transaction.note_items(len(graph.inputs))
                    name = int(evaluate(program).item())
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
