"""distilgpt2 on JAX in process: the rate to keep up with, and the tokens to expect."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from examples import gpt2
from safetensors.numpy import load_file

from benchmarks.contenders import Call

LENGTH, CHECKED_STEPS = 256, 4
FIRST_TOKENS = list(range(464, 480))


def jax_step(w: dict[str, Any], caches: list[Any], token: Any, position: Any) -> tuple[Any, Any]:
    """Written as a JAX user would, and compiled with JAX's defaults."""
    import jax
    import jax.numpy as jnp

    def dense(x: Any, name: str) -> Any:
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x: Any, name: str) -> Any:
        return (x - x.mean()) / jnp.sqrt(x.var() + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    x, updated = w["wte.weight"][token] + w["wpe.weight"][position], []
    for layer, (keys, values) in enumerate(caches):
        projected = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        query, key, value = projected.reshape(3, gpt2.HEADS, 1, gpt2.HEAD_WIDTH)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, key, position, 1)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, position, 1)
        scores = jnp.where(jnp.arange(LENGTH) <= position, query @ keys.mT / 8, -jnp.inf)
        x += dense((jax.nn.softmax(scores) @ values).ravel(), f"h.{layer}.attn.c_proj")
        hidden = dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x += dense(jax.nn.gelu(hidden), f"h.{layer}.mlp.c_proj")
        updated.append((keys, values))
    return updated, jnp.argmax(w["wte.weight"] @ norm(x, "ln_f"))


@contextmanager
def in_process(_: object, file: str, token: int = FIRST_TOKENS[0]) -> Iterator[Call]:
    w, step = _jitted(file)
    empty = partial(np.zeros, (gpt2.HEADS, LENGTH, gpt2.HEAD_WIDTH), np.float32)
    caches = [(empty(), empty()) for _ in range(gpt2.LAYERS)]
    positions = itertools.cycle(range(LENGTH))

    def call() -> int:
        nonlocal caches, token
        caches, best = step(w, caches, token, next(positions))
        token = int(best)
        return token

    yield call


@cache
def _jitted(file: str) -> tuple[dict[str, Any], Any]:
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    loaded = load_file(file).items()
    w = {name.removeprefix("transformer."): jax.numpy.array(array) for name, array in loaded}
    return w, jax.jit(jax_step, donate_argnums=1)


def continuations(_: None, file: str) -> list[list[int]]:
    found = []
    for token in FIRST_TOKENS:
        with in_process(None, file, token) as call:
            found.append([call() for _ in range(CHECKED_STEPS)])
    return found
