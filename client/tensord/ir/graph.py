"""The immutable Graph, and the Program that binds one to a session's variables.

Values are numbered from 0: the inputs, then one for each node. An attribute may be a graph of its
own, a body: see `nested.py`. Everything here is hashable and compares by content, except a Program,
which compares by identity so that it is a cheap key.
"""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from tensord.ir.constant import Constant
from tensord.ir.errors import Error, InvalidArgumentError
from tensord.ir.rules import infer
from tensord.ir.types import Name, TensorType, TupleType, Type, leaves

Attributes: TypeAlias = tuple[tuple[str, Any], ...]


class Node(NamedTuple):
    op: str
    inputs: tuple[int, ...] = ()
    attributes: Attributes = ()

    @property
    def bodies(self) -> "list[Graph]":
        return [setting for _, setting in self.attributes if type(setting) is Graph]


@dataclass(frozen=True)
class Graph:
    """A pure function from tensors to tensors."""

    inputs: tuple[TensorType, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @cached_property
    def types(self) -> tuple[TensorType, ...]:
        """The type of each value. Raises for the first bad node, even if nothing uses it."""
        types = list(self.inputs)
        for position, node in enumerate(self.nodes):
            try:
                types.append(infer(node.op, tuple(pick(types, node.inputs)), node.attributes))
            except Error as error:
                raise type(error)(f"node {position}: {error}") from None
        if TupleType in map(type, pick(types, self.outputs)):
            raise InvalidArgumentError("a tuple cannot be an output; pick an item first")
        return tuple(types)

    @cached_property
    def sizes(self) -> list[int]:
        """The footprint of each value."""
        sizes = {type_: type_.footprint for type_ in set(self.types)}
        return [sizes[type_] for type_ in self.types]

    @cached_property
    def bodies(self) -> "list[Graph]":
        return [body for node in self.nodes if node.attributes for body in node.bodies]

    @cached_property
    def nesting(self) -> int:
        """How many levels of bodies it has."""
        return max([body.nesting + 1 for body in self.bodies], default=0)

    def walk(self) -> "Iterator[Graph]":
        """Itself, and its bodies at any depth."""
        yield self
        for body in self.bodies:
            yield from body.walk()

    def ancestors(self, values: Iterable[int]) -> set[int]:
        """The values that these are computed from, themselves included."""
        found = set(values)
        for value in range(len(self.types) - 1, len(self.inputs) - 1, -1):
            if value in found:
                found.update(self.nodes[value - len(self.inputs)].inputs)
        return found

    def __str__(self) -> str:
        def refer(values: Iterable[int]) -> list[str]:
            return [f"%{value}" for value in values]

        inputs = ", ".join(f"%{value}: {type_}" for value, type_ in enumerate(self.inputs))
        lines = [f"graph({inputs}):"]
        for value, (op, operands, attributes) in enumerate(self.nodes, len(self.inputs)):
            bodies = {key: setting for key, setting in attributes if type(setting) is Graph}
            settings = [f"{key}={setting}" for key, setting in attributes if key not in bodies]
            arguments = [*refer(operands), *settings]
            lines.append(f"  %{value}: {self.types[value]} = {op}({', '.join(arguments)})")
            lines += [textwrap.indent(f"{key}: {body}", "    ") for key, body in bodies.items()]
        return "\n".join([*lines, f"  return {', '.join(refer(self.outputs))}"])


@dataclass(frozen=True, eq=False)
class Program:
    """A graph as one transaction on a session.

    The graph's inputs are the tensors of `reads`, then the parameters. Its outputs are the tensors
    of `writes`, then the results. It holds only for a session whose variables have the types in
    `reads`, lack those in `absent` and, if `listing` is given, are exactly those.
    """

    graph: Graph
    reads: dict[Name, Type]
    writes: dict[Name, Type]
    deletes: tuple[Name, ...] = ()
    absent: tuple[Name, ...] = ()
    listing: tuple[Name, ...] | None = None
    name: str = ""

    @cached_property
    def parameters(self) -> tuple[TensorType, ...]:
        return self.graph.inputs[len(tensor_types(self.reads.values())) :]

    @cached_property
    def result_types(self) -> tuple[TensorType, ...]:
        results = self.graph.outputs[len(tensor_types(self.writes.values())) :]
        return tuple(pick(self.graph.types, results))

    @cached_property
    def weight(self) -> int:
        """Roughly the memory that the program takes, in nodes. Caches of programs bound this."""
        graphs = list(self.graph.walk())
        nodes = [node for graph in graphs for node in graph.nodes]
        constants = (dict(node.attributes)["value"] for node in nodes if node.op == "constant")
        embedded = sum(len(value.data) for value in constants if isinstance(value, Constant))
        return sum(32 + len(graph.inputs) for graph in graphs) + len(nodes) + embedded // 512

    def holds_for(self, types: dict[Name, Type]) -> bool:
        return (
            self.reads.items() <= types.items()
            and (not self.absent or types.keys().isdisjoint(self.absent))
            and (self.listing is None or self.listing == tuple(types))
        )

    def check(self) -> None:
        """Raises unless every node is well typed and the outputs are what `writes` says."""
        written = tensor_types(self.writes.values())
        found = pick(self.graph.types, self.graph.outputs[: len(written)])
        if found != written:
            raise InvalidArgumentError(
                f"the program writes {', '.join(map(str, written)):.200}, "
                f"but its first outputs are {', '.join(map(str, found)) or 'missing':.200}"
            )


def tensor_types(types: Iterable[Type]) -> list[TensorType]:
    return [leaf for type_ in types for leaf in leaves(type_)]


def first_tensors(variables: dict[Name, Type]) -> dict[Name, int]:
    """Where each variable starts when all their tensors are in one list."""
    starts, start = {}, 0
    for name, type_ in variables.items():
        starts[name] = start
        start += len(list(leaves(type_)))
    return starts


def pick(values: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    try:
        return [values[position] for position in positions]
    except IndexError:
        raise InvalidArgumentError(
            f"value {max(positions)} is used, but only {len(values)} are defined by then"
        ) from None
