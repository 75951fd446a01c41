"""Generates text with distilgpt2. The weights and the key/value cache stay on the server.

    python examples/gpt2.py "The server keeps its state" [TEMPERATURE]

It needs huggingface-hub and tokenizers 1.0 or later. Set TENSORD_ADDRESS to use a running server.
"""

import os
import secrets
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensord as td

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_WIDTH = 6, 12, 64
CACHES = [f"{kind}.{layer}" for layer in range(LAYERS) for kind in ("keys", "values")]

# The caches and the position, by the names of their variables.
State = dict[str, td.Tensor]


def start(s: td.Session, length: int = 256) -> None:
    """Gives a session that has the weights an empty cache for `length` tokens."""
    empty = np.zeros((HEADS, length, HEAD_WIDTH), np.float32)
    s.update(dict.fromkeys(CACHES, empty), position=0)


def state_of(s: td.Session) -> State:
    return {name: s[name] for name in [*CACHES, "position"]}


def forward(s: td.Session, state: State, token: td.Tensor) -> tuple[State, td.Tensor]:
    """Takes in one token, and returns the next state and the logits of the next token."""

    def dense(x: td.Tensor, name: str) -> td.Tensor:
        return x @ s[f"transformer.{name}.weight"] + s[f"transformer.{name}.bias"]

    def norm(x: td.Tensor, name: str) -> td.Tensor:
        return td.nn.layer_norm(
            x, weight=s[f"transformer.{name}.weight"], bias=s[f"transformer.{name}.bias"]
        )

    position, embedding = state["position"], s["transformer.wte.weight"]
    new = {"position": position + 1}
    x = embedding[token] + s["transformer.wpe.weight"][position]
    for layer in range(LAYERS):
        keys, values = f"keys.{layer}", f"values.{layer}"
        projected = dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn")
        query, key, value = td.reshape(projected, (3, HEADS, HEAD_WIDTH))
        new[keys] = state[keys].at[:, position].set(key)
        new[values] = state[values].at[:, position].set(value)
        seen = td.arange(new[keys].shape[1]) <= position
        attended = td.nn.attention(query[:, None], new[keys], new[values], seen)
        x = x + dense(td.reshape(attended, -1), f"h.{layer}.attn.c_proj")
        hidden = dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + dense(td.nn.gelu(hidden, approximate="tanh"), f"h.{layer}.mlp.c_proj")
    return new, embedding @ norm(x, "ln_f")


@td.function
def step(s: td.Session, token: td.Tensor) -> td.Tensor:
    """Takes in one token, and returns the likeliest next one."""
    state, logits = forward(s, state_of(s), token)
    s.update(state)
    return td.argmax(logits)


@td.function(static=["count"])
def sample(s: td.Session, token: int, count: int, key: td.Tensor, temperature: float) -> td.Tensor:
    """Takes in one token, and draws the next `count` in one round trip."""

    def draw(carry: tuple[State, td.Tensor], key: td.Tensor) -> tuple[object, td.Tensor]:
        state, logits = forward(s, *carry)
        drawn = td.random.categorical(key, logits / temperature)
        return (state, drawn), drawn

    (state, _), tokens = td.scan(
        draw, (state_of(s), td.asarray(token)), td.random.split(key, count)
    )
    s.update(state)
    return tokens


def generate(s: td.Session, prompt: Sequence[int], count: int) -> Iterator[int]:
    """Greedy decoding, with one round trip a token."""
    # Only the prompt's last prediction is needed, so the others aren't waited for.
    for token in prompt[:-1]:
        step.submit(s, token)
    token = prompt[-1]
    for _ in range(count):
        token = int(step(s, token))
        yield token


def main(text: str = "The server keeps its state", count: int = 24, temperature: float = 0) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompt = tokenizer.encode(text).ids
    server = td.connect() if "TENSORD_ADDRESS" in os.environ else td.local()
    with server as client, client.session(compile="strict") as s:
        s.load(hf_hub_download(MODEL, "model.safetensors"))
        start(s, len(prompt) + count)
        print(text, end="", flush=True)
        if temperature:
            for token in prompt[:-1]:
                step.submit(s, token)
            key = td.random.key(secrets.randbits(63))
            tokens = sample(s, prompt[-1], count, key, temperature).tolist()
        else:
            tokens = generate(s, prompt, count)
        for token in tokens:
            print(tokenizer.decode([token]), end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:2], temperature=float(sys.argv[2]) if sys.argv[2:] else 0)
