from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import hf_hub_download

import tensord as td
from servers import Server, wait_until

pytestmark = pytest.mark.slow

PROMPT = [464, 4382, 7622, 663, 1181]


def test_digits_are_learnt_just_as_well_if_the_server_is_killed_midway(tmp_path):
    import digits  # scikit-learn is slow to import.

    def read(name, variable):
        with client.session(name) as s:
            return s[variable].numpy() if variable in s else 0

    with Server(tmp_path) as server, server.connect() as client, ThreadPoolExecutor() as pool:
        assert digits.train(client, "undisturbed") >= 0.97
        with server.connect(timeout=5) as impatient:
            doomed = pool.submit(digits.train, impatient)
            wait_until(lambda: read(digits.SESSION, "step") >= 50)
            server.kill()
            with pytest.raises((td.UnavailableError, td.DeadlineExceededError)):
                doomed.result()
        server.start()
        assert 50 <= read(digits.SESSION, "step") < digits.STEPS

        assert digits.train(client) >= 0.97
        resumed, undisturbed = read(digits.SESSION, "weights"), read("undisturbed", "weights")
        assert all((resumed[name] == undisturbed[name]).all() for name in undisturbed)


@pytest.fixture(params=["strict", "never"])
def prompted(client, request):
    """The language model, and a session that has seen all of the prompt but its last token."""
    import gpt2

    with client.session(compile=request.param) as s:
        s.load(hf_hub_download(gpt2.MODEL, "model.safetensors"))
        gpt2.start(s, 32)
        for token in PROMPT[:-1]:
            gpt2.step(s, token)
        yield gpt2, s


def test_the_language_model_samples_many_tokens_in_one_call(client, prompted):
    gpt2, s = prompted

    def sampled(seed, temperature):
        with client.session(parent=s, compile="strict") as fork:
            return gpt2.sample(fork, PROMPT[-1], 8, td.random.key(seed), temperature).tolist()

    assert sampled(1, 1.0) == sampled(1, 1.0) != sampled(2, 1.0)
    with client.session(parent=s) as fork:
        greedy = list(gpt2.generate(fork, PROMPT[-1:], 12))

    before = s.stats().round_trips
    cold = gpt2.sample(s, PROMPT[-1], 8, td.random.key(0), 1e-4).tolist()
    assert s.stats().round_trips == before + 1
    assert cold + list(gpt2.generate(s, cold[-1:], 4)) == greedy
