"""Nodes and programs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensord.ir.constant import Constant
from tensord.ir.dtypes import NAMES, as_dtype
from tensord.ir.errors import Error, InvalidArgumentError, ResourceExhaustedError
from tensord.ir.graph import Attributes, Graph, Node, Program, tensor_types
from tensord.ir.types import parse_name, spell
from tensord.v1 import runtime_pb2 as pb
from tensord.wire import values

MAX_NODES = 1_000_000
# The total `Program.weight` that one stream may have defined at a time.
MAX_DEFINED_WEIGHT = 2 * MAX_NODES


def encode_graph(nodes: Iterable[Node], outputs: Iterable[int]) -> pb.Graph:
    graph = pb.Graph(outputs=outputs)
    for op, inputs, attributes in nodes:
        node = graph.nodes.add(op=op, inputs=inputs)
        for key, setting in attributes:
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
        case np.ndarray() | complex() | int():
            array = np.asarray(setting)
            encode_attribute(Constant.of(array.astype(as_dtype(array.dtype))), into)
        case _:
            raise InvalidArgumentError(f"{setting!r:.60} cannot be an attribute")


def decode_attributes(attributes: Mapping[str, pb.Attribute]) -> Attributes:
    return tuple([(key, decode_attribute(attributes[key])) for key in sorted(attributes)])


def decode_attribute(attribute: pb.Attribute) -> Any:
    match kind := attribute.WhichOneof("kind"):
        case None:
            return None
        case "list":
            # Protobuf's parser has already bounded the nesting.
            return tuple([decode_attribute(item) for item in attribute.list.items])
        case "tensor":
            return Constant.of(values.decode_tensor(attribute.tensor))
    return getattr(attribute, kind)


def decode_nodes(nodes: Sequence[pb.Node]) -> tuple[Node, ...]:
    if len(nodes) > MAX_NODES:
        raise ResourceExhaustedError(f"{len(nodes)} nodes are above the limit of {MAX_NODES}")
    decoded: list[Node] = []
    try:
        for node in nodes:
            attributes = decode_attributes(node.attributes) if node.attributes else ()
            decoded.append(Node(node.op, tuple(node.inputs), attributes))
    except Error as error:
        raise type(error)(f"node {len(decoded)}: {error}") from None
    return tuple(decoded)


def encode_program(program: Program) -> pb.Program:
    listing = program.listing
    return pb.Program(
        graph=encode_graph(program.graph.nodes, program.graph.outputs),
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
    reads = values.decode_types(message.reads)
    inputs = (*tensor_types(reads.values()), *map(values.decode_tensor_type, message.parameters))
    program = Program(
        Graph(inputs, decode_nodes(message.graph.nodes), tuple(message.graph.outputs)),
        reads,
        values.decode_types(message.writes),
        tuple(dict.fromkeys(map(parse_name, message.deletes))),
        tuple(map(parse_name, message.absent)),
        tuple(map(parse_name, message.listing.names)) if message.HasField("listing") else None,
        message.name[:200],
    )
    program.check()
    return program
