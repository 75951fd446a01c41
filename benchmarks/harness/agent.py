"""The inside of a worker: starts one contender's server, then obeys commands until its input ends.

A command is a line of JSON, `[method, arguments]`, that names a method of `Agent`. The reply is
a line with its result. Any failure ends the process, and the traceback is in its log.
"""

import itertools
import json
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

# Of a larger output, only evenly spaced elements are compared.
MAX_COMPARED = 1 << 18


def comparable(output: Any) -> np.ndarray:
    """Flat, since Triton has no scalars."""
    flat = np.ravel(output)
    return flat[:: flat.size // MAX_COMPARED + 1]


def durations(call: Callable[[], Any], seconds: float, calls: int, limit: float) -> list[float]:
    """Of at least `calls` calls over at least `seconds`, cut short at `limit`."""
    taken, began = [], time.perf_counter()
    for count in itertools.count(1):
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        taken.append(end - start)
        if end - began >= (seconds if count >= calls else limit):
            break
    return taken


class Agent:
    def __init__(self, server: object) -> None:
        self._server = server
        self._calls: dict[str, Callable[[], Any]] = {}
        self._setups: dict[str, ExitStack] = {}

    def run(self, function: str, arguments: dict[str, Any]) -> Any:
        return pkgutil.resolve_name(function)(self._server, **arguments)

    def open(self, label: str, setup: str, arguments: dict[str, Any]) -> None:
        self._setups[label] = opened = ExitStack()
        self._calls[label] = opened.enter_context(self.run(setup, arguments))

    def close(self, label: str) -> None:
        del self._calls[label]
        self._setups.pop(label).close()

    def close_all(self) -> None:
        for label in reversed(list(self._calls)):
            self.close(label)

    def outputs(self, label: str, steps: int) -> list[Any]:
        return [comparable(self._calls[label]()).tolist() for _ in range(steps)]

    def time(self, label: str, **span: float) -> list[float]:
        return durations(self._calls[label], **span)


def main(contender: str) -> None:
    # Keep the protocol's pipes away from libraries that print and from servers that inherit them.
    commands, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    serve = pkgutil.resolve_name(f"benchmarks.contenders.{contender}:serve")
    with serve() as server, ExitStack() as ending:
        agent = Agent(server)
        ending.callback(agent.close_all)
        for line in commands:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(agent, method)(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
