"""The stateful steps that every contender runs, written once against an array namespace.

A step reads its state by name, and returns the entries that changed and one small output.
Peers import this module in their own environments, so it may need nothing but NumPy.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

Array = Any
Namespace = Any
State = Mapping[str, Array]
Shape = tuple[int, ...]

DISTINCT_VALUES = (4 << 20) + 1  # Larger arrays repeat them, since drawing more takes seconds.


def noise(shape: Shape, seed: int) -> np.ndarray:
    count = min(math.prod(shape), DISTINCT_VALUES)
    values = np.random.default_rng(seed).standard_normal(count, np.float32) * np.float32(0.05)
    return np.resize(values, shape)


def _add_rows(table: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> tuple[Array, Array]:
    table[ids] += rows  # Much faster than `np.add.at`, and right since the ids are distinct.
    return table, table[ids[:1]]


# Triton's backend needs NumPy 1, which lacks two of the Array API's names. That API has no update
# in place, so each contender brings an `add_rows`: it gives the table, and the first row changed.
NUMPY = SimpleNamespace(
    **vars(np) | {"concat": np.concatenate, "matrix_transpose": np.transpose, "add_rows": _add_rows}
)


@dataclass(frozen=True)
class Workload:
    step: Callable[..., tuple[State, Array]]
    input_shape: Shape
    output_shape: Shape
    state_shapes: Mapping[str, Shape]
    nonnegative: tuple[str, ...] = ()
    # The state that no step changes, of which all sessions share one copy.
    weights: tuple[str, ...] = ()
    # If set, the step also takes a distinct index below this for each row of its input.
    indices_below: int = 0

    def inputs(self, session: int = 0) -> tuple[np.ndarray, ...]:
        """What this session sends with every step."""
        x = noise(self.input_shape, seed=100 + session)
        if not self.indices_below:
            return (x,)
        return x, np.random.default_rng(session).choice(self.indices_below, len(x), replace=False)

    def initial_state(self) -> dict[str, np.ndarray]:
        shapes = enumerate(self.state_shapes.items(), start=1)
        state = {name: noise(shape, seed) for seed, (name, shape) in shapes}
        return state | {name: abs(state[name]) for name in self.nonnegative}

    def in_process(self, sessions: int = 1) -> Callable[..., Array]:
        """The step on NumPy. It takes a session's number and inputs, and keeps the state."""
        first = self.initial_state()
        states = [first] + [
            {name: x if name in self.weights else x.copy() for name, x in first.items()}
            for _ in range(1, sessions)
        ]

        def advance(session: int, *inputs: Array) -> Array:
            changed, output = self.step(NUMPY, states[session], *inputs)
            states[session].update(changed)
            return output

        return advance

    def expected(self, sessions: int = 1, steps: int = 1, calls: int = 3) -> list[np.ndarray]:
        """The outputs of the first calls, each by session and step, according to plain NumPy."""
        advance, inputs = self.in_process(sessions), list(map(self.inputs, range(sessions)))
        return [
            np.array([[advance(i, *given) for _ in range(steps)] for i, given in enumerate(inputs)])
            for _ in range(calls)
        ]


def counter(xp: Namespace, state: State, x: Array) -> tuple[State, Array]:
    total = state["total"] + x
    return {"total": total}, total


def lstm(xp: Namespace, state: State, x: Array) -> tuple[State, Array]:
    def sigmoid(z: Array) -> Array:
        return 1 / (1 + xp.exp(-z))

    gates = xp.concat([x, state["h"]], axis=1) @ state["w"]
    forget, admit, candidate, emit = (gates[:, i : i + 128] for i in range(0, 512, 128))
    c = sigmoid(forget) * state["c"] + sigmoid(admit) * xp.tanh(candidate)
    h = sigmoid(emit) * xp.tanh(c)
    return {"h": h, "c": c}, h


def train(xp: Namespace, state: State, x: Array) -> tuple[State, Array]:
    """Gradient descent on a two-layer perceptron that learns its first ten inputs."""
    w1, w2 = state["w1"], state["w2"]
    hidden = xp.tanh(x @ w1)
    error = hidden @ w2 - x[:, :10]
    hidden_error = (error @ xp.matrix_transpose(w2)) * (1 - hidden * hidden)
    changed = {
        "w1": w1 - 1e-3 * (xp.matrix_transpose(x) @ hidden_error),
        "w2": w2 - 1e-3 * (xp.matrix_transpose(hidden) @ error),
    }
    return changed, xp.mean(error * error)


def adam(xp: Namespace, state: State, x: Array) -> tuple[State, Array]:
    w = state["w"]
    gradient = w * x
    m = 0.9 * state["m"] + 0.1 * gradient
    v = 0.999 * state["v"] + 0.001 * gradient * gradient
    w = w - 1e-3 * m / (xp.sqrt(v) + 1e-8)
    return {"w": w, "m": m, "v": v}, w[0]


def upload(xp: Namespace, state: State, x: Array) -> tuple[State, Array]:
    return {"value": x}, x[0]


def download(xp: Namespace, state: State, x: Array) -> tuple[State, Array]:
    return {}, state["value"]


def patch(xp: Namespace, state: State, x: Array, ids: Array) -> tuple[State, Array]:
    table, first_row = xp.add_rows(state["table"], ids, x)
    return {"table": table}, first_row


WORKLOADS = {
    "counter": Workload(counter, (16,), (16,), {"total": (16,)}),
    "lstm": Workload(
        lstm, (1, 128), (1, 128), {"w": (256, 512), "h": (1, 128), "c": (1, 128)}, weights=("w",)
    ),
    "train": Workload(train, (64, 784), (), {"w1": (784, 256), "w2": (256, 10)}),
    "adam": Workload(adam, (1,), (), dict.fromkeys("wmv", (4 << 20,)), nonnegative=("v",)),
    "upload": Workload(upload, (16 << 20,), (), {"value": (16 << 20,)}),
    "download": Workload(download, (1,), (16 << 20,), {"value": (16 << 20,)}),
    "patch": Workload(patch, (1024, 64), (1, 64), {"table": (1 << 20, 64)}, indices_below=1 << 20),
}
