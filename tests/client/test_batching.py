"""Calls of one function in sessions that share weights run together, and stay transactions.

Whether batches stay is decided by the clock, so these tests look at the calls that did run in one.
"""

import contextlib
import itertools
import types
import uuid

import numpy as np
import pytest

import tensord as td
from servers import Server, wait_until

WIDTH, ROWS = 4096, 8
RNG = np.random.default_rng(0)
W = RNG.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
START = {"h": np.zeros(WIDTH, np.float32), "log": np.zeros((ROWS, WIDTH), np.float32)}
_marks = itertools.count(2_000_000)


def fresh(body):
    """`body` as a td.function that the server has not tried yet."""
    mark = next(_marks)

    def marked(s, x, i):
        return body(s, x, i), td.asarray(mark) + i

    marked.__name__ = f"batched{mark}"
    return td.function(marked)


def recur(s, x, i):
    s["h"] = td.tanh(s["w"] @ (s["h"] + x))
    s["log"] = s["log"].at[i].set(s["h"])
    return td.sum(s["log"])


def recur_at_computed_index(s, x, i):
    # Floats are involved, so only the executable can check it.
    return recur(s, x, td.astype(i + 0 * x[0], td.int64))


def noise(*seed):
    return np.random.default_rng(seed).standard_normal(WIDTH, np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-3, atol=2e-3)


@pytest.fixture(scope="module")
def weights(client):
    s = client.session()
    s.update(w=W, **START)
    yield s
    s.close()


@pytest.fixture
def forks(client, weights):
    with contextlib.ExitStack() as stack:

        def make(count, client=client, parent=weights, **options):
            sessions = [client.session(parent=parent, **options) for _ in range(count)]
            for session in sessions:
                stack.callback(session.close)
            return sessions

        yield make


def together(function, sessions, indices=None):
    """Submits a call in each session, and returns the futures once all have ended."""
    indices = indices or [n % ROWS for n in range(len(sessions))]
    calls = list(zip(sessions, map(noise, range(len(sessions))), indices, strict=True))
    futures = [function.submit(*call) for call in calls]
    for future in futures:
        with contextlib.suppress(td.Error):
            future.result()
    return futures


def batched_runs(client, action):
    """Does it, and returns how many calls ran in batches meanwhile."""
    before = client.stats().batched_runs
    action()
    return client.stats().batched_runs - before


def until_batched(client, action, calls):
    """Repeats it until that many of its calls ran in batches, but for a first that came early."""
    wait_until(lambda: batched_runs(client, action) >= calls - 1)


def warm_up(client, function, sessions):
    def succeed():
        for future in together(function, sessions):
            future.result()

    until_batched(client, succeed, len(sessions))


def variables(s):
    return {name: s[name].numpy() for name in START}


def test_64_sessions_of_unequal_length_match_their_solo_results(client, forks, in_threads):
    step, lengths = fresh(recur), [1 + n % 9 for n in range(64)]
    warm_up(client, step, forks(16))

    def live(pair):
        n, s = pair
        totals = [float(step(s, noise(n, t), t % ROWS)[0]) for t in range(lengths[n])]
        return totals, s["log"].numpy(), s.stats().runs

    with td.connect(client.address) as other:
        elsewhere = other.session(parent=forks(1)[0].id)
        elsewhere.update(START)
        sessions = forks(32) + forks(32, other, elsewhere)
        before = client.stats()
        lives = in_threads(live, list(enumerate(sessions)))
        after = client.stats()
        for session in sessions:
            session.close()
    assert after.batched_runs - before.batched_runs > 8 * (after.batches - before.batches) > 0
    alone = map(live, enumerate(forks(64, compile="never")))
    for (totals, log, runs), expected in zip(lives, alone, strict=True):
        np.testing.assert_allclose(totals, expected[0], atol=0.02)
        assert_close(log, expected[1])
        assert runs == expected[2]


def test_callers_in_a_closed_loop_end_up_in_full_batches(client, forks, in_threads):
    step, sessions, x = fresh(recur), forks(8), noise(0)

    def are_batches_full():
        before = client.stats()
        in_threads(lambda s: [step(s, x, 0) for _ in range(20)], sessions)
        after = client.stats()
        batches, runs = after.batches - before.batches, after.batched_runs - before.batched_runs
        return runs >= 150 and runs >= 7 * batches

    wait_until(are_batches_full)
    entries = [e for e in client.cache() if e.program == f"{step.__name__} x8"]
    assert [(entry.tier, entry.miss) for entry in entries] == [
        ("batched", "calls were waiting together")
    ]
    # State is copied once, since the parent has it too, and from then on is updated in place.
    assert [s.stats().copies for s in sessions] == [1] * 8
    assert batched_runs(client, lambda: [step(sessions[0], x, 0) for _ in range(5)]) == 0


