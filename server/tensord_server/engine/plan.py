"""What both tiers need to know about a program before it runs."""

import math
from collections import Counter
from functools import cached_property

from tensord.ir.graph import Graph, Program, first_tensors
from tensord.ir.types import leaves
from tensord_server.engine.rewrite import subgraph

# These take scratch memory of several times their result.
_SCRATCH_FACTORS = {"sort": 7, "argsort": 7}
# What a node costs before it touches any element, counted in elements.
_NODE_WORK = 2000


class Plan:
    """A program without its mere moves, and with its writes matched to the inputs they replace."""

    def __init__(self, program: Program) -> None:
        self.program = program
        outputs, first = program.graph.outputs, len(program.graph.inputs)
        replacements: dict[int, int] = {}
        for input_, output in _replacements(program):
            if output >= first and program.graph.types[output] == program.graph.types[input_]:
                replacements.setdefault(output, input_)
        # JAX gives donated inputs to the outputs of their type in order, so lead with these.
        computed = sorted(replacements, key=replacements.__getitem__)
        # Inputs that nothing needs after the step. The graph's first outputs replace them in turn.
        self.replaced = [replacements[output] for output in computed]
        computed += [o for o in dict.fromkeys(outputs) if o >= first and o not in replacements]
        self.graph = subgraph(program.graph, computed, checked=True)

        # Where to find each of the program's outputs among the inputs followed by the graph's.
        places = {output: place for place, output in enumerate(computed, first)}
        self.sources = [places.get(output, output) for output in outputs]
        self.passed_through = {source for source in self.sources if source < first}
        self.output_types = [self.graph.types[output] for output in self.graph.outputs]
        self.used = sorted({i for node in self.graph.nodes for i in node.inputs if i < first})
        self.has_strings = any(type_.dtype.hasobject for type_ in self.graph.types)

        # For each input whose replacement is made by scatters alone, those scatters.
        self.patches: dict[int, list[int]] = {}
        for input_, output in zip(self.replaced, self.graph.outputs, strict=False):
            chain = _scatter_chain(self.graph, output)
            if chain and self.graph.nodes[chain[0] - first].inputs[0] == input_:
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
            size = 0 if value in in_variables else graph.sizes[value]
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
    """Pairs each tensor of a variable that is read and written with its new value."""
    read, written = first_tensors(program.reads), first_tensors(program.writes)
    return [
        (read[name] + position, program.graph.outputs[written[name] + position])
        for name, type_ in program.writes.items()
        if name in read
        for position, _ in enumerate(zip(leaves(type_), leaves(program.reads[name]), strict=False))
    ]


def _scatter_chain(graph: Graph, value: int) -> list[int]:
    chain, first = [], len(graph.inputs)
    while value >= first and graph.nodes[value - first].op == "scatter":
        chain.append(value)
        value = graph.nodes[value - first].inputs[0]
    return chain[::-1]
