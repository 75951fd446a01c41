"""Eager Transformers on PyTorch, in the caller's own process: no server and no round trip."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.contenders import Call

serve = partial(nullcontext, "cpu")


@contextmanager
def decoding(device: str, folder: str, first_tokens: list[int], length: int) -> Iterator[Call]:
    """A token for each sequence of one batch. The cache starts again once it holds `length`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).eval()
    tokens, cache = torch.tensor(first_tokens, device=device), None

    @torch.inference_mode()
    def call() -> list[int]:
        nonlocal tokens, cache
        output = model(tokens[:, None], past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1].argmax(-1), output.past_key_values
        if cache.get_seq_length() == length:
            cache = None
        return tokens.tolist()

    yield call
