"""Several processes train one model, whose weights and summed gradients live in a named session.

The model is a small network that learns to tell two interleaved spirals apart. Each worker has its
own share of the points. In every round, each adds its gradients to the session, and then one step
applies their mean. Neither weights nor gradients ever leave the server.

    python examples/gradient_workers.py [ADDRESS]
"""

import argparse
import multiprocessing
import secrets
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tensord as td

HIDDEN = 32
RATE, MOMENTUM = 0.3, 0.9


def spirals(seed, count=200):
    """Points, and which spiral each is on."""
    rng = np.random.default_rng(seed)
    radius, label = rng.uniform(0.3, 2, count), rng.integers(2, size=count)
    angle = np.pi * (radius + label) + rng.normal(0, 0.15, count)
    return radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), label


def initial_weights():
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(size=(2, HIDDEN)),
        "b1": rng.normal(size=HIDDEN),
        "w2": np.zeros(HIDDEN),
    }


def forward(weights, points):
    hidden = td.tanh(points @ weights["w1"] + weights["b1"])
    return hidden, td.nn.sigmoid(hidden @ weights["w2"])


@td.function
def add_gradients(s, points, labels):
    """Adds the gradients of the summed cross-entropy. Any number of clients may call it at once."""
    weights = s["weights"]
    hidden, probability = forward(weights, points)
    error = probability - labels
    inner = error[:, None] * weights["w2"] * (1 - hidden**2)
    s.accumulate("sum", {"w1": points.T @ inner, "b1": td.sum(inner, axis=0), "w2": error @ hidden})
    s.accumulate("count", len(points))


@td.function
def apply_gradients(s):
    """Takes one step of descent with momentum, and starts a new sum."""
    total, count = s.pop("sum"), s.pop("count")
    s["velocity"] = {k: MOMENTUM * v - RATE * total[k] / count for k, v in s["velocity"].items()}
    s["weights"] += s["velocity"]


def work(address, name, shard, rounds, barrier):
    points, labels = spirals(shard)
    with td.connect(address) as client, client.session(name, create=False) as s:
        for _ in range(rounds):
            add_gradients(s, points, labels)
            if barrier.wait() == 0:  # True for exactly one of the workers.
                apply_gradients(s)
            barrier.wait()


def train(client, workers=3, rounds=120):
    """Returns the trained weights, and their accuracy on points that no worker has seen."""
    name = f"spirals-{secrets.token_hex(4)}"
    # gRPC does not survive a fork.
    spawn = multiprocessing.get_context("spawn")
    with (
        client.session(name, ttl=60) as s,
        spawn.Manager() as manager,
        ProcessPoolExecutor(workers, spawn) as pool,
    ):
        s["weights"] = initial_weights()
        s["velocity"] = td.zeros_like(s["weights"])
        # With the timeout, a worker that fails releases the others.
        barrier = manager.Barrier(workers, timeout=60)
        jobs = [pool.submit(work, client.address, name, i, rounds, barrier) for i in range(workers)]
        for job in jobs:
            job.result()
        points, labels = spirals(seed=workers)
        _, probability = forward(s["weights"], points)
        return s["weights"].numpy(), float(td.mean((probability > 0.5) == labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("address", nargs="?", help="of a server; by default, start a private one")
    address = parser.parse_args().address
    with td.connect(address) if address else td.local() as client:
        _, accuracy = train(client)
    print(f"accuracy on new points: {accuracy:.1%}")


if __name__ == "__main__":
    main()
