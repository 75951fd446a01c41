"""The compile cache: what a signature is, when it compiles, and what is kept."""

import itertools
import json
import stat
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import tensord as td
from tensord_server.engine.cache import CHURN_COMPILES, MAX_COMPILED_NODES, SETTLED_CALLS

_marks = itertools.count(1_000_000)


def unseen(body, **options):
    """`body` as a td.function whose name and program are new to the server."""
    mark = next(_marks)

    def marked(*args):
        return body(*args), td.asarray(mark) + 1

    marked.__name__, marked.__wrapped__ = f"program{mark}", body
    return td.function(marked, **options)


def entries(client, function):
    """The function's entries, least recently used first."""
    return [entry for entry in reversed(client.cache()) if entry.program == function.__name__]


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def finish_compiles(client):
    wait_for(lambda: all(entry.tier != "compiling" for entry in client.cache()))


def chain(x, length):
    for _ in range(length):
        x = -x
    return x


def tensord_cache(address, *flags):
    command = [sys.executable, "-m", "tensord_server", "cache", "--address", address, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.usefixtures("strict_session")
class TestSignatures:
    def test_empty_constants_differ_by_dtype_and_shape(self, client):
        negate = unseen(lambda x: -x)
        types = [((4, 0), np.int32), ((4, 0), np.float32), ((0, 4), np.float32)]
        for shape, dtype in types * 2:
            result = negate(td.asarray(np.zeros(shape, dtype)).concrete())[0].numpy()
            assert (result.shape, result.dtype) == (shape, dtype)
        found = entries(client, negate)
        assert [entry.hits for entry in found] == [1, 1, 1]
        assert len({entry.key for entry in found}) == len({e.signature for e in found}) == 3

    def test_the_order_of_constants_and_parameters_matters(self, client):
        subtract = unseen(lambda a, b: a - b)
        constant, parameter = td.asarray(5.0).concrete(), np.float64(2)
        assert float(subtract(constant, parameter)[0]) == 3
        assert float(subtract(parameter, constant)[0]) == -3
        assert [entry.hits for entry in entries(client, subtract)] == [0, 0]

    def test_zero_differs_from_negative_zero(self, client):
        divide = unseen(lambda x, by: x / by, static=["by"])
        assert [float(divide(1.0, by)[0]) for by in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]
        assert "was float64[] = 0.0, now float64[] = -0.0" in entries(client, divide)[0].miss

    def test_the_readable_form_is_not_the_key(self, client):
        total = unseen(lambda weights: td.sum(weights), static=["weights"])
        assert [float(total(np.full(100, fill))[0]) for fill in (1.0, 2.0)] == [100, 200]
        first, second = entries(client, total)
        assert first.signature == second.signature
        assert first.key != second.key
        assert second.miss == "constant 0 has other bytes"

    def test_the_readable_form_names_the_program_its_arguments_and_the_device(
        self, client, strict_session
    ):
        step = unseen(lambda s, x: s["w"] @ x)
        strict_session["w"] = np.ones((2, 3), np.float32)
        step(strict_session, np.ones(3, np.float32))
        (entry,) = entries(client, step)
        assert entry.signature.startswith(
            f"{step.__name__}(variable 'w': float32[2, 3], input 0: float32[3], constant 0: "
        )
        assert entry.signature.endswith(" on cpu")
        assert (entry.tier, entry.miss, entry.from_disk) == ("compiled", "a new program", False)
        assert entry.compile_seconds > 0

    def test_new_values_sessions_and_clients_hit(self, client, strict_session):
        step = unseen(lambda s, x: s["w"] * x)
        finish_compiles(client)
        before = client.stats()
        with td.connect(client.address) as other:
            sessions = [strict_session] * 2 + [c.session(compile="strict") for c in (client, other)]
            for value, session in enumerate(sessions):
                session["w"] = value
                assert int(step(session, value)[0]) == value * value
            assert [session.stats().compiles for session in sessions[1:]] == [1, 0, 0]
            for session in sessions[2:]:
                session.close()
        after = client.stats()
        assert (after.compiles - before.compiles, after.cache_hits - before.cache_hits) == (1, 3)

    def test_a_new_shape_misses_and_the_command_says_which_part_differed(
        self, client, strict_session
    ):
        step = unseen(lambda s, x: td.sum(s["w"]) * x)
        for size in (2, 3, 3):
            strict_session["w"] = np.ones(size, np.float32)
            step(strict_session, 1.0)
        why = "variable 'w' was float32[2], now float32[3]"

        listed = json.loads(tensord_cache(client.address, "--json"))
        assert [(e["hits"], e["tier"], e["miss"]) for e in listed[:2]] == [
            (1, "compiled", why),
            (0, "compiled", "a new program"),
        ]
        header, newest, *_ = tensord_cache(client.address).splitlines()
        assert header.split()[:4] == ["signature", "hits", "tier", "compile"]
        assert newest.startswith(step.__name__)
        assert newest.rstrip().endswith(why)


class TestCompiling:
    def test_eight_first_calls_at_once_compile_once(self, client):
        step = unseen(lambda s, x: td.tanh(x) * 0 + x)
        sessions = [client.session(compile="strict") for _ in range(8)]
        futures = [step.submit(session, float(n)) for n, session in enumerate(sessions)]
        assert [float(future.result()[0]) for future in futures] == [*range(8)]
        assert sum(session.stats().compiles for session in sessions) == 1
        assert sum(session.stats().compiled_runs for session in sessions) == 8
        for session in sessions:
            session.close()

    def test_hits_do_not_wait_for_a_compile(self, client, strict_session):
        quick, slow = unseen(lambda s, x: x + 1), unseen(lambda s, x: chain(x, 3000))
        quick(strict_session, 1)
        with client.session(compile="strict") as other:
            future = slow.submit(other, 1.0)
            wait_for(lambda: entries(client, slow))
            assert [int(quick(strict_session, n)[0]) for n in range(3)] == [1, 2, 3]
            assert [entry.tier for entry in entries(client, slow)] == ["compiling"]
            assert float(future.result()[0]) == 1

    def test_never_leaves_the_cache_alone(self, client, session):
        step = unseen(lambda x: x + 1)
        for _ in range(5):
            step(1)
        assert (entries(client, step), session.stats().interpreted_runs) == ([], 5)

    def test_strings_stay_in_the_interpreter(self, strict_session):
        assert td.asarray([b"a", b"b"])[::-1].tolist() == [b"b", b"a"]
        assert strict_session.stats().interpreted_runs == 1

    def test_an_unknown_mode_is_refused(self, client):
        with pytest.raises(td.InvalidArgumentError, match="auto, strict, never"):
            client.session(compile="always")


class TestAuto:
    @pytest.fixture
    def s(self, client):
        with client.session() as session:
            yield session

    def test_a_signature_is_interpreted_until_it_has_recurred_and_compiled(self, client, s):
        @unseen
        def count(s):
            s["n"] += 1

        s["n"] = 0
        count(s)
        assert [entry.tier for entry in entries(client, count)] == ["interpreter"]
        count(s)
        finish_compiles(client)
        assert (s.stats().interpreted_runs, s.stats().compiles) == (2, 1)
        count(s)
        assert s.stats().compiled_runs == 1

        for _ in range(30):
            count(s)
        (entry,) = entries(client, count)
        runs = f"{entry.tier.replace('interpreter', 'interpreted')}_runs"
        before = getattr(s.stats(), runs)
        for _ in range(10):
            count(s)
        assert (getattr(s.stats(), runs) - before, int(s["n"]), s.stats().runs) == (10, 43, 43)

    def test_shapes_seen_once_compile_nothing(self, client, s):
        total = unseen(lambda x: td.sum(x))
        assert [float(total(np.ones(n))[0]) for n in range(100)] == [*range(100)]
        assert [entry.tier for entry in entries(client, total)] == ["interpreter"] * 100
        assert s.stats().compiles == 0

    def test_a_program_that_keeps_changing_shape_stops_compiling_until_it_settles(self, client, s):
        total = unseen(lambda x: td.sum(x))
        for size in range(1, 40):
            for _ in range(3):
                total(np.ones(size))
        finish_compiles(client)
        assert s.stats().compiles == CHURN_COMPILES
        for _ in range(SETTLED_CALLS):
            total(np.ones(39))
        finish_compiles(client)
        assert s.stats().compiles == CHURN_COMPILES + 1

    def test_a_failed_compile_falls_back_is_counted_and_is_not_retried(self, client, s):
        huge = unseen(lambda s, x: chain(x, MAX_COMPILED_NODES))
        before = client.stats().failed_compiles
        for value in range(5):
            assert int(huge(s, value)[0]) == value
            finish_compiles(client)
        assert [entry.tier for entry in entries(client, huge)] == ["failed"]
        assert (s.stats().interpreted_runs, s.stats().compiles) == (5, 0)
        with (
            client.session(compile="strict") as strict,
            pytest.raises(td.FailedPreconditionError, match=r"cannot compile.*above the limit"),
        ):
            huge(strict, 1)
        assert client.stats().failed_compiles == before + 1


@td.function
def scale(x):
    return td.sum(x * 2)


def test_a_small_cache_evicts_and_a_restart_loads_what_is_undamaged(tmp_path):
    folder = tmp_path / "compiled"
    with td.local(data=tmp_path, cache_entries=2) as client, client.session(compile="strict"):
        scale(np.ones(1))
        (first,) = folder.iterdir()
        scale(np.ones(2))
        (second,) = set(folder.iterdir()) - {first}
        assert [float(scale(np.ones(size))) for size in (1, 3, 4)] == [2, 6, 8]
        assert [entry.signature.count("float64[4]") for entry in client.cache()] == [1, 0]
        assert float(scale(np.ones(1))) == 2
        stats = client.stats()
        assert (stats.cache_entries, stats.evictions, stats.cache_hits) == (2, 3, 1)
        assert (stats.compiles, stats.disk_hits) == (4, 1)
        assert client.cache()[0].miss == "it had been evicted"

    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    first.write_bytes(first.read_bytes()[:100])
    damaged = bytearray(second.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    second.write_bytes(damaged)

    with td.local(data=tmp_path, cache_entries=2) as client, client.session(compile="strict"):
        from_disk = []
        for size in (1, 2, 3, 4, 1):
            assert float(scale(np.ones(size))) == 2 * size
            from_disk.append(client.cache()[0].from_disk)
        assert from_disk == [False, False, True, True, True]
        assert (client.stats().compiles, client.stats().disk_hits) == (2, 3)


@pytest.mark.slow
def test_memory_is_level_after_2000_signatures_through_a_small_cache(tmp_path):
    with td.local(data=tmp_path, cache_entries=16) as client, client.session(compile="strict"):
        (server,) = [p for p in psutil.Process().children() if f"--data={tmp_path}" in p.cmdline()]
        resident = []
        for sizes in (range(1, 501), range(501, 2001)):
            for size in sizes:
                assert float(scale(np.ones(size))) == 2 * size
            resident.append(server.memory_info().rss)
        stats = client.stats()
        assert (stats.compiles, stats.cache_entries, stats.evictions) == (2000, 16, 1984)
        assert resident[1] < 1.1 * resident[0]
        assert float(scale(np.ones(1))) == 2
