"""Silero VAD on synthetic speech, against ONNX Runtime run by hand. These need espeak-ng."""

import asyncio

import numpy as np
import onnxruntime as ort
import pytest

import tensord as td
import voice_activity as example
from voice_activity import RATE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    example.install(models)
    with td.local(models=models, model=[f"bare={example.model_file()}"]) as local:
        yield local


@pytest.fixture(scope="module")
def streams():
    return example.recordings(16)


@pytest.fixture(scope="module")
def by_hand(streams):
    """For each stream, the probability for each window."""
    plain = ort.InferenceSession(example.model_file())

    def listen(audio):
        state, context = np.zeros((2, 1, 128), np.float32), np.zeros(64, np.float32)
        for chunk in np.pad(audio, (0, -len(audio) % 512)).reshape(-1, 512):
            window = np.concatenate([context, chunk])[None]
            output, state = plain.run(None, {"input": window, "state": state, "sr": np.array(RATE)})
            context = chunk[-64:]
            yield output.item()

    return [list(listen(audio)) for audio in streams]


def test_interleaved_sessions_match_the_runtime_exactly(client, streams, by_hand):
    vad = client.model("vad")
    with client.session() as a, client.session() as b, client.session() as c:
        heard = [
            [
                vad(s, input=window, sr=RATE)["output"].numpy().item()
                for s, window in zip((a, b, c), windows, strict=True)
            ]
            for windows in zip(*map(example.windows, streams[:3]), strict=False)
        ]
    assert np.transpose(heard).tolist() == [expected[: len(heard)] for expected in by_hand[:3]]


def test_concurrent_streams_are_batched_and_each_hears_its_own_speech(client, streams, by_hand):
    before = client.stats().batched_runs
    heard = asyncio.run(example.listen_to_all(client, streams))
    assert client.stats().batched_runs > before
    for i, (audio, probabilities) in enumerate(zip(streams, heard, strict=True)):
        # A batch's products are summed in another order.
        np.testing.assert_allclose(probabilities, by_hand[i], atol=1e-4)
        (audible,) = np.nonzero(abs(audio) > 0.01)
        assert example.speech(probabilities) == pytest.approx(audible[[0, -1]] / RATE, abs=0.3)


def test_without_a_manifest_the_caller_carries_the_state(client, streams, by_hand):
    vad, state, heard = client.model("bare"), np.zeros((2, 1, 128), np.float32), []
    assert (list(vad.inputs), list(vad.state)) == (["input", "state", "sr"], [])
    with client.session() as s:
        for window in example.windows(streams[0]):
            outputs = vad(s, input=window, state=state, sr=RATE)
            state = outputs["stateN"]
            heard.append(outputs["output"].numpy().item())
    assert heard == by_hand[0]


def test_the_example_reports_the_speech_in_each_stream(capsys):
    example.main(3)
    lines = capsys.readouterr().out.splitlines()
    starts = [float(line.split()[4]) for line in lines[:-1]]
    assert starts == pytest.approx([0.5, 0.75, 1.0], abs=0.12)
