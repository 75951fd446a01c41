"""Graphs of named ops, as `Run` and `RunOp` take them. Each op's signature says what to give it."""

import functools
import inspect
import re

from abuse.fuzz import values
from tensord.array.catalog import FUNCTIONS
from tensord.ir.dtypes import NAMES
from tensord.ir.elementwise import ELEMENTWISE
from tensord.ir.graph import Node
from tensord.ir.rules import RULES
from tensord.ir.types import TensorType
from tensord.tracing.lowering import VARIABLE_OPS
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import encode_graph

VARIABLES = "a", "b"
# The elementwise ops are many and alike, and would crowd out the rest.
_OPS = [*ELEMENTWISE, *[op for op in FUNCTIONS if op not in ELEMENTWISE] * 4]
_OPS += [*VARIABLE_OPS] * 20
_WORDS = "same", "valid", "tanh", "none", "i,i", "ij,jk->ik", "...i->i...", "ii->i", "i->ii"


def graph(dice):
    """The graph, and its inputs."""
    dtype, shape = dice.dtype("biufffcs"), dice.shape()
    inputs = [_input(dice, dtype, shape) for _ in range(dice.randint(1, 3))]
    nodes = []
    if dice.chance(0.3):  # No message could carry a tensor of this size.
        huge = dice.shape(hostility=0.5)
        nodes.append(Node("ones", (), (("shape", huge), ("dtype", NAMES[dtype]))))
    for _ in range(dice.choice([1, 1, 1, 2, 3])):
        nodes.append(_node(dice, len(inputs) + len(nodes)))
    last = len(inputs) + len(nodes) - 1
    return encode_graph(nodes, [last + dice.chance(0.01)]), inputs


def _input(dice, dtype, shape):
    if dice.chance(0.1):
        return pb.Operand(variable=dice.text(*VARIABLES))
    if dice.chance(0.2):
        return pb.Operand(value=values.value(dice, hostility=0.05))
    dtype, shape = (dice.dtype("iiubf"), shape[1:]) if dice.chance(0.25) else (dtype, shape)
    type_ = TensorType(dtype, shape)
    return pb.Operand(value={"tensor": values.tensor(dice, values.can_send(type_) and type_, 0)})


def _node(dice, defined):
    def operand():
        return dice.randrange(defined) if dice.chance(0.4) else defined - 1

    op = dice.text(*RULES) if dice.chance(0.05) else dice.choice(_OPS)
    if op in VARIABLE_OPS:
        by_name = (("name", dice.text(*VARIABLES)),) * (not dice.chance(0.3))
        return Node(op, tuple(operand() for _ in range(VARIABLE_OPS[op] + (not by_name))), by_name)
    operands, settings = [], {}
    for name, annotation, kind, is_required in _parameters(op):
        if kind is inspect.Parameter.VAR_POSITIONAL or annotation.endswith("[typing.Any]"):
            operands += [operand() for _ in dice.few()]
        elif not (is_required or dice.chance(0.1 if name == "device" else 0.5)):
            continue
        elif dice.chance(0.08):
            settings[name] = values.setting(dice)
        elif (fitting := _setting(dice, name, annotation)) is not None:
            settings[name] = fitting
        elif kind is not inspect.Parameter.KEYWORD_ONLY and not settings:
            operands.append(operand())
        else:
            settings[name] = dice.integer()
    return Node(op, tuple(operands), tuple(settings.items()))


@functools.cache
def _parameters(op):
    signature = inspect.signature(FUNCTIONS.get(op, lambda *operands, axis=0, size=0, key=0: None))
    return [
        (p.name, str(p.annotation), p.kind, p.default is p.empty)
        for p in signature.parameters.values()
        if p.kind is not p.VAR_KEYWORD
    ]


def _setting(dice, name, annotation):
    """One of the type that is asked for, or None for a tensor."""

    def integer():
        return dice.randint(-2, 2) if name.startswith("ax") else dice.integer()

    if name == "dtype":
        return NAMES[dice.dtype()]
    choices = [lambda word=word: word for word in re.findall(r"(?<!class )'(\w+)'", annotation)]
    for word, draw in {
        "bool": lambda: dice.chance(0.5),
        "int": integer,
        "float|complex": lambda: dice.choice([dice.real, dice.integer])(),
        "str": lambda: dice.text(*_WORDS),
        "Sequence": lambda: tuple(integer() for _ in dice.few()),
    }.items():
        if re.search(rf"\b({word})\b", annotation):
            choices.append(draw)
    return dice.choice(choices)() if choices else None