@pytest.mark.parametrize("body", [recur, recur_at_computed_index])
def test_a_bad_index_fails_only_its_call_which_writes_nothing(client, forks, body):
    step, sessions, reference = fresh(body), forks(8), forks(1, compile="never")[0]
    indices = [0, 1, 2, ROWS + 5, 4, 5, 6, 7]

    def fail_in_one():
        before = [variables(s) for s in sessions]
        futures = together(step, sessions, indices)
        with pytest.raises(IndexError, match=f"index {ROWS + 5} is out of bounds"):
            futures[3].result()
        np.testing.assert_equal(variables(sessions[3]), before[3])
        for n in (2, 4):
            reference.update(before[n])
            assert_close(futures[n].result()[0], step(reference, noise(n), indices[n])[0])
            assert_close(sessions[n]["log"], reference["log"])

    warm_up(client, step, sessions)
    until_batched(client, fail_in_one, 7)


@pytest.mark.parametrize(
    ("speedups", "count", "size"),
    [
        ({2: 1.5, 16: 4}, 16, 16),
        ({2: 1.5}, 16, 2),
        ({2: 1.5, 16: 0.8}, 16, None),
        ({2: 1.1}, 2, None),
    ],
)
def test_a_size_is_used_only_where_it_clearly_beats_single_calls(speedups, count, size):
    from tensord_server.engine.batches import Batches
    from tensord_server.engine.cache import BATCH_LEAD, Entry
    from tensord_server.engine.signature import Signature
    from tensord_server.engine.trial import Trial

    single, entries = Entry(Signature("", "", "step", ()), "", ""), {}
    for n, speedup in speedups.items():
        signature, trial = (
            single.signature.batched(n, ()),
            Trial("unbatched", "batched", BATCH_LEAD),
        )
        while not trial.is_decided:
            trial.record(tier := trial.next_tier(), speedup if tier == "unbatched" else 1)
        entries[signature.key] = Entry(signature, "", "", compiled=object(), trial=trial)
    best = Batches(None, single, (), types.SimpleNamespace(entries=entries), None).best(count)
    assert (best and best[0]) == size


@pytest.mark.slow
def test_sessions_with_other_weights_or_another_mode_stay_out(client, forks):
    step, sessions = fresh(recur), forks(4)
    warm_up(client, step, sessions)
    changed, strict = forks(2), forks(4, compile="strict")
    for s in changed:
        s["w"] = -W
    assert batched_runs(client, lambda: together(step, changed + strict)) == 0
    for s in changed:
        s.update(START)
    assert batched_runs(client, lambda: together(step, sessions + changed)) <= 4
    assert_close(changed[1]["h"], np.tanh(-W @ noise(len(sessions) + 1)))


def test_a_variable_that_one_session_holds_twice_does_not_keep_it_out(client, forks):
    def delay(s, x, i):
        y = s["w"] @ (s["h"] + x)
        s["before"], s["h"] = s["h"], x
        return y

    step, sessions = fresh(delay), forks(4)
    warm_up(client, step, sessions)
    for n, future in enumerate(together(step, sessions)):
        assert_close(future.result()[0], W @ (2 * noise(n)))


@pytest.mark.slow
def test_published_functions_batch_without_sessions(client, weights, in_threads):
    project = fresh(lambda s, x, i: s["w"] @ x)
    name = uuid.uuid4().hex
    model = client.publish(name, project, noise(0), 0, parent=weights)

    def ask():
        answers = in_threads(lambda n: model(x=noise(n), i=n), range(4))
        for n, answer in enumerate(answers):
            assert_close(next(iter(answer.values())), W @ noise(n))

    wait_until(lambda: batched_runs(client, ask))
    client.unload_model(name)


