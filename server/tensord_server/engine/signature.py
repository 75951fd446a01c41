"""What identifies an executable, and how to tell a person why two differ."""

import hashlib
from typing import NamedTuple

from tensord.ir.constant import Constant
from tensord.ir.types import TensorType, leaves
from tensord_server.engine.plan import Plan

_PARTS_SHOWN = 12


class Part(NamedTuple):
    """An argument: a variable, a parameter or a constant."""

    label: str
    type: TensorType
    # For a constant, what it looks like and the digest of its bytes.
    content: tuple[str, bytes] | None = None

    def __str__(self) -> str:
        return f"{self.type} = {self.content[0]}" if self.content else str(self.type)

    def difference_from(self, earlier: "Part") -> str:
        if (self.content is None) != (earlier.content is None):
            return f"{earlier.label} became {self.label}"
        if str(self) == str(earlier):
            return f"{self.label} has other bytes"
        return f"{self.label} was {earlier}, now {self}"


class Signature(NamedTuple):
    # Covers all that the executable depends on. Variables' names and values are not part of it.
    key: str
    # The same for programs that differ only in shapes, dtypes, constants and attributes.
    family: str
    name: str
    parts: tuple[Part, ...]
    # Follows from the rest, in one server. It is known once the program has compiled.
    device: str = "cpu"

    def __str__(self) -> str:
        shown = [f"{part.label}: {part}" for part in self.parts[:_PARTS_SHOWN]]
        if len(self.parts) > len(shown):
            shown.append(f"... {len(self.parts)} in all")
        return f"{self.name}({', '.join(shown)}) on {self.device}"

    def batched(self, size: int, shared: tuple[int, ...]) -> "Signature":
        """For `size` calls at once, which have these inputs in common."""
        key, family = _digest((self.key, size, shared)), _digest((self.family, size))
        return Signature(key, family, f"{self.name} x{size}", self.parts)

    def difference_from(self, earlier: "Signature") -> str:
        pairs = zip(earlier.parts, self.parts, strict=False)
        # A variable's name is not in the key, so that alone is no reason.
        changes = [new.difference_from(old) for old, new in pairs if old[1:] != new[1:]]
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        return "; ".join(changes[:3]) + more or "an op's operands or attributes differ"


def signature_of(plan: Plan, tenant: str) -> Signature:
    """Tenants share no entry, so that none can learn what another runs."""
    program, graph = plan.program, plan.graph
    labels = [f"variable {name!r}" for name, t in program.reads.items() for _ in leaves(t)]
    labels += [f"input {position}" for position in range(len(program.parameters))]
    parts = [*map(Part, labels, graph.inputs)]

    structure: list[object] = [
        tenant,
        [*map(str, graph.inputs)],
        graph.outputs,
        plan.replaced,
    ]
    for node in graph.nodes:
        if node.op == "constant":
            value: Constant = node.attributes[0][1]
            digest = hashlib.sha256(value.data).digest()
            structure.append((str(value.type), digest))
            label = f"constant {len(parts) - len(labels)}"
            parts.append(Part(label, value.type, (str(value), digest)))
        else:
            structure.append(tuple(node))

    # Reshapes and checks come and go with the shapes.
    ops = [node.op for inner in graph.walk() for node in inner.nodes]
    ops = [op for op in ops if op not in ("constant", "reshape", "check_range", "item")]
    name = program.name or (" ".join(ops[:3]) + " ..." * (len(ops) > 3)) or graph.nodes[0].op
    return Signature(_digest(structure), _digest((tenant, name, ops)), name, tuple(parts))


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()
