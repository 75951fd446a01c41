"""Functions serialized by `jax.export`, on XLA."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np
from jax.tree_util import SequenceKey, keystr

from tensord.ir import dtypes
from tensord.ir.dtypes import HostArray
from tensord.ir.errors import InvalidArgumentError, ResourceExhaustedError
from tensord.ir.ports import Port
from tensord.ir.types import Shape
from tensord_server.models.network import Arrays, Network

# Symbolic dimensions need an executable for each set of sizes. The latest used are kept.
MAX_EXECUTABLES = 64
# Beyond any machine. XLA would abort the process on a size that overflows.
_MAX_ELEMENTS = 1 << 48


class StableHloNetwork(Network):
    platform = "jax_stablehlo"

    def __init__(self, path: Path) -> None:
        content = bytearray(path.read_bytes())
        try:
            with jax.enable_x64(True):
                exported = jax.export.deserialize(content)
                exported.mlir_module()
        except Exception as error:  # Nothing verifies the bytes, so anything may be raised.
            raise InvalidArgumentError(
                f"cannot load {path.name} as the result of jax.export's serialize(): {error}"
            ) from None
        if "cpu" not in exported.platforms or exported.nr_devices != 1:
            raise InvalidArgumentError(
                f"{path.name} was exported for {exported.nr_devices} of"
                f" {' or '.join(exported.platforms)}, but must run on one cpu"
            )
        # Arguments and keywords are the two halves of one tree, and neither half has a name.
        self.inputs = _ports("input", [p[1:] for p in _paths(exported.in_tree)], exported.in_avals)
        self.outputs = _ports("output", _paths(exported.out_tree), exported.out_avals)
        self.state = []
        self.executable = functools.lru_cache(MAX_EXECUTABLES)(
            functools.partial(_compile, exported)
        )

    def run(self, inputs: Arrays) -> dict[str, HostArray]:
        arguments = [inputs[port.name] for port in self.inputs]
        try:
            with jax.enable_x64(True):
                results = self.executable(*[x.shape for x in arguments])(*arguments)
            # Copies, since XLA may give back an input, or one buffer twice.
            return {p.name: np.array(x) for p, x in zip(self.outputs, results, strict=True)}
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise ResourceExhaustedError("the model ran out of memory") from None
            raise InvalidArgumentError(_cause(error)) from None


def _compile(exported: Any, *shapes: Shape) -> Any:
    # JAX keeps its own caches by function, so with a new one they go when the executable goes.
    def flat(*leaves: jax.Array) -> list[Any]:
        arguments, keywords = exported.in_tree.unflatten(leaves)
        return jax.tree.leaves(exported.call(*arguments, **keywords))

    pairs = zip(shapes, exported.in_avals, strict=True)
    traced = jax.jit(flat).trace(*[jax.ShapeDtypeStruct(s, x.dtype) for s, x in pairs])
    if any(math.prod(result.shape) > _MAX_ELEMENTS for result in traced.out_info):
        raise ResourceExhaustedError("the model ran out of memory")
    return traced.lower().compile()


def _cause(error: Exception) -> str:
    """The sentence that says what is wrong, without the source locations around it."""
    line = str(error.__cause__ or error).partition("\n")[0]
    return line.rpartition(": error: ")[2].partition(" Using the following")[0].strip()


def _paths(tree: Any) -> list[tuple[Any, ...]]:
    return [path for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))]


def _ports(side: str, paths: list[tuple[Any, ...]], values: Sequence[Any]) -> list[Port]:
    ports = []
    for name, value in zip(_names(side, paths), values, strict=True):
        if str(value.dtype) not in dtypes.BY_NAME:
            raise InvalidArgumentError(
                f"{name!r} is {value.dtype}, but inputs and outputs must be tensors of"
                f" {', '.join(dtypes.BY_NAME)}"
            )
        shape = tuple(n if isinstance(n, int) else str(n) for n in value.shape)
        ports.append(Port(name, dtypes.BY_NAME[str(value.dtype)], shape))
    return ports


def _names(side: str, paths: list[tuple[Any, ...]]) -> list[str]:
    """Each leaf's path from its first key on. Leaves with no key are numbered."""
    keyed = [keystr(_from_first_key(path), simple=True, separator=".") for path in paths]
    numbered = [f"{side}_{i}" for i in range(len(paths))]
    spare = iter([side] if keyed.count("") == 1 else numbered)
    names = [name or next(spare) for name in keyed]
    return names if len(set(names)) == len(names) else numbered


def _from_first_key(path: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(itertools.dropwhile(lambda step: isinstance(step, SequenceKey), path))
