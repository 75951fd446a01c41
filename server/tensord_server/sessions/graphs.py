"""Runs graphs of named ops, which the unary calls and the Python interpreter send."""

import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import cachetools

from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.graph import Node, Program
from tensord.ir.types import Name, Type
from tensord.tracing.lowering import lower
from tensord_server.engine.engine import Engine
from tensord_server.engine.memory import Buffer
from tensord_server.engine.runnable import Runnable
from tensord_server.sessions.session import Session
from tensord_server.sessions.state import Value

_MAX_WEIGHT = 200_000
_MAX_ENTRY_WEIGHT = _MAX_WEIGHT // 8


class Lowered(NamedTuple):
    runnable: Runnable
    output_types: list[Type]


class Lowerings:
    """Lowers a graph once for each combination of types and variable ids."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cache: cachetools.LRUCache[Hashable, tuple[Lowered, int]] = cachetools.LRUCache(
            _MAX_WEIGHT, getsizeof=operator.itemgetter(1)
        )

    async def get(
        self,
        session: Session,
        nodes: tuple[Node, ...],
        outputs: tuple[int, ...],
        inputs: Sequence[Value | Name],
    ) -> Lowered:
        kinds = tuple([x.type if isinstance(x, Value) else x for x in inputs])
        arguments = tensors_of(inputs)
        # A graph that is too long to keep is not worth going through on the event loop either.
        is_reusable = len(nodes) < _MAX_ENTRY_WEIGHT
        keyed = nodes if is_reusable else ()
        takes_ids = any(node.op.endswith("_variable") and not node.attributes for node in keyed)
        ids = {i: x.host().item() for i, x in enumerate(arguments) if takes_ids and _may_be_id(x)}
        # In text, since 1, 1.0 and True are equal as keys but not as attributes.
        key = session.tenant, repr(keyed), outputs, kinds, tuple(ids.values())
        found, _ = self._cache.get(key if is_reusable else None, (None, 0))
        if found is not None and found.runnable.program.holds_for(session.types):
            return found

        def evaluate(program: Program) -> HostArray:
            nonlocal is_reusable
            graph = program.graph
            first = len(graph.inputs) - len(arguments)
            sources = {i - first for i in graph.ancestors(graph.outputs) if i < len(graph.inputs)}
            is_reusable = is_reusable and sources <= ids.keys()
            runnable = Runnable(program, session.tenant)
            (id_,) = self._engine.interpret_now(runnable, session.inputs_of(program, arguments))
            return id_.host()

        def build() -> tuple[Lowered, int]:
            program, types = lower(nodes, outputs, kinds, session.types, evaluate)
            # The key and the types can be far larger than the program.
            weight = program.weight + len(repr((key, types))) // 512
            return Lowered(Runnable(program, session.tenant), types), weight

        lowered, weight = await self._engine.in_thread(build, tenant=session.tenant)
        if is_reusable and weight < _MAX_ENTRY_WEIGHT:
            self._cache[key] = lowered, weight
        return lowered


def tensors_of(inputs: Sequence[Value | Name]) -> list[Buffer]:
    return [tensor for x in inputs if isinstance(x, Value) for tensor in x.tensors]


def _may_be_id(tensor: Buffer) -> bool:
    return tensor.type.dtype == dtypes.int32 and tensor.type.size == 1
