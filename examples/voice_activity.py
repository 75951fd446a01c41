"""Finds the speech in many audio streams at once, with Silero VAD.

    python examples/voice_activity.py --streams 64

Each stream has a session that holds its recurrent state, and the server batches the windows that
are waiting. It needs the `onnx` extra, espeak-ng and `pip install --no-deps silero-vad`.
"""

import argparse
import asyncio
import importlib.metadata
import io
import itertools
import shutil
import subprocess
import tempfile
import time
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.signal import resample_poly

import tensord as td

RATE, WINDOW, CONTEXT = 16_000, 512, 64
MANIFEST = """\
threads = 1

[state.state]
output = "stateN"
shape = [2, 1, 128]

[batch]
axes = { input = 0, state = 1, output = 0, stateN = 1 }
"""
SENTENCES = [
    "The server remembers where every caller left off",
    "Please hold the line while we look for your order",
    "A window of sound arrives thirty times a second",
    "Nobody waits for a batch to fill",
]


def model_file() -> Path:
    # Found without importing the package, which would need PyTorch.
    package = importlib.metadata.distribution("silero-vad")
    return Path(package.locate_file("silero_vad/data/silero_vad.onnx"))


def install(models: Path) -> None:
    """Puts the model and its manifest in a server's model folder, under the name "vad"."""
    (models / "vad").mkdir()
    shutil.copy(model_file(), models / "vad/model.onnx")
    (models / "vad/model.toml").write_text(MANIFEST)


def speak(text: str) -> np.ndarray:
    sound = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(sound)) as reader:
        samples = np.frombuffer(reader.readframes(len(sound)), np.int16) / 2**15
        return resample_poly(samples, RATE, reader.getframerate()).astype(np.float32)


def recordings(count: int) -> list[np.ndarray]:
    """Sentences between silences. Stream i starts to speak after `pause(i)` seconds."""
    speeches = itertools.cycle([speak(text) for text in SENTENCES])
    return [np.pad(next(speeches), (int(pause(i) * RATE), RATE)) for i in range(count)]


def pause(stream: int) -> float:
    return 0.5 + stream % 7 / 4


def windows(audio: np.ndarray) -> Iterator[np.ndarray]:
    """The model takes each window with the end of the one before."""
    padded = np.pad(audio, (CONTEXT, -len(audio) % WINDOW))
    for start in range(0, len(audio), WINDOW):
        yield padded[None, start : start + CONTEXT + WINDOW]


async def listen(client: td.Client, vad: td.Model, audio: np.ndarray) -> list[float]:
    """The probability of speech in each window."""
    probabilities = []
    async with client.session() as s:
        for window in windows(audio):
            outputs = await vad.submit(s, input=window, sr=RATE)
            probabilities.append(outputs["output"].numpy().item())
    return probabilities


async def listen_to_all(client: td.Client, streams: Sequence[np.ndarray]) -> list[list[float]]:
    vad = client.model("vad")
    return await asyncio.gather(*(listen(client, vad, audio) for audio in streams))


def speech(probabilities: Sequence[float]) -> tuple[float, float]:
    """When it starts and ends, in seconds."""
    (loud,) = np.nonzero(np.array(probabilities) > 0.5)
    return loud[0] * WINDOW / RATE, (loud[-1] + 1) * WINDOW / RATE


def main(count: int) -> None:
    streams = recordings(count)
    with tempfile.TemporaryDirectory() as models:
        install(Path(models))
        with td.local(models=models) as client:
            start = time.perf_counter()
            heard = asyncio.run(listen_to_all(client, streams))
            seconds, batches = time.perf_counter() - start, client.stats().batches
    for i, probabilities in enumerate(heard[:8]):
        print("stream {}: speech from {:.2f} s to {:.2f} s".format(i, *speech(probabilities)))
    audio, steps = sum(map(len, streams)) / RATE, sum(map(len, heard))
    print(f"{audio:.0f} s of audio in {seconds:.1f} s: {steps} windows, {batches} batches")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Voice activity in many streams at once.")
    parser.add_argument("--streams", type=int, default=64)
    main(parser.parse_args().streams)
