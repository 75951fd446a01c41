"""The example in which several processes train one model."""

import subprocess
import sys

import numpy as np

import gradient_workers as example


def test_workers_take_the_steps_that_one_process_would_with_all_the_points(client):
    shards = [example.spirals(shard) for shard in range(2)]
    points, labels = map(np.concatenate, zip(*shards, strict=True))

    def loss(weights):
        logits = np.tanh(points @ weights["w1"] + weights["b1"]) @ weights["w2"]
        return np.mean(np.logaddexp(0, logits) - labels * logits)

    def slope(weights, key):
        nudges = 1e-6 * np.eye(weights[key].size).reshape(-1, *weights[key].shape)
        up, down = ([loss(weights | {key: weights[key] + n}) for n in x] for x in (nudges, -nudges))
        return np.subtract(up, down).reshape(weights[key].shape) / 2e-6

    expected = example.initial_weights()
    velocity = dict.fromkeys(expected, 0)
    for _ in range(3):
        for key in velocity:
            velocity[key] = example.MOMENTUM * velocity[key] - example.RATE * slope(expected, key)
        expected = {key: expected[key] + velocity[key] for key in expected}

    weights, _ = example.train(client, workers=2, rounds=3)
    for key, value in expected.items():
        np.testing.assert_allclose(weights[key], value, atol=1e-8)


def test_the_program_learns_the_spirals(client):
    command = [sys.executable, example.__file__, client.address]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(printed.split()[-1].removesuffix("%")) >= 95
