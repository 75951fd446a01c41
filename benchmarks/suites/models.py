"""Real models: tensord against Triton and MLServer, all on the same ONNX Runtime."""

import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from examples.voice_activity import CONTEXT, WINDOW, model_file
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.harness.bench import Bench, Case
from benchmarks.harness.environments import REQUIREMENTS
from benchmarks.harness.report import Result, Target, rate_ratio
from benchmarks.harness.worker import WorkerError
from benchmarks.networks import SAMPLE_RATE, Feed, Load

MINILM = "Xenova/all-MiniLM-L6-v2"
WINDOWS = 8
CALLERS, SENTENCES_EACH, TOKENS = 32, 4, 16
# A batch may sum in another order than a lone call.
TOLERANCE = 2e-5

OURS, THROUGH_TRITONCLIENT = "tensord", "tensord through tritonclient"


def windows(streams: int) -> np.ndarray:
    """A buzz whose pitch differs by stream and wavers, so that outputs depend on the state."""
    seconds = np.arange(CONTEXT + WINDOW * WINDOWS) / SAMPLE_RATE
    phase = np.linspace(100, 220, streams)[:, None] * (seconds + np.sin(25 * seconds) / 200)
    sound = sum(np.sin(2 * np.pi * k * phase) / k for k in range(1, 12)).astype(np.float32) / 5
    starts = range(0, WINDOW * WINDOWS, WINDOW)
    return np.stack([sound[:, start : start + CONTEXT + WINDOW] for start in starts])


def vad_by_hand(file: str, sound: np.ndarray) -> list[np.ndarray]:
    """The last outputs of two passes through the sound."""
    session = onnxruntime.InferenceSession(file)
    outputs, state = [], np.zeros((2, sound.shape[1], 128), np.float32)
    for window in (*sound, *sound):
        output, state = session.run(None, {"input": window, "state": state, "sr": SAMPLE_RATE})
        outputs.append(output)
    return [outputs[WINDOWS - 1], outputs[-1]]


def sentences() -> Feed:
    """Padded to one length, since no server here batches inputs that differ in shape."""
    parts = (
        ["The old ferry", "My neighbour", "A delivery van", "Our night train"],
        ["left before", "arrived well after", "was seen at", "waited until"],
        ["dawn.", "noon on a wet Tuesday."],
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    texts = [" ".join(words) for words in itertools.product(*parts)]
    # The tokenizer pads with zeros, far beyond the longest of these.
    ids = np.array([tokenizer.encode(text).ids[:TOKENS] for text in texts], np.int64)
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": np.zeros_like(ids)}


def peers(bench: Bench, load: Load) -> dict[str, Case]:
    case = partial(Case, setup="network", **load._asdict())
    cases = {
        "Triton, unary": case("triton", streamed=False, waits=False),
        "MLServer": case("mlserver"),
    }
    # With many callers on its stream, Triton 2.51 crashes or fails requests within a run.
    if load.callers > 1:
        cases["Triton, unary, full batches"] = case("triton", streamed=False, waits=True)
    else:
        cases["Triton, stream"] = case("triton", streamed=True, waits=False)
    pin = f"onnxruntime=={onnxruntime.__version__}"
    for peer in {"triton", "mlserver"}.intersection(bench.peers):
        if pin not in (REQUIREMENTS / f"{peer}.txt").read_text().split():
            raise WorkerError(f"{peer}.txt must have {pin}, as tensord does here")
    return {label: case for label, case in cases.items() if bench.has(case.contender)}


def compare(
    bench: Bench,
    load: Load,
    expected: list[np.ndarray],
    over_peers: Target,
    of_in_process: Target | None = None,
) -> Iterator[Result]:
    ours, rivals = partial(Case, "tensord_models", **load._asdict()), peers(bench, load)
    cases = {OURS: ours("own_client"), THROUGH_TRITONCLIENT: ours("tritonclient")}
    if of_in_process:
        cases["ONNX Runtime in process"] = ours("in_process")
    times = bench.time(cases | rivals, expected, TOLERANCE)
    calls = load.callers * len(load.batches())
    rates = {label: calls / seconds for label, seconds in times.items()}

    def ratio(label: str, other: str, target: Target | None = None) -> Result:
        return rate_ratio(rates, label, other, "calls", target)

    fastest: dict[str, str] = {}
    for label in sorted(rivals, key=times.__getitem__):
        fastest.setdefault(rivals[label].contender, label)
    for label in OURS, THROUGH_TRITONCLIENT:
        if of_in_process:
            yield ratio(label, "ONNX Runtime in process", of_in_process if label == OURS else None)
        elif not rivals:
            yield Result(label, rates[label], unit=" calls a second")
        for rank, rival in enumerate(fastest.values()):
            yield ratio(label, rival, over_peers if (label, rank) == (OURS, 0) else None)


def vad(bench: Bench, streams: int, target: Target) -> Iterator[Result]:
    file, sound = str(model_file()), windows(streams)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder, "inputs.npz"), input=sound)
        load = Load("vad", file, str(inputs), "output", streams)
        yield from compare(bench, load, vad_by_hand(file, sound), target)


def minilm(bench: Bench) -> Iterator[Result]:
    file = hf_hub_download(MINILM, "onnx/model.onnx")
    steps = {
        name: np.stack([np.roll(x, step, axis=0) for step in range(SENTENCES_EACH)])
        for name, x in sentences().items()
    }
    expected = onnxruntime.InferenceSession(file).run(None, {n: x[-1] for n, x in steps.items()})
    with tempfile.TemporaryDirectory() as folder:
        np.savez(inputs := Path(folder, "inputs.npz"), **steps)
        load = Load("minilm", file, str(inputs), "last_hidden_state", CALLERS)
        yield from compare(bench, load, expected, Target("over", 1), Target("at least", 0.85))


ROWS = {
    "vad-64": partial(vad, streams=64, target=Target("at least", 2)),
    "vad-1": partial(vad, streams=1, target=Target("at least", 1.4)),
    "minilm": minilm,
}
