"""Joins the lazy arguments of a call to the function's own program, so that both are one step."""

import functools

from tensord.ir.errors import StaleError
from tensord.ir.graph import Graph, Node, Program, first_tensors, tensor_types
from tensord.ir.types import leaves


@functools.lru_cache(maxsize=64)
def splice(arguments: Program, body: Program, kept: tuple[int, ...]) -> Program:
    """Runs `body` on the first results of `arguments`. Those at `kept` follow its own results."""
    reads = arguments.reads | body.reads
    for name, type_ in arguments.reads.items():
        if reads[name] != type_:
            raise StaleError(f"variable {name!r} was read as {type_}, but is {reads[name]} now")
    starts = first_tensors(reads)
    inputs = (*tensor_types(reads.values()), *arguments.parameters)
    nodes: list[Node] = []

    def append(program: Program, parameters: list[int]) -> list[int]:
        numbers = [
            starts[name] + position
            for name, type_ in program.reads.items()
            for position, _ in enumerate(leaves(type_))
        ]
        numbers += parameters
        for op, operands, attributes in program.graph.nodes:
            numbers.append(len(inputs) + len(nodes))
            nodes.append(Node(op, tuple([numbers[i] for i in operands]), attributes))
        return [numbers[output] for output in program.graph.outputs]

    computed = append(arguments, [*range(len(inputs) - len(arguments.parameters), len(inputs))])
    outputs = append(body, computed[: len(body.parameters)]) + [computed[i] for i in kept]
    graph = Graph(inputs, tuple(nodes), tuple(outputs))
    return Program(graph, reads, body.writes, body.deletes, body.absent, body.listing, body.name)