@pytest.mark.slow
def test_durable_sessions_keep_their_patches_and_tenants_their_own_counts(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("a-token alice\nb-token bob\n")
    step = fresh(recur)
    with Server(tmp_path / "data", token_file=tokens) as server:
        with server.connect(token="a-token") as alice, server.connect(token="b-token") as bob:
            parent = alice.session("weights")
            parent.update(w=W, **START)
            sessions = [alice.session(f"user{n}", parent=parent) for n in range(4)]
            warm_up(alice, step, sessions)
            until_batched(alice, lambda: together(step, sessions, [7] * 4), 4)
            expected = [variables(s) for s in sessions]
            assert (bob.stats().batches, bob.stats().compiles, bob.cache()) == (0, 0, [])
        server.restart()
        with server.connect(token="a-token") as alice:
            found = [variables(alice.session(f"user{n}")) for n in range(4)]
    assert all(state["log"][7].any() for state in expected)
    np.testing.assert_equal(found, expected)


@pytest.mark.slow
def test_calls_run_singly_when_a_batch_would_not_fit(tmp_path):
    def spread(s, x, i):
        return td.sum(td.sort(td.reshape(s["w"] @ x, (-1, 1)) * x[:256], axis=0)[-1])

    step = fresh(spread)
    with Server(tmp_path, max_memory="512MiB") as server, server.connect() as client:
        parent = client.session()
        parent["w"] = W
        sessions = [client.session(parent=parent) for _ in range(6)]
        warm_up(client, step, sessions)
        # That leaves room for six calls, but not for a batch of eight.
        parent["ballast"] = np.zeros(230 << 20, np.uint8)
        before = client.stats().batches
        futures = together(step, sessions)
        assert client.stats().batches == before
        for n, future in enumerate(futures):
            expected = np.outer(W @ noise(n), noise(n)[:256]).max(axis=0).sum()
            assert_close(future.result()[0], expected)


def lstm(s, x, i):
    gates = td.reshape((x + s["h"]) @ s["w"].T, (4, -1))
    cell = td.nn.sigmoid(gates[0]) * s["h"][:1024] + td.nn.sigmoid(gates[1]) * td.tanh(gates[2])
    s["h"] = td.concat([cell, td.nn.sigmoid(gates[3]) * td.tanh(cell), s["h"][:2048]])
    return cell


def attend(s, x, i):
    query = td.nn.layer_norm(s["w"][i] + x) @ s["w"]
    s["log"] = s["log"].at[i].set(query)
    return td.nn.attention(query[None], s["log"], s["log"], td.arange(ROWS) <= i)


def convolve(s, x, i):
    filters = td.reshape(s["w"][0, :72], (2, 4, 3, 3))
    return td.nn.conv(td.reshape(x @ s["w"], (1, 4, 32, 32)), filters)


def scan_with_lookups(s, x, i):
    def step(h, t):
        h = td.tanh(h @ s["w"] + s["log"][t + i // 2])
        return h, td.max(h)

    s["h"], peaks = td.scan(step, x, td.arange(3))
    return peaks


def descend(s, x, i):
    s["h"] -= td.grad(lambda h: td.sum(td.tanh(s["w"] @ (h + x))[i]))(s["h"])
    return s["h"]


def keep_bits(s, x, i):
    tiniest = td.asarray(np.array([1, 2, 3, 0x7FC1] * 2, np.uint16).view(td.bfloat16))
    s["bits"] = td.where(td.sum(s["w"] @ x) < np.inf, tiniest[i], tiniest[0])
    return s["bits"]


PROGRAMS = {
    "lstm": lstm,
    "attention": attend,
    "transposed on the left": lambda s, x, i: s["w"].T @ td.stack([x, x * i], axis=1),
    "stack of rows": lambda s, x, i: td.reshape(td.stack([x, -x] * 3), (2, 3, -1)) @ s["w"].T,
    "einsum": lambda s, x, i: td.einsum("hoi,i->oh", td.reshape(s["w"], (4, -1, WIDTH)), x),
    "top k": lambda s, x, i: td.nn.top_k(s["w"] @ x, 3)[1] + td.argmin(x),
    "shared result": lambda s, x, i: (s.update(h=s["w"] @ x), s["w"][0] * 2)[1],
    "random": lambda s, x, i: (
        s["w"] @ td.random.normal(td.random.key(i), (WIDTH,), dtype="float32")
    ),
    "solve": lambda s, x, i: td.linalg.solve(
        td.eye(64, dtype=x.dtype) * 99 + td.reshape(s["w"] @ x, (64, 64)), x[:64]
    ),
    "convolution": convolve,
    "scan": scan_with_lookups,
    "gradient": descend,
    "bfloat16": keep_bits,
}


@pytest.mark.slow
@pytest.mark.parametrize("body", PROGRAMS.values(), ids=PROGRAMS)
def test_a_padded_batch_gives_what_each_call_gives_alone(client, forks, body):
    step, sessions, alone = fresh(body), forks(7), forks(7, compile="strict")
    warm_up(client, step, sessions)
    futures = []

    def start_alike():
        for s, twin in zip(sessions, alone, strict=True):
            twin.update(variables(s))
        futures[:] = together(step, sessions)

    until_batched(client, start_alike, 7)
    for future, expected in zip(futures, together(step, alone), strict=True):
        found, wanted = future.result()[0].numpy(), expected.result()[0].numpy()
        if found.dtype == td.bfloat16:
            assert found.tobytes() == wanted.tobytes()
        else:
            assert_close(found, wanted)
    for s, twin in zip(sessions, alone, strict=True):
        for name in START:
            assert_close(s[name], twin[name])
