"""Trains a small convolutional network on scikit-learn's digits, in a named session.

Each step is one durable transaction, so kill the server or this program at any time: training goes
on from the step that it had reached. It needs scikit-learn, rich and a server.

    python examples/digits.py [ADDRESS]
"""

import math
import sys

import numpy as np
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tensord as td
from tensord import nn, random

SESSION = "digits"
STEPS, WARM_UP, BATCH, PEAK_RATE = 600, 40, 64, 0.01
BETA1, BETA2 = 0.9, 0.999
LAYERS = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "dense": (10, 32 * 4 * 4)}

Weights = dict[str, td.Tensor]


def dataset() -> list[np.ndarray]:
    """Training images, test images, training labels and test labels."""
    digits = load_digits()
    images = digits.images[:, None].astype(np.float32) / 16
    return train_test_split(images, digits.target, stratify=digits.target, random_state=0)


def predict(w: Weights, images: td.Tensor) -> td.Tensor:
    x = nn.relu(nn.conv(images, w["first"], w["first.bias"], padding=1))
    x = nn.max_pool(nn.relu(nn.conv(x, w["second"], w["second.bias"], padding=1)), 2)
    return td.reshape(x, (len(x), -1)) @ w["dense"].T + w["dense.bias"]


def cross_entropy(w: Weights, images: td.Tensor, labels: td.Tensor) -> td.Tensor:
    log_odds = nn.log_softmax(predict(w, images))
    return -td.mean(td.take_along_axis(log_odds, labels[:, None], axis=1))


def learning_rate(step: td.Tensor) -> td.Tensor:
    """A straight rise, then half a cosine down to zero."""
    return PEAK_RATE * td.minimum(step / WARM_UP, (1 + td.cos(math.pi * step / STEPS)) / 2)


@td.function
def start(s: td.Session, images: td.Tensor, labels: td.Tensor) -> None:
    key, w = random.key(0), {}
    for name, shape in LAYERS.items():
        key, subkey = random.split(key)
        w[name] = random.normal(subkey, shape, td.float32) * math.sqrt(2 / math.prod(shape[1:]))
        w[f"{name}.bias"] = td.zeros(shape[0], dtype=td.float32)
    zeros = td.zeros_like(w)
    s.update(images=images, labels=labels, key=key, weights=w, mean=zeros, square=zeros, step=0)


@td.function
def learn(s: td.Session) -> tuple[td.Tensor, td.Tensor]:
    """One step of Adam on a random batch. Returns the step's number and its loss."""
    s["step"] += 1
    s["key"], key = random.split(s["key"])
    batch = random.integers(key, BATCH, 0, len(s["labels"]))
    w, step = s["weights"], td.astype(s["step"], td.float32)
    loss, g = td.value_and_grad(cross_entropy)(w, s["images"][batch], s["labels"][batch])

    mean = {k: BETA1 * s["mean"][k] + (1 - BETA1) * g[k] for k in w}
    square = {k: BETA2 * s["square"][k] + (1 - BETA2) * g[k] ** 2 for k in w}
    rate = learning_rate(step) * td.sqrt(1 - BETA2**step) / (1 - BETA1**step)
    w = {k: w[k] - rate * mean[k] / (td.sqrt(square[k]) + 1e-8) for k in w}
    s.update(weights=w, mean=mean, square=square)
    return s["step"], loss


@td.function
def accuracy(s: td.Session, images: td.Tensor, labels: td.Tensor) -> td.Tensor:
    return td.mean(td.argmax(predict(s["weights"], images), axis=1) == labels)


def train(client: td.Client, name: str = SESSION) -> float:
    """Takes whatever steps the session still lacks, and returns its test accuracy."""
    images, test_images, labels, test_labels = dataset()
    with client.session(name, compile="strict") as s, Progress() as bar:
        if "step" not in s:
            start(s, images, labels)
        step = s["step"].item()
        task = bar.add_task("compiling", total=STEPS, completed=step)
        while step < STEPS:
            step, loss = (x.item() for x in learn(s))
            bar.update(task, completed=step, description=f"loss {loss:.3f}")
        return accuracy(s, test_images, test_labels).item()


if __name__ == "__main__":
    with td.connect(*sys.argv[1:2]) as client:
        print(f"test accuracy: {train(client):.1%}")
