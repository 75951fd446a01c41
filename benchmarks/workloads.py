"""The stateful steps that every contender runs, written once against an array namespace.

A step reads its state by name, and returns the entries that changed and one small output.
Peers import this module in their own environments, so it may need nothing but NumPy.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any
Namespace = Any
State = Mapping[str, Array]
Shape = tuple[int, ...]


def noise(shape: Shape, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(0.05)


@dataclass(frozen=True)
class Workload:
    step: Callable[[Namespace, State, Array], tuple[State, Array]]
    input_shape: Shape
    state_shapes: Mapping[str, Shape]
    nonnegative: tuple[str, ...] = ()

    def input(self) -> np.ndarray:
        return noise(self.input_shape, seed=0)

    def initial_state(self) -> dict[str, np.ndarray]:
        shapes = enumerate(self.state_shapes.items(), start=1)
        state = {name: noise(shape, seed) for seed, (name, shape) in shapes}
        return state | {name: abs(state[name]) for name in self.nonnegative}

    def in_process(self, xp: Namespace = np) -> Callable[[Array], Array]:
        """The step as a function that keeps its own state."""
        state = self.initial_state()

        def advance(x: Array) -> Array:
            changed, output = self.step(xp, state, x)
            state.update(changed)
            return output

        return advance

    def expected(self, steps: int = 5) -> list[np.ndarray]:
        """The first outputs, according to plain NumPy."""
        advance, x = self.in_process(), self.input()
        return [advance(x) for _ in range(steps)]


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


WORKLOADS = {
    "counter": Workload(counter, (16,), {"total": (16,)}),
    "lstm": Workload(lstm, (1, 128), {"w": (256, 512), "h": (1, 128), "c": (1, 128)}),
    "train": Workload(train, (64, 784), {"w1": (784, 256), "w2": (256, 10)}),
    "adam": Workload(adam, (1,), dict.fromkeys("wmv", (4 << 20,)), nonnegative=("v",)),
    "upload": Workload(upload, (16 << 20,), {"value": (16 << 20,)}),
}
