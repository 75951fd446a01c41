"""Nodes and programs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensord.ir.constant import Constant
from tensord.ir.dtypes import NAMES, as_dtype
from tensord.ir.errors import Error, InvalidArgumentError, ResourceExhaustedError
from tensord.ir.graph import Attributes, Graph, Node, Program, tensor_types
from tensord.ir.nested import MAX_BODY_NESTING
from tensord.ir.types import parse_name, spell
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import values

MAX_NODES = 1_000_000
MAX_BODIES = 30_000
# The total `Program.weight` that one stream may have defined at a time.
MAX_DEFINED_WEIGHT = 2 * MAX_NODES


def encode_graph(
    nodes: Iterable[Node], outputs: Iterable[int], bodies: list[pb.Body] | None = None
) -> pb.Graph:
    """The nodes' bodies are appended to `bodies`, each after those inside it."""
    graph = pb.Graph(outputs=outputs)
    for op, inputs, attributes in nodes:
        node = graph.nodes.add(op=op, inputs=inputs)
        for key, setting in attributes:
            if type(setting) is Graph and bodies is not None:
                inner = encode_graph(setting.nodes, setting.outputs, bodies)
                node.attributes[key].body = len(bodies)
                bodies.append(
                    pb.Body(inputs=map(values.encode_tensor, setting.inputs), graph=inner)
                )
            else:
                encode_attribute(setting, node.attributes[key])
    return graph


def encode_attribute(setting: Any, into: pb.Attribute) -> None:
    match setting:
        case None:
            pass
        case Constant(type_, data):
            tensor = into.tensor
            tensor.dtype, tensor.data = NAMES[type_.dtype], data
            tensor.shape.extend(type_.shape)
        case np.generic():
            encode_attribute(setting.item(), into)
        case bool():
            into.flag = setting
        case int() if -(2**63) <= setting < 2**63:
            into.integer = setting
        case float():
            into.real = setting
        case str():
            into.text = setting
        case tuple() | list():
            into.list.SetInParent()
            for item in setting:
                encode_attribute(item, into.list.items.add())
        case np.dtype() | type():
            into.text = NAMES[as_dtype(setting)]
        case int() if not 0 <= setting < 2**64:
            raise InvalidArgumentError("an attribute's integer must fit in 64 bits")
        case np.ndarray() | complex() | int():
            array = np.asarray(setting)
            encode_attribute(Constant.of(array.astype(as_dtype(array.dtype))), into)
        case _:
            raise InvalidArgumentError(f"{setting!r:.60} cannot be an attribute")


def decode_attributes(
    attributes: Mapping[str, pb.Attribute], bodies: dict[int, Graph] | None = None
) -> Attributes:
    return tuple([(key, decode_attribute(attributes[key], bodies)) for key in sorted(attributes)])


def decode_attribute(attribute: pb.Attribute, bodies: dict[int, Graph] | None = None) -> Any:
    """A body leaves `bodies` when it is used: shared, a few could stand for countless nodes."""
    match kind := attribute.WhichOneof("kind"):
        case None:
            return None
        case "list":
            # Protobuf's parser has already bounded the nesting.
            return tuple([decode_attribute(item) for item in attribute.list.items])
        case "tensor":
            return Constant.of(values.decode_tensor(attribute.tensor))
        case "body":
            if bodies is None or attribute.body not in bodies:
                raise InvalidArgumentError(f"body {attribute.body} is undefined or already used")
            return bodies.pop(attribute.body)
    return getattr(attribute, kind)


def count_nodes(program: pb.Program) -> int:
    """Those of its bodies too, without decoding any. It is inexact only far above the limit."""
    nested = sum(len(body.graph.nodes) for body in program.bodies[:MAX_BODIES])
    return len(program.graph.nodes) + len(program.bodies) + nested


def _check_count(count: int, things: str, limit: int) -> None:
    if count > limit:
        raise ResourceExhaustedError(f"{count} {things} are above the limit of {limit}")


def decode_nodes(
    nodes: Sequence[pb.Node], bodies: dict[int, Graph] | None = None
) -> tuple[Node, ...]:
    _check_count(len(nodes), "nodes", MAX_NODES)
    decoded: list[Node] = []
    try:
        for node in nodes:
            attributes = decode_attributes(node.attributes, bodies) if node.attributes else ()
            decoded.append(Node(node.op, tuple(node.inputs), attributes))
    except Error as error:
        raise type(error)(f"node {len(decoded)}: {error}") from None
    return tuple(decoded)


def _decode_bodies(messages: Sequence[pb.Body]) -> dict[int, Graph]:
    """Those that no other body uses."""
    bodies: dict[int, Graph] = {}
    for position, message in enumerate(messages):
        inputs = tuple(map(values.decode_tensor_type, message.inputs))
        nodes = decode_nodes(message.graph.nodes, bodies)
        body = bodies[position] = Graph(inputs, nodes, tuple(message.graph.outputs))
        # Now, before anything recurses through them.
        if body.nesting >= MAX_BODY_NESTING:
            raise InvalidArgumentError(f"bodies are nested more than {MAX_BODY_NESTING} deep")
    return bodies


def encode_program(program: Program) -> pb.Program:
    listing = program.listing
    bodies: list[pb.Body] = []
    return pb.Program(
        graph=encode_graph(program.graph.nodes, program.graph.outputs, bodies),
        bodies=bodies,
        reads=values.encode_types(program.reads),
        parameters=map(values.encode_tensor, program.parameters),
        writes=values.encode_types(program.writes),
        deletes=map(spell, program.deletes),
        absent=map(spell, program.absent),
        listing=None if listing is None else pb.Names(names=map(spell, listing)),
        name=program.name,
    )


def decode_program(message: pb.Program) -> Program:
    """The program, checked."""
    _check_count(len(message.bodies), "bodies", MAX_BODIES)
    _check_count(count_nodes(message), "nodes", MAX_NODES)
    nodes = decode_nodes(message.graph.nodes, _decode_bodies(message.bodies))
    reads = values.decode_types(message.reads)
    inputs = (*tensor_types(reads.values()), *map(values.decode_tensor_type, message.parameters))
    program = Program(
        Graph(inputs, nodes, tuple(message.graph.outputs)),
        reads,
        values.decode_types(message.writes),
        tuple(dict.fromkeys(map(parse_name, message.deletes))),
        tuple(map(parse_name, message.absent)),
        tuple(map(parse_name, message.listing.names)) if message.HasField("listing") else None,
        message.name[:200],
    )
    program.check()
    return program
