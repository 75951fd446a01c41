"""Generates text with distilgpt2. The weights and the key/value cache stay on the server.

    python examples/gpt2.py "The server keeps its state"

It needs huggingface-hub and tokenizers 1.0 or later. Set TENSORD_ADDRESS to use a running server.
"""

import os
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensord as td

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH = 6, 12, 64


def start(s: td.Session, length: int = 256) -> None:
    """Gives a session that has the weights an empty cache for `length` tokens."""
    empty = np.zeros((HEADS, length, HEAD_WIDTH), np.float32)
    caches = {f"{kind}.{layer}": empty for layer in range(LAYERS) for kind in ("keys", "values")}
    s.update(caches, position=0)


@td.function
def step(s: td.Session, token: td.Tensor) -> td.Tensor:
    """Takes in one token, and returns the likeliest next one."""

    def dense(x: td.Tensor, name: str) -> td.Tensor:
        return x @ s[f"transformer.{name}.weight"] + s[f"transformer.{name}.bias"]

    def norm(x: td.Tensor, name: str) -> td.Tensor:
        return td.nn.layer_norm(
            x, weight=s[f"transformer.{name}.weight"], bias=s[f"transformer.{name}.bias"]
        )

    position, embedding = s["position"], s["transformer.wte.weight"]
    x = embedding[token] + s["transformer.wpe.weight"][position]
    for layer in range(LAYERS):
        keys, values = f"keys.{layer}", f"values.{layer}"
        projected = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        query, key, value = td.reshape(projected, (3, HEADS, HEAD_WIDTH))
        s[keys] = s[keys].at[:, position].set(key)
        s[values] = s[values].at[:, position].set(value)
        seen = td.arange(s[keys].shape[1]) <= position
        attended = td.nn.attention(query[:, None], s[keys], s[values], seen)
        x = x + dense(td.reshape(attended, -1), f"h.{layer}.attn.c_proj")
        hidden = dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + dense(td.nn.gelu(hidden, approximate="tanh"), f"h.{layer}.mlp.c_proj")
    s["position"] = position + 1
    return td.argmax(embedding @ norm(x, "ln_f"))


def generate(s: td.Session, prompt: Sequence[int], count: int) -> Iterator[int]:
    """Greedy decoding, with one round trip a token."""
    # Only the prompt's last prediction is needed, so the others aren't waited for.
    for token in prompt[:-1]:
        step.submit(s, token)
    token = prompt[-1]
    for _ in range(count):
        token = int(step(s, token))
        yield token


def main(text: str = "The server keeps its state", count: int = 24) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompt = tokenizer.encode(text).ids
    server = td.connect() if "TENSORD_ADDRESS" in os.environ else td.local()
    with server as client, client.session(compile="strict") as s:
        s.load(hf_hub_download(MODEL, "model.safetensors"))
        start(s, len(prompt) + count)
        print(text, end="", flush=True)
        for token in generate(s, prompt, count):
            print(tokenizer.decode([token]), end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:2])
