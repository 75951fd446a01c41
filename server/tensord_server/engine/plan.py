"""What both tiers need to know about a program before it runs."""

from functools import cached_property
from typing import NamedTuple

from tensord.ir.constant import Constant
from tensord.ir.graph import Program, first_tensors
from tensord.ir.indexing import Key
from tensord.ir.types import leaves
from tensord_server.engine import costs
from tensord_server.engine.overwriting import find_in_place, scatter_chain
from tensord_server.engine.rewrite import subgraph

# The ops that NumPy lacks.
COMPILED_ONLY = frozenset(["conv", "grad"])
# The ops whose time depends on the values that they get.
_BRANCHING = frozenset(["cond", "while_loop"])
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
        # Strings cannot be compiled, so those that are only assigned or returned stay outside.
        nodes = {
            output: program.graph.nodes[output - first] for output in outputs if output >= first
        }
        texts = {
            output: node.attributes[0][1]
            for output, node in nodes.items()
            if node.op == "constant" and program.graph.types[output].dtype.hasobject
        }
        self.texts: list[Constant] = list(texts.values())
        replacements: dict[int, int] = {}
        written: dict[int, int] = {}
        for input_, position in _replacements(program):
            output = outputs[position]
            is_alike = program.graph.types[output] == program.graph.types[input_]
            if output >= first and is_alike and output not in replacements and output not in texts:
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
                chain = scatter_chain(program.graph, output, input_)
                for node in (program.graph.nodes[value - first] for value in chain):
                    indices = range(len(outputs), len(outputs) + len(node.inputs) - 2)
                    place = Place(dict(node.attributes)["key"], indices)
                    self.places.setdefault(written[output], []).append(place)
                    outputs += node.inputs[2:]
        computed += [o for o in dict.fromkeys(outputs) if o >= first and o not in replacements]
        computed = [output for output in computed if output not in texts]
        self.graph = subgraph(program.graph, computed, checked=True)

        # Where to find each of those outputs among the inputs, the texts and the graph's outputs.
        numbers = {output: number for number, output in enumerate([*texts, *computed], first)}
        self.sources = [numbers.get(output, output) for output in outputs]
        self.passed_through = {source for source in self.sources if source < first}
        self.output_types = [self.graph.types[output] for output in self.graph.outputs]
        self.used = sorted({i for node in self.graph.nodes for i in node.inputs if i < first})
        graphs = list(self.graph.walk())
        touched = [self.graph.types[i] for i in self.used]
        touched += [type_ for graph in graphs for type_ in graph.types[len(graph.inputs) :]]
        self.has_strings = any(type_.dtype.hasobject for type_ in touched)
        ops = {node.op for graph in graphs for node in graph.nodes}
        self.compiled_only = sorted(ops & COMPILED_ONLY)
        self.branches = not ops.isdisjoint(_BRANCHING)

        # For each input whose replacement is made by scatters alone, those scatters.
        self.patches: dict[int, list[int]] = {}
        for input_, output in zip(self.replaced, self.graph.outputs, strict=False):
            if chain := scatter_chain(self.graph, output, input_):
                self.patches[input_] = chain
        self.in_place, self.patched_in_place = find_in_place(self.graph, self.patches)

    @cached_property
    def peak_bytes(self) -> int:
        in_variables = {value for i in self.patched_in_place for value in self.patches[i]}
        return costs.peak_bytes(self.graph, in_variables)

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
