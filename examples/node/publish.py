"""Publishes the function that tally.mjs calls. It stays served after this program has ended."""

import numpy as np

import tensord as td


@td.function
def tally(s: td.Session, x: td.Tensor) -> td.Tensor:
    s["total"] += s["weights"] * x
    return s["total"]


if __name__ == "__main__":
    with td.connect() as client, client.session() as parent:
        parent["weights"] = np.array([1, 0.5, -1], np.float32)
        parent["total"] = np.zeros(3, np.float32)
        print(client.publish("tally", tally, np.zeros(3, np.float32), parent=parent))
