"""A recommender that learns while it serves.

Two embedding tables live in a named session. Writer processes stream ratings into them, each batch
one transaction that touches only its own rows. Reader processes ask for recommendations meanwhile.

    python examples/recommender.py [ADDRESS]
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

import tensord as td

USERS, ITEMS, RANK = 2000, 500, 8
BATCH, LEARNING_RATE, NOISE = 512, 0.1, 0.1
WRITERS, READERS = 2, 2
SESSION = "recommender"

# The hidden tastes and traits behind the ratings. The model sees only noisy samples of them.
_world = np.random.default_rng(0)
TASTES = _world.normal(size=(USERS, 4)) / 2**0.5
TRAITS = _world.normal(size=(ITEMS, 4)) / 2**0.5


def ratings(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    users, items = rng.integers(USERS, size=count), rng.integers(ITEMS, size=count)
    stars = np.vecdot(TASTES[users], TRAITS[items]) + rng.normal(0, NOISE, count)
    return users, items, stars.astype(np.float32)


@td.function
def learn(s: td.Session, users: td.Tensor, items: td.Tensor, stars: td.Tensor) -> None:
    u, v = s["users"][users], s["items"][items]
    step = LEARNING_RATE * (stars - td.sum(u * v, axis=1))[:, None]
    s["users"] = s["users"].at[users].add(step * v)
    s["items"] = s["items"].at[items].add(step * u)
    s["batches"] += 1


@td.function
def error(s: td.Session, users: td.Tensor, items: td.Tensor, stars: td.Tensor) -> td.Tensor:
    predicted = td.sum(s["users"][users] * s["items"][items], axis=1)
    return td.sqrt(td.mean((stars - predicted) ** 2))


@td.function
def recommend(s: td.Session, user: int) -> td.Tensor:
    return td.argmax(s["items"] @ s["users"][user])


def write(address: str, seed: int, batches: int) -> None:
    rng = np.random.default_rng(seed)
    with td.connect(address) as client, client.session(SESSION, create=False) as s:
        for _ in range(batches):
            learn(s, *ratings(rng, BATCH))


def read(address: str, seed: int, queries: int) -> float:
    """Asks for recommendations, and returns their mean true rating."""
    users = np.random.default_rng(seed).integers(USERS, size=queries).tolist()
    with td.connect(address) as client, client.session(SESSION, create=False) as s:
        items = [int(recommend(s, user)) for user in users]
    return float(np.vecdot(TASTES[users], TRAITS[items]).mean())


class Round(NamedTuple):
    batches: int
    error: float
    recommended: float


def train(client: td.Client, rounds: int = 8, batches: int = 30) -> list[Round]:
    """Runs writers and readers side by side. A second run carries on where the first ended."""
    rng = np.random.default_rng(1)
    held_out = ratings(rng, 4096)
    history = []
    # gRPC does not survive a fork.
    spawn = multiprocessing.get_context("spawn")
    with client.session(SESSION) as s, ProcessPoolExecutor(WRITERS + READERS, spawn) as pool:
        s.setdefault("users", rng.normal(0, 0.1, (USERS, RANK)).astype(np.float32))
        s.setdefault("items", rng.normal(0, 0.1, (ITEMS, RANK)).astype(np.float32))
        s.setdefault("batches", 0)
        print("batches  error  true rating of what was recommended")
        for _ in range(rounds):
            seed = int(s["batches"]) + 2
            writers = [
                pool.submit(write, client.address, seed + i, batches) for i in range(WRITERS)
            ]
            readers = [pool.submit(read, client.address, i, batches) for i in range(READERS)]
            for writer in writers:
                writer.result()
            recommended = float(np.mean([reader.result() for reader in readers]))
            history.append(Round(int(s["batches"]), float(error(s, *held_out)), recommended))
            print("{:7}  {:5.3f}  {:+.2f}".format(*history[-1]))
        print(f"the noise alone gives {NOISE}; whole tables copied: {s.stats().copies}")
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A recommender that learns while it serves.")
    parser.add_argument("address", nargs="?", help="a server; by default it starts a private one")
    address = parser.parse_args().address
    with td.connect(address) if address else td.local() as client:
        train(client)
