"""A training step through `td.grad`, against the same step jitted in process plus a round trip."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensord as td
from benchmarks.contenders import Call
from benchmarks.contenders.tensord import function
from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.report import Result, Target, ratio
from benchmarks.workloads import Array, Shape, noise

BATCH, CLASSES, RATE = 128, 10, 0.05
CHECKED_STEPS = 3


class Network(NamedTuple):
    # Takes `td.nn` or `JaxLayers`, the weights and the inputs.
    predict: Callable[[Any, list[Array], Array], Array]
    input_shape: Shape
    weight_shapes: list[Shape]

    def state(self) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        weights = [noise(shape, seed) for seed, shape in enumerate(self.weight_shapes, 1)]
        return weights, 20 * noise((BATCH, *self.input_shape), 0), np.arange(BATCH) % CLASSES

    def loss(self, weights: list[Array], xp: Any, nn: Any, x: Array, labels: Array) -> Array:
        log_odds = nn.log_softmax(self.predict(nn, weights, x))
        return -xp.mean(xp.take_along_axis(log_odds, labels[:, None], axis=1))


def perceptron(nn: Any, w: list[Array], x: Array) -> Array:
    return nn.relu(nn.relu(x @ w[0]) @ w[1]) @ w[2]


def convolutional(nn: Any, w: list[Array], x: Array) -> Array:
    x = nn.relu(nn.conv(x, w[0], padding=1))
    x = nn.max_pool(nn.relu(nn.conv(x, w[1], padding=1)), 2)
    return x.__array_namespace__().reshape(x, (BATCH, -1)) @ w[2]


NETWORKS = {
    "perceptron": Network(perceptron, (784,), [(784, 256), (256, 256), (256, CLASSES)]),
    "convolutional": Network(
        convolutional, (1, 8, 8), [(16, 1, 3, 3), (32, 16, 3, 3), (512, CLASSES)]
    ),
}


@contextmanager
def served(client: td.Client, name: str) -> Iterator[Call]:
    network = NETWORKS[name]
    weights, x, labels = network.state()

    @td.function
    def step(s: td.Session) -> td.Tensor:
        w = [s[i] for i in range(len(weights))]
        loss, slopes = td.value_and_grad(network.loss)(w, td, td.nn, s["x"], s["labels"])
        for i, slope in enumerate(slopes):
            s[i] -= RATE * slope
        return loss

    with client.session() as s:
        s.update(enumerate(weights), x=x, labels=labels)
        yield lambda: step(s).numpy()


class JaxLayers:
    """As a JAX user would write them."""

    def __init__(self, jax: Any) -> None:
        self._lax, self.relu, self.log_softmax = jax.lax, jax.nn.relu, jax.nn.log_softmax

    def conv(self, x: Array, weight: Array, padding: int) -> Array:
        return self._lax.conv(x, weight, (1, 1), [(padding, padding)] * 2)

    def max_pool(self, x: Array, size: int) -> Array:
        window = 1, 1, size, size
        return self._lax.reduce_window(x, -np.inf, self._lax.max, window, window, "VALID")


@contextmanager
def in_process(_: td.Client, name: str) -> Iterator[Call]:
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    network = NETWORKS[name]
    weights, x, labels = jax.tree.map(jax.numpy.array, network.state())

    @partial(jax.jit, donate_argnums=0)
    def step(w: list[Array], x: Array, labels: Array) -> tuple[list[Array], Array]:
        loss, slopes = jax.value_and_grad(network.loss)(w, jax.numpy, JaxLayers(jax), x, labels)
        return [weight - RATE * slope for weight, slope in zip(w, slopes, strict=True)], loss

    def call() -> np.ndarray:
        nonlocal weights
        weights, loss = step(weights, x, labels)
        return np.asarray(loss)

    yield call


def first_losses(client: td.Client, name: str) -> list[float]:
    with in_process(client, name) as call:
        return [float(call()) for _ in range(CHECKED_STEPS)]


def training_step(bench: Bench, name: str) -> Iterator[Result]:
    expected = list(map(np.array, bench.run_fresh("tensord", first_losses, name=name)))
    cases = {
        "tensord": Case("tensord", served, name=name),
        "in process": Case("tensord", in_process, name=name),
    }
    times = bench.time(cases, expected)
    times |= bench.time({"round trip": Case("tensord", function, workload="counter")})
    times["in process + round trip"] = times["in process"] + times["round trip"]
    yield ratio(times, "tensord", "in process + round trip", Target("at most", 1.15))


ROWS = {name: partial(training_step, name=name) for name in NETWORKS}
