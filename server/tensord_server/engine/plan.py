"""What both tiers need to know about a program before it runs."""

import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from tensord.ir.graph import Graph, Program, first_tensors
from tensord.ir.indexing import Key
from tensord.ir.types import leaves
from tensord_server.engine.rewrite import subgraph

# These take scratch memory of several times their result.
_SCRATCH_FACTORS = {"sort": 7, "argsort": 7}
# What a node costs before it touches any element, counted in elements.
_NODE_WORK = 2000
# Up to this size, storing a whole tensor costs no more than storing a patch.
_PATCHABLE_BYTES = 64 << 10


class Place(NamedTuple):
    key: Key
    # Positions in `Plan.sources`.
    indices: range


class Plan:
    """A program without its mere moves, and with its writes matched to the inputs they replace."""

    def __init__(self, program: Program) -> None:
        self.program = program
        outputs, first = list(program.graph.outputs), len(program.graph.inputs)
        replacements: dict[int, int] = {}
        written: dict[int, int] = {}
        for input_, position in _replacements(program):
            output = outputs[position]
            is_alike = program.graph.types[output] == program.graph.types[input_]
            if output >= first and is_alike and output not in replacements:
                replacements[output], written[output] = input_, position
        # JAX gives donated inputs to the outputs of their type in order, so lead with these.
        computed = sorted(replacements, key=replacements.__getitem__)
        # Inputs that nothing needs after the step. The graph's first outputs replace them in turn.
        self.replaced = [replacements[output] for output in computed]
        # For each large written tensor that only scatters change: where they write. The indices
        # become further outputs, so that a durable session can store just those places.
        self.places: dict[int, list[Place]] = {}
        for output, input_ in replacements.items():
            if program.graph.sizes[input_] > _PATCHABLE_BYTES:
                chain = _scatter_chain(program.graph, output, input_)
                for node in (program.graph.nodes[value - first] for value in chain):
                    indices = range(len(outputs), len(outputs) + len(node.inputs) - 2)
                    place = Place(dict(node.attributes)["key"], indices)
                    self.places.setdefault(written[output], []).append(place)
                    outputs += node.inputs[2:]
        computed += [o for o in dict.fromkeys(outputs) if o >= first and o not in replacements]
        self.graph = subgraph(program.graph, computed, checked=True)

        # Where to find each of those outputs among the inputs followed by the graph's outputs.
        numbers = {output: number for number, output in enumerate(computed, first)}
        self.sources = [numbers.get(output, output) for output in outputs]
        self.passed_through = {source for source in self.sources if source < first}
        self.output_types = [self.graph.types[output] for output in self.graph.outputs]
        self.used = sorted({i for node in self.graph.nodes for i in node.inputs if i < first})
        self.has_strings = any(type_.dtype.hasobject for type_ in self.graph.types)

        # For each input whose replacement is made by scatters alone, those scatters.
        self.patches: dict[int, list[int]] = {}
        for input_, output in zip(self.replaced, self.graph.outputs, strict=False):
            if chain := _scatter_chain(self.graph, output, input_):
                self.patches[input_] = chain
        self.in_place, self.patched_in_place = self._find_in_place()

    def _find_in_place(self) -> tuple[set[int], list[int]]:
        """The scatters that may overwrite their operand, and the inputs that they overwrite."""
        graph, first = self.graph, len(self.graph.inputs)
        last = self._last_uses
        scatters = {v: n.inputs for v, n in enumerate(graph.nodes, first) if n.op == "scatter"}
        ends = {v for v, (x, *rest) in scatters.items() if last[x] == v and x not in rest}
        inputs = [i for i, chain in self.patches.items() if ends.issuperset(chain)]
        in_place = {value for value in ends if scatters[value][0] in scatters}
        return in_place | {self.patches[i][0] for i in inputs}, inputs

    @cached_property
    def _last_uses(self) -> dict[int, float]:
        nodes = enumerate(self.graph.nodes, len(self.graph.inputs))
        last: dict[int, float] = {i: value for value, node in nodes for i in node.inputs}
        return last | dict.fromkeys(self.graph.outputs, math.inf)

    @cached_property
    def peak_bytes(self) -> int:
        """The most memory that its results and intermediates hold at once."""
        graph, first = self.graph, len(self.graph.inputs)
        in_variables = {value for i in self.patched_in_place for value in self.patches[i]}
        freed: Counter[float] = Counter()
        live = peak = 0
        for value, node in enumerate(graph.nodes, first):
            is_view = node.op == "reshape" and node.inputs[0] < first
            is_free = value in in_variables or (is_view and self._last_uses[value] < math.inf)
            size = 0 if is_free else graph.sizes[value]
            peak = max(peak, live + size * _SCRATCH_FACTORS.get(node.op, 1))
            freed[self._last_uses[value]] += size
            live += size - freed.pop(value, 0)
        return peak

    @cached_property
    def work(self) -> int:
        """A bound on the elements that interpreting it touches."""
        sizes, total = self.graph.sizes, 0
        for value, node in enumerate(self.graph.nodes, len(self.graph.inputs)):
            touched = max([sizes[value], *[sizes[i] for i in node.inputs]])
            inner = self.graph.types[node.inputs[0]].shape[-1] if node.op == "matmul" else 0
            total += _NODE_WORK + touched + inner * self.graph.types[value].size
        return total

    def __str__(self) -> str:
        """Names the step by its largest value, for errors about memory."""
        graph, first = self.graph, len(self.graph.inputs)
        largest = max(range(first, len(graph.types)), key=graph.sizes.__getitem__)
        return f"a step in which {graph.nodes[largest - first].op} gives {graph.types[largest]}"


def _replacements(program: Program) -> list[tuple[int, int]]:
    """Pairs each tensor of a variable that is read and written with the output that replaces it."""
    read, written = first_tensors(program.reads), first_tensors(program.writes)
    return [
        (read[name] + position, written[name] + position)
        for name, type_ in program.writes.items()
        if name in read
        for position, _ in enumerate(zip(leaves(type_), leaves(program.reads[name]), strict=False))
    ]


def _scatter_chain(graph: Graph, value: int, origin: int) -> list[int]:
    """The scatters that lead from `origin` to `value`, if nothing else does."""
    chain, first = [], len(graph.inputs)
    while value >= first and graph.nodes[value - first].op == "scatter":
        chain.append(value)
        value = graph.nodes[value - first].inputs[0]
    return chain[::-1] if value == origin else []
