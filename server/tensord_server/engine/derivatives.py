"""Kernels for use under a gradient.

Some kernels get their exact result from bitcasts or by picking constants, through which JAX sees no
slope. Each keeps its value here, and takes its derivative from a plainer twin.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tensord.ir import dtypes
from tensord.ir.dtypes import KINDS, DType
from tensord.ir.graph import Node
from tensord_server.engine.kernels import Array, Kernel, kernel_for

# These move bfloat16 as integers.
_MOVES = ("broadcast_to", "concat", "permute_dims", "scatter", "where")

_TWINS: dict[str, Kernel] = {
    "floor_divide": lambda a, b: jnp.zeros_like(a + b),
    "log2": jnp.log2,
    "nextafter": lambda a, b: jnp.broadcast_arrays(a, b)[0],
    # JAX takes the slope of `x ** 0` at 0 for `0 * inf`.
    "pow": lambda a, b: jnp.power(jnp.where((a == 0) & (b == 0), 1, a), b),
    "remainder": jnp.remainder,
}


def differentiable_kernel(node: Node, dtype: DType) -> Kernel:
    """The compiled tier's kernel for a node whose result has this dtype."""
    kernel = kernel_for(node, jnp)
    if node.op in _TWINS and KINDS[dtype] in "fc":
        return _with_slope_of(_TWINS[node.op], kernel)
    if node.op in _MOVES and dtype == dtypes.bfloat16:
        return _with_slope_of(functools.partial(_move_as_float32, kernel), kernel)
    return kernel


def _with_slope_of(twin: Kernel, kernel: Kernel) -> Kernel:
    exact = jax.custom_jvp(lambda *operands: kernel(*operands))

    @exact.defjvp
    def _(operands: Any, tangents: Any) -> tuple[Array, Array]:
        return exact(*operands), jax.jvp(twin, operands, tangents)[1]

    return exact


def _move_as_float32(move: Kernel, *operands: Array) -> Array:
    wide = [x.astype(dtypes.float32) if x.dtype == dtypes.bfloat16 else x for x in operands]
    return move(*wide).astype(dtypes.bfloat16)
