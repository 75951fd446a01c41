"""Greedy decoding with distilgpt2 through the server, against decoding in process."""

import importlib.metadata
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from examples import gpt2
from huggingface_hub import hf_hub_download

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.tensord import settle
from benchmarks.gpt2_in_jax import FIRST_TOKENS, LENGTH, continuations, in_process
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Skipped, Target, rate_ratio

SETTLE_SECONDS = 60


def checkpoint() -> str:
    """Call it outside the workers, which have no network."""
    hf_hub_download(gpt2.MODEL, "config.json")
    return hf_hub_download(gpt2.MODEL, "model.safetensors")


@contextmanager
def served(client: td.Client, file: str) -> Iterator[Call]:
    with client.session(compile="strict") as s:
        s.load(file)
        gpt2.start(s, LENGTH)
        positions, token = itertools.count(1), FIRST_TOKENS[0]

        def call() -> int:
            nonlocal token
            token = int(gpt2.step(s, token))
            if next(positions) % LENGTH == 0:
                s["position"] = 0
            return token

        yield call
        assert s.stats().copies == 0


@contextmanager
def served_together(client: td.Client, file: str, settle_seconds: float) -> Iterator[Call]:
    """A token for each of several sessions, which are forks of one that has the weights."""
    with client.session() as weights, ExitStack() as opened:
        weights.load(file)
        sessions = [opened.enter_context(client.session(parent=weights)) for _ in FIRST_TOKENS]
        tokens, position = FIRST_TOKENS, 0

        def rewind() -> None:
            nonlocal tokens, position
            tokens, position = FIRST_TOKENS, 0
            for s in sessions:
                s["position"] = 0

        def call() -> list[int]:
            nonlocal tokens, position
            if position == LENGTH:
                rewind()
            futures = [gpt2.step.submit(*pair) for pair in zip(sessions, tokens, strict=True)]
            tokens, position = [int(future.result()) for future in futures], position + 1
            return tokens

        for s in sessions:
            gpt2.start(s, LENGTH)
        settle(client, call, calls=5, limit=settle_seconds)
        rewind()  # So that the tokens which are checked come from batches.
        yield call


def expected_tokens(bench: Bench, file: str) -> np.ndarray:
    """By step and sequence, according to JAX in process."""
    return np.transpose(bench.run_fresh("nobody", continuations, file=file))


def eager(contender: str, file: str, sequences: int) -> Case:
    folder, tokens = str(Path(file).parent), FIRST_TOKENS[:sequences]
    return Case(contender, "decoding", folder=folder, first_tokens=tokens, length=LENGTH)


def rates(bench: Bench, cases: dict[str, Case], expected: np.ndarray) -> dict[str, float]:
    """Tokens a second, of the cases that take part."""
    present = {label: case for label, case in cases.items() if bench.has(case.contender)}
    return {k: expected[0].size / t for k, t in bench.time(present, list(expected)).items()}


def on_cpu(bench: Bench) -> Iterator[Result]:
    file, count = checkpoint(), len(FIRST_TOKENS)
    expected = expected_tokens(bench, file)
    one, jitted = "one session", "the step jitted in process"
    many, batch = f"{count} sessions", f"eager Transformers on a batch of {count}"
    alone = {
        one: Case("tensord", served, file=file),
        jitted: Case("tensord", in_process, file=file),
    }
    settle_seconds = 0 if bench.quick else SETTLE_SECONDS
    together = {
        many: Case("tensord", served_together, file=file, settle_seconds=settle_seconds),
        batch: eager("transformers", file, count),
    }
    found = rates(bench, alone, expected[:, :1]) | rates(bench, together, expected)
    yield rate_ratio(found, one, jitted, "tokens", Target("at least", 0.9))
    yield rate_ratio(found, many, one, "tokens", Target("at least", 4))
    if batch in found:
        yield rate_ratio(found, many, batch, "tokens", Target("at least", 2))


def why_no_gpu(bench: Bench) -> str | None:
    if not any(Path("/dev").glob("nvidia[0-9]*")):
        return "This machine has no GPU"
    if not any(
        d.name.replace("_", "-").startswith("jax-cuda") for d in importlib.metadata.distributions()
    ):
        return "The `cuda` extra is not installed"
    return None if bench.has("transformers") else "It needs the peer `transformers`"


def on_gpu(bench: Bench) -> Iterator[Result | Skipped]:
    ours, theirs = "one session on a GPU", "eager Transformers"
    if why := why_no_gpu(bench):
        yield Skipped(f"Rate of {ours} / {theirs}", why)
        return
    file = checkpoint()
    cases = {
        ours: Case("tensord_gpu", served, file=file),
        theirs: eager("transformers_gpu", file, 1),
    }
    found = rates(bench, cases, expected_tokens(bench, file)[:, :1])
    yield rate_ratio(found, ours, theirs, "tokens", Target("at least", 2))


ROWS = {"cpu": on_cpu, "gpu": on_gpu}
