"""The example that decodes distilgpt2, which these download."""

import pytest
from huggingface_hub import hf_hub_download

import gpt2

pytestmark = pytest.mark.slow

PROMPT = [464, 4382, 7622, 663, 1181]
# From transformers 4.57.6: greedy, in float32.
EXPECTED = [286, 9674, 11, 290, 262, 4382, 7622, 663, 1181, 286, 9674, 13, *[198] * 12]


@pytest.fixture(scope="module")
def weights(client):
    s = client.session()
    s.load(hf_hub_download(gpt2.MODEL, "model.safetensors"))
    yield s
    s.close()


def started(client, weights, mode="strict"):
    s = client.session(parent=weights, compile=mode)
    gpt2.start(s)
    return s


@pytest.mark.parametrize("mode", ["strict", "never"])
def test_it_makes_the_published_model_s_tokens_with_one_round_trip_each(client, weights, mode):
    with started(client, weights, mode) as s:
        before = s.stats()
        assert list(gpt2.generate(s, PROMPT, len(EXPECTED))) == EXPECTED
        after = s.stats()
    steps = len(PROMPT) - 1 + len(EXPECTED)
    assert after.round_trips - before.round_trips == steps
    assert (after.runs, after.compiled_runs) == (steps, steps if mode == "strict" else 0)
    assert after.copies == 0


def test_forks_fed_different_tokens_each_match_a_run_from_scratch(client, weights):
    with started(client, weights) as parent:
        for token in PROMPT[:3]:
            gpt2.step(parent, token)
        continuations = set()
        for ending in ([663, 1181], [257, 1351], [2491]):
            with client.session(parent=parent) as fork, started(client, weights) as scratch:
                forked = tuple(gpt2.generate(fork, ending, 8))
                assert forked == tuple(gpt2.generate(scratch, PROMPT[:3] + ending, 8))
            continuations.add(forked)
        assert len(continuations) == 3
        assert list(gpt2.generate(parent, PROMPT[3:], 8)) == EXPECTED[:8]


def test_the_program_prints_its_text(client, capsys, monkeypatch):
    monkeypatch.setenv("TENSORD_ADDRESS", client.address)
    gpt2.main(count=4)
    assert capsys.readouterr().out == "The server keeps its state of affairs, and\n"
