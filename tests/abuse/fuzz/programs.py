"""Programs of primitive ops that are well typed, but for hostile sizes, settings and indices."""

import contextlib
import math
from typing import NamedTuple

from abuse.fuzz import values
from abuse.fuzz.recipes import RECIPES
from tensord.ir import dtypes
from tensord.ir.constant import Constant
from tensord.ir.dtypes import KINDS, NAMES
from tensord.ir.errors import Error
from tensord.ir.graph import Graph, Node, Program
from tensord.ir.nested import NESTED_RULES
from tensord.ir.rules import infer
from tensord.ir.types import TensorType, TupleType

# Each family of ops comes as often as any other, however many it has.
_FAMILIES = [[op for op in RECIPES if RECIPES[op] is r] for r in dict.fromkeys(RECIPES.values())]


class Value(NamedTuple):
    # Inputs count down from -1 until it is known how many there are.
    number: int
    type: TensorType


class Builder:
    """Grows a graph op by op. An operand of any type is at hand: if huge, as a broadcast."""

    def __init__(self, dice, inputs=(), depth=0):
        self.dice, self.depth = dice, depth
        self.inputs = [Value(-1 - i, type_) for i, type_ in enumerate(inputs)]
        self.values, self._nodes = list(self.inputs), []

    def add(self, op, *operands, **settings):
        """Raises if the op's rule refuses it."""
        attributes = tuple(sorted(settings.items()))
        type_ = infer(op, tuple(x.type for x in operands), attributes)
        self._nodes.append(Node(op, tuple(x.number for x in operands), attributes))
        result = Value(len(self._nodes) - 1, type_)
        if isinstance(type_, TupleType):
            return [self.add("item", result, index=i) for i in range(len(type_.items))]
        self.values.append(result)
        return result

    def grow(self, steps):
        for _ in range(steps):
            op = self.dice.choice(self.dice.choice(_FAMILIES))
            if op not in NESTED_RULES or self.depth < 2:
                with contextlib.suppress(Error):
                    RECIPES[op](self, op)

    def some(self, kinds="biufcs", ranks=range(33)):
        """An earlier value if one will do, or else a new one."""
        earlier = [
            x for x in self.values if KINDS[x.type.dtype] in kinds and len(x.type.shape) in ranks
        ]
        if earlier and not self.dice.chance(0.4):
            return earlier[-1]
        shape = self.dice.shape()
        shape = shape if len(shape) in ranks else self.dice.shape(ranks[0])
        return self.of(self.dice.dtype(kinds), shape)

    def of(self, dtype, shape):
        type_ = TensorType(dtype, tuple(shape))
        earlier = [x for x in self.values if x.type == type_]
        if earlier and not self.dice.chance(0.4):
            return self.dice.choice(earlier)
        if not values.can_send(type_) or (type_.shape and self.dice.chance(0.15)):
            return self.add("broadcast_to", self.of(dtype, ()), shape=type_.shape)
        if self.depth or self.dice.chance(0.2):
            return self.add("constant", value=Constant.of(values.array(self.dice, type_)))
        self.inputs.append(Value(-1 - len(self.inputs), type_))
        self.values.append(self.inputs[-1])
        return self.inputs[-1]

    def summary(self, dtype):
        """A scalar that needs the last value, which would otherwise be dropped unevaluated."""
        if dtype == dtypes.string or not self.values or self.values[-1].type.dtype.hasobject:
            return self.of(dtype, ())
        x = self.values[-1]
        x = self.add("abs", x) if KINDS[x.type.dtype] == "c" else x
        x = self.add("astype", x, dtype="float32")
        x = self.add("sum", x, axis=tuple(range(len(x.type.shape))), keepdims=False)
        return self.add("astype", x, dtype=NAMES[dtype])

    def body(self, operands, results):
        """A graph between these types."""
        inner = Builder(self.dice, operands, self.depth + 1)
        inner.grow(self.dice.randint(0, 2))
        outputs = []
        for type_ in results:
            alike = [x for x in inner.values if x.type == type_]
            if not alike or self.dice.chance(0.5):
                alike = [inner.add("broadcast_to", inner.summary(type_.dtype), shape=type_.shape)]
            outputs.append(alike[-1])
        return inner.graph(outputs)

    def graph(self, outputs):
        def number(n):
            return -1 - n if n < 0 else len(self.inputs) + n

        nodes = [node._replace(inputs=tuple(map(number, node.inputs))) for node in self._nodes]
        types = tuple(x.type for x in self.inputs)
        return Graph(types, tuple(nodes), tuple(number(x.number) for x in outputs))


def program(dice, hostility=0.2):
    """Its first inputs are variables, some of which it writes."""
    builder = Builder(dice)
    builder.grow(dice.randint(1, 3))
    results = [builder.some() if not builder.values else builder.values[-1]]
    if math.prod(results[0].type.shape) > 4096 and dice.chance(0.8):
        results = [builder.summary(dtypes.float32)]
    reads = dict(zip("ab", builder.inputs[: dice.randint(0, 2)], strict=False))
    writes = {
        name: next(y for y in reversed(builder.values) if y.type == x.type)
        for name, x in reads.items()
    }
    graph = builder.graph([*writes.values(), *results])
    return Program(
        _spoiled(dice, graph) if dice.chance(hostility) else graph,
        {name: x.type for name, x in reads.items()},
        {name: x.type for name, x in writes.items()},
    )


def _spoiled(dice, graph):
    """With one mistake, at any depth."""
    if not graph.nodes or dice.chance(0.05):
        return Graph(graph.inputs, graph.nodes, (*graph.outputs, dice.size(0.5) % 2**32))
    nodes = list(graph.nodes)
    set_up = [i for i, node in enumerate(nodes) if node.attributes and node.op != "constant"]
    place = dice.choice(set_up if set_up and dice.chance(0.8) else range(len(nodes)))
    op, inputs, attributes = nodes[place]
    settings = dict(attributes)
    if settings and dice.chance(0.8):
        old = settings[key := dice.choice(list(settings))]
        is_deeper = type(old) is Graph and dice.chance(0.8)
        settings[key] = _spoiled(dice, old) if is_deeper else values.look_alike(dice, old)
    elif dice.chance(0.5):
        inputs = (*inputs[: dice.randint(0, len(inputs))], dice.size() % 2**32)
    elif dice.chance(0.5):
        op = dice.text(*RECIPES)
    else:
        settings[dice.text("x", "op", "xp", "out", "axis", "length")] = values.setting(dice)
    nodes[place] = Node(op, inputs, tuple(settings.items()))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)
