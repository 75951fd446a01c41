"""One client, and a process full of them."""

import contextlib
import multiprocessing
import os
import random
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np

import tensord as td
from abuse.soak.activities import ACTIVITIES
from tensord.v1.runtime_pb2_grpc import RuntimeStub

TENANTS = "red", "green", "blue", "grey"
# Short, so that what the dead leave behind is freed many times within one run.
_TTL_SECONDS = 5
_TIMEOUT_SECONDS = 120


class Stage(NamedTuple):
    """What all processes share. Its arrays outlive the one that writes them."""

    address: str
    folder: Path
    # How long a client rests between activities, on average.
    pause: float
    # By client: how many steps it has sent to its durable session, and how many were answered.
    sent: Any
    answered: Any
    # By client: whether it has connected since it was last killed.
    is_present: Any
    # By client and activity: how many went right.
    done: Any
    is_over: Any


class User:
    def __init__(self, stage, number):
        self.stage, self.number = stage, number
        self.tenant = TENANTS[number % len(TENANTS)]
        self.dice = random.Random()
        self.client = self.connect()
        # For the calls that the Python client never makes.
        self.channel = grpc.insecure_channel(stage.address)
        self.stub = RuntimeStub(self.channel)
        self.options = {
            "metadata": [("authorization", f"Bearer {self.tenant}")],
            "timeout": _TIMEOUT_SECONDS,
        }

    def connect(self, timeout=_TIMEOUT_SECONDS):
        shortcut = self.number // len(TENANTS) % 2 == 0
        return td.connect(self.stage.address, token=self.tenant, timeout=timeout, shortcut=shortcut)

    def scratch(self, **settings):
        return self.client.session(ttl=_TTL_SECONDS, **settings)

    def numbers(self, *shape):
        """Small and whole, so that their sums and products are exact in any order."""
        generator = np.random.default_rng(self.dice.getrandbits(64))
        return generator.integers(-8, 8, shape).astype(np.float32)

    def live(self):
        activities, weights = list(ACTIVITIES), list(ACTIVITIES.values())
        self.stage.is_present[self.number] = True
        while not self.stage.is_over.value:
            time.sleep(self.dice.uniform(0, 2 * self.stage.pause))
            (chosen,) = self.dice.choices(range(len(activities)), weights)
            activities[chosen](self)
            self.stage.done[self.number * len(activities) + chosen] += 1


def crowd(stage, numbers):
    """Runs these clients, and exits with 1 as soon as one gets a wrong answer or an error."""

    def run(number):
        try:
            user = User(stage, number)
            with user.channel, contextlib.closing(user.client):
                user.live()
        except BaseException:
            print(f"client {number}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            os._exit(1)

    threads = [threading.Thread(target=run, args=(n,), daemon=True) for n in numbers]
    for thread in threads:
        thread.start()
    while any(t.is_alive() for t in threads) and multiprocessing.parent_process().is_alive():
        time.sleep(0.2)
