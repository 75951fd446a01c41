"""Real models under load, in a form that every contender's environment can import."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime

CORES = len(os.sched_getaffinity(0))
SAMPLE_RATE = np.array(16000)

Feed = dict[str, np.ndarray]


class Load(NamedTuple):
    """Independent callers. Each sends its next request as soon as its last one is answered."""

    # "vad", whose callers are streams with state, or "minilm".
    model: str
    file: str
    # An .npz file of arrays whose first axes are the step and the caller.
    inputs: str
    output: str
    callers: int

    @property
    def is_stateful(self) -> bool:
        return self.model == "vad"

    def batches(self) -> list[Feed]:
        """Each step's inputs, with a row for each caller."""
        with np.load(self.inputs) as arrays:
            return [dict(zip(arrays, xs, strict=True)) for xs in zip(*arrays.values(), strict=True)]

    def requests(self, **constants: np.ndarray) -> list[list[Feed]]:
        """Each step's inputs, by caller."""
        return [
            [{n: x[[row]] for n, x in batch.items()} | constants for row in range(self.callers)]
            for batch in self.batches()
        ]


class Vad:
    """Silero VAD on ONNX Runtime, with a state for each stream."""

    def __init__(self, file: str) -> None:
        self._session = _session(file, threads=1)  # As its makers run it.
        self._states: dict[Hashable, np.ndarray] = defaultdict(
            lambda: np.zeros((2, 128), np.float32)
        )

    def run(self, feed: Feed, streams: Sequence[Hashable]) -> np.ndarray:
        state = np.stack([self._states[stream] for stream in streams], axis=1)
        output, state = self._session.run(None, {**feed, "state": state, "sr": SAMPLE_RATE})
        self._states.update(zip(streams, state.swapaxes(0, 1), strict=True))
        return output


class MiniLm:
    def __init__(self, file: str) -> None:
        self._session = _session(file, threads=CORES)

    def run(self, feed: Feed, streams: Sequence[Hashable]) -> np.ndarray:
        return self._session.run(None, feed)[0]


NETWORKS = {"vad": Vad, "minilm": MiniLm}


def _session(file: str, threads: int) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
