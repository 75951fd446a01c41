"""Programs for lazy tensors, reused from one step to the next.

Steps with the same structure share a template. A scalar that differs between two of them is
promoted to an input for good, so a loop with a changing number settles on one program.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import cachetools

from tensord.array.expr import EMBEDDED, HOST, LITERAL, READ, Device, Expr, mixing_error
from tensord.array.options import OPTIONS
from tensord.ir.constant import Constant, to_bytes
from tensord.ir.errors import StaleError
from tensord.ir.graph import Program, first_tensors, tensor_types
from tensord.ir.types import Name, Type, VariantType
from tensord.tracing.backend import SMALL_BYTES
from tensord.tracing.linearize import build_graph, pending_ops, sibling_items

Writes: TypeAlias = Mapping[Name, tuple[Type, Sequence[Expr]]]

_MAX_TEMPLATE_WEIGHT = 100_000


class Effects(NamedTuple):
    """What a step does to variables and assumes of them, beyond the reads in its expressions."""

    writes: Writes = MappingProxyType({})
    deletes: tuple[Name, ...] = ()
    absent: tuple[Name, ...] = ()
    present: tuple[tuple[Name, Type], ...] = ()


class Trace(NamedTuple):
    program: Program
    # The leaves that fill the program's parameters.
    arguments: list[Expr]
    # What was asked for, then what else the step must keep because a tensor holds it.
    results: list[Expr]
    # For each read in the step, whether anything will need it afterwards.
    reads: dict[Expr, bool]


@dataclass
class _Template:
    literals: list[bytes]
    program: Program
    # Positions among the step's leaves.
    parameters: list[int]
    promoted: set[int] = field(default_factory=set)


class Tracer:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._templates: cachetools.LRUCache[Any, _Template] = cachetools.LRUCache(
            _MAX_TEMPLATE_WEIGHT, getsizeof=lambda template: template.program.weight
        )

    def trace(
        self,
        wanted: Sequence[Expr],
        effects: Effects = Effects(),  # noqa: B008 (it is immutable)
        temporary: Expr | None = None,
    ) -> Trace:
        """The step for `wanted` and `effects`. The tensor that holds `temporary` doesn't count."""
        written = [expr for _, exprs in effects.writes.values() for expr in exprs]
        ops = pending_ops([*written, *wanted])
        siblings = sibling_items(ops)
        ops += siblings

        # Ops are numbered from 0 up and leaves from -1 down, so that one pass can do both.
        numbers: dict[Expr, int] = {}
        found: list[Expr] = []
        structure: list[Any] = []
        for position, expr in enumerate(ops):
            structure += (expr.op, expr.attributes)
            for operand in expr.operands:
                if operand not in numbers:
                    found.append(operand)
                    numbers[operand] = -len(found)
                structure.append(numbers[operand])
            numbers[expr] = position

        held = [e for e in ops if e in e.device.held and e is not temporary]
        held += [e for e in siblings if e not in e.device.held]
        uploads = [e for e in found if _is_large_upload(e)]
        results = list(wanted)
        if held or uploads:
            asked = set(wanted)
            results += [expr for expr in held + uploads if expr not in asked]
        for expr in found:
            if expr.device is not self._device and expr.device is not HOST:
                raise mixing_error(self._device, expr.device)
        outputs = written + results
        for expr in outputs:
            if expr not in numbers:
                found.append(expr)
                numbers[expr] = -len(found)

        # A scalar that is only assigned is data, not part of a computation.
        assigned = set(written)
        kinds = [self._kind(leaf, leaf in assigned) for leaf in found]
        read_types = [leaf.source[1] for leaf in found if leaf.op is READ]
        variants = {id(type_): type_ for type_ in read_types if type(type_) is VariantType}
        key = (
            tuple(variants.values()),
            tuple(structure),
            tuple(kinds),
            tuple([numbers[expr] for expr in outputs]),
            tuple([(name, type_) for name, (type_, _) in effects.writes.items()]),
            effects[1:],
        )
        literals = [
            to_bytes(leaf.data) if kind[0] is LITERAL else b""  # type: ignore[arg-type]
            for leaf, kind in zip(found, kinds, strict=True)
        ]
        template = self._templates.get(key)
        promoted = set() if template is None else template.promoted
        if template is not None and literals != template.literals:
            pairs = enumerate(zip(literals, template.literals, strict=True))
            promoted = promoted | {i for i, (now, before) in pairs if now != before}
        if template is None or len(promoted) > len(template.promoted):
            parameters = [i for i, kind in enumerate(kinds) if kind[0] is None or i in promoted]
            reads = [leaf for leaf, kind in zip(found, kinds, strict=True) if kind[0] is READ]
            program = _program(reads, [found[i] for i in parameters], ops, outputs, effects)
            template = _Template(literals, program, parameters, promoted)
            if program.weight <= _MAX_TEMPLATE_WEIGHT:
                self._templates[key] = template

        reads = [leaf for leaf in found if leaf.op is READ and leaf.device is self._device]
        needed = _needed_afterwards(reads, ops, set(results), temporary) if reads else {}
        return Trace(template.program, [found[i] for i in template.parameters], results, needed)

    def _kind(self, leaf: Expr, is_assigned: bool) -> tuple[Any, Any]:
        """How a leaf enters the program, and all of it that the program depends on."""
        if leaf.op is READ and leaf.device is self._device:
            # Without the variable's type, which is in the key once: a variant's can be long.
            return READ, (leaf.source[0], leaf.source[2], leaf.type)
        if is_assigned or leaf.op not in (LITERAL, EMBEDDED):
            return None, leaf.type
        if leaf.op is LITERAL and OPTIONS.get().promote_constants:
            return LITERAL, leaf.type
        assert leaf.data is not None
        return EMBEDDED, Constant.of(leaf.data)


def _is_large_upload(leaf: Expr) -> bool:
    """Such a leaf stays on the server, so that using it again doesn't send it again."""
    return (
        leaf.data is not None
        and leaf.data.nbytes > SMALL_BYTES
        and leaf.op is not EMBEDDED
        and leaf.handle is None
    )


def _program(
    read_leaves: list[Expr],
    parameters: list[Expr],
    ops: list[Expr],
    outputs: list[Expr],
    effects: Effects,
) -> Program:
    reads: dict[Name, Type] = {}
    for name, type_ in [*(leaf.source[:2] for leaf in read_leaves), *effects.present]:
        if reads.setdefault(name, type_) != type_:
            raise StaleError(f"variable {name!r} was read as both {reads[name]} and {type_}")
    starts = first_tensors(reads)
    inputs = tensor_types(reads.values())
    numbers = {leaf: starts[leaf.source[0]] + leaf.source[2] for leaf in read_leaves}
    numbers |= {leaf: number for number, leaf in enumerate(parameters, len(inputs))}
    graph = build_graph(inputs + [leaf.type for leaf in parameters], numbers, ops, outputs)
    writes = {name: type_ for name, (type_, _) in effects.writes.items()}
    return Program(graph, reads, writes, effects.deletes, effects.absent)


def _needed_afterwards(
    reads: list[Expr], ops: list[Expr], results: Collection[Expr], temporary: Expr | None
) -> dict[Expr, bool]:
    gone: Counter[Expr] = Counter()

    def survives(expr: Expr) -> bool:
        if expr in results:
            return False
        return expr.users > gone[expr] or (expr in expr.device.held and expr is not temporary)

    for expr in reversed(ops):
        if not survives(expr):
            for operand in expr.operands:
                gone[operand] += 1
    return {read: survives(read) for read in reads}
