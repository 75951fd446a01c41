"""The kernels behind convolution, random numbers and `stop_gradient`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.extend.random
import numpy as np

from tensord.ir import dtypes
from tensord.ir.types import Shape

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


def conv(
    xp: ModuleType,
    x: Any,
    weight: Any,
    *,
    before: Shape,
    after: Shape,
    stride: Shape,
    dilation: Shape,
    groups: int,
) -> Any:
    """NumPy has no such thing, so only the compiled tier comes here."""
    padding = list(zip(before, after, strict=True))
    return jax.lax.conv_general_dilated(
        x, weight, stride, padding, rhs_dilation=dilation, feature_group_count=groups
    )


def _threefry(xp: ModuleType, key: Any, counters: Any) -> Any:
    words = (counters >> 32).astype(dtypes.uint32), counters.astype(dtypes.uint32)
    encrypt = _twenty_rounds if xp is np else jax.extend.random.threefry2x32_p.bind
    high, low = encrypt(key[0], key[1], *words)
    return high.astype(dtypes.uint64) << 32 | low


def _twenty_rounds(key0: Any, key1: Any, a: Any, b: Any) -> tuple[Any, Any]:
    schedule = key0, key1, key0 ^ key1 ^ _KEY_PARITY
    a, b = a + key0, b + key1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << bits | b >> (32 - bits)) ^ a
        a += schedule[group % 3]
        b += schedule[(group + 1) % 3] + group
    return a, b


def _erfinv(xp: ModuleType, x: Any) -> Any:
    if xp is not np:
        return jax.lax.erf_inv(x)
    import scipy.special  # Slow to import, and rarely needed.

    return scipy.special.erfinv(x)


LEARNING_KERNELS: dict[str, Callable[..., Any]] = {
    "erfinv": _erfinv,
    "stop_gradient": lambda xp, x: x if xp is np else jax.lax.stop_gradient(x),
    "threefry": _threefry,
}
