"""A token of distilgpt2 through the server, against the same step jitted in process."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from examples import gpt2
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import tensord as td
from benchmarks.contenders import Call
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target

LENGTH, FIRST_TOKEN = 256, 464
CHECKED_STEPS = 4


def checkpoint() -> str:
    return hf_hub_download(gpt2.MODEL, "model.safetensors")


@contextmanager
def served(client: td.Client) -> Iterator[Call]:
    with client.session(compile="strict") as s:
        s.load(checkpoint())
        gpt2.start(s, LENGTH)
        positions, token = itertools.count(1), FIRST_TOKEN

        def call() -> int:
            nonlocal token
            token = int(gpt2.step(s, token))
            if next(positions) % LENGTH == 0:
                s["position"] = 0
            return token

        yield call
        assert s.stats().copies == 0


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
def in_process(_: td.Client) -> Iterator[Call]:
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    loaded = load_file(checkpoint()).items()
    w = {name.removeprefix("transformer."): jax.numpy.array(array) for name, array in loaded}
    empty = partial(jax.numpy.zeros, (gpt2.HEADS, LENGTH, gpt2.HEAD_WIDTH), np.float32)
    caches = [(empty(), empty()) for _ in range(gpt2.LAYERS)]
    step = jax.jit(jax_step, donate_argnums=1)
    positions, token = itertools.cycle(range(LENGTH)), FIRST_TOKEN

    def call() -> int:
        nonlocal caches, token
        caches, best = step(w, caches, token, next(positions))
        token = int(best)
        return token

    yield call


def first_tokens(client: td.Client) -> list[int]:
    with in_process(client) as call:
        return [call() for _ in range(CHECKED_STEPS)]


def one_session(bench: Bench) -> Iterator[Result]:
    expected = list(map(np.array, bench.run_fresh("tensord", first_tokens)))
    cases = {"tensord": Case("tensord", served), "in process": Case("tensord", in_process)}
    ours, theirs = (1 / seconds for seconds in bench.time(cases, expected).values())
    source = f"{ours:.0f} / {theirs:.0f} tokens a second"
    yield Result("tensord's rate / in process", ours / theirs, Target("at least", 0.9), source)


ROWS = {"distilgpt2": one_session}
