"""What one caller can take from the others: memory, sessions, threads and places in line."""

import contextlib
import os

import grpc
import numpy as np
import pytest
from raw import EXHAUSTED, Runtime, Session, assert_failed, floats, node, packed, refused, tensor

import tensord as td
from servers import TENSORD, Server, wait_until
from tensord.v1 import runtime_pb2 as pb
from tensord.v1.runtime_pb2_grpc import RuntimeStub

MiB = 1 << 20
TOKENS = "".join(f"{tenant} {tenant}\n" for tenant in "abcdefghij")
# The lengths of a `sort` that outlasts what a test does meanwhile, and the test itself.
AWHILE, FOREVER = 600, 200_000


@td.function(static=["length"])
def sort(s, length):
    """Keeps a thread busy, but only one core and not the interpreter's lock."""
    start = td.sin(td.arange(1 << 18, dtype=td.float64))
    return td.scan(lambda x, _: (td.sort(-x), None), start, length=length)[0][0]


@td.function
def count(s):
    s["n"] += 1
    return s["n"]


def start(folder, **options):
    (folder / "tokens").write_text(TOKENS)
    return Server(folder / "data", token_file=folder / "tokens", **options)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Each test takes tenants of its own, so that it meets nothing of the others."""
    options = {"max_tenant_memory": "256MiB", "max_tenant_sessions": 8, "max_queued": 4}
    with start(tmp_path_factory.mktemp("small"), max_memory="2GiB", **options) as server:
        yield server
        assert "Traceback" not in server.log, server.log


def queued(client, s):
    return next(info.counters["queued"] for info in client.sessions() if info.id == s.id)


def add_one(runtime, s, token, **settings):
    """A unary call that is not waited for."""
    graph = pb.Graph(nodes=[node("accumulate_variable", 0, name="n")])
    request = pb.RunRequest(session=s.id, graph=graph, inputs=[{"value": floats(1)}])
    metadata = [("authorization", f"Bearer {token}")]
    return RuntimeStub(runtime.channel).Run.future(request, metadata=metadata, **settings)


def test_a_tenant_that_fills_its_memory_can_still_read_and_free_it(small):
    block = np.ones(100 * MiB, np.uint8)
    with small.connect(token="a") as full, full.session() as s, small.connect(token="b") as other:
        s["x"], s["y"] = block, block
        with pytest.raises(td.ResourceExhaustedError, match=r"upload needs .* of the tenant's 256"):
            s["z"] = block
        with pytest.raises(td.ResourceExhaustedError, match="of the tenant's"):
            td.sum(td.sort(s["x"])).numpy()
        with other.session() as theirs:
            theirs["z"] = block
        assert s["x"].numpy()[-1] == 1
        del s["x"]
        s["z"] = block


def test_a_tenant_s_idle_durable_sessions_make_room_for_it(small):
    with small.connect(token="b") as client:
        for number in range(3):
            client.session(f"s{number}")["x"] = np.full(100 * MiB, number, np.uint8)
        assert int(client.session("s0")["x"][-1]) == 0
        for number in range(3):
            client.delete_session(f"s{number}")


def test_a_tenant_has_its_own_limit_of_sessions(small):
    with small.connect(token="c") as client, small.connect(token="a") as other:
        sessions = [client.session() for _ in range(8)]
        with pytest.raises(td.ResourceExhaustedError, match="tenant is at its limit of 8"):
            client.session()
        other.session().close()
        sessions.pop().close()
        client.session()


def test_replies_that_are_never_acknowledged_run_into_the_tenant_s_limit(small):
    with Runtime(small.address, "d") as runtime, runtime.session() as s, runtime.stream() as stream:
        s.assign("x", floats(*range(60_000)))
        replies = (stream.ask(s, read_variable={"name": "x"}) for _ in range(2000))
        failed = next(reply for reply in replies if reply.HasField("error"))
        assert_failed(failed, EXHAUSTED, "keeping the reply")
        assert failed.sequence > 256 * MiB // 240_000
        again = stream.ask(s, read_variable={"name": "x"}, acknowledged=failed.sequence)
        assert not again.HasField("error")


def test_a_slow_reader_holds_back_only_itself(small):
    with (
        Runtime(small.address, "e") as runtime,
        runtime.stream() as deaf,
        small.connect(token="e") as client,
        client.session() as s,
    ):
        s["x"], s["n"] = np.zeros(60_000, np.float32), 0
        target = Session(runtime, s.id)
        # Their replies would take 480 MB, which is more than the tenant has.
        reads = [deaf.command(target, read_variable={"name": "x"}) for _ in range(2000)]
        for read in reads:
            read.acknowledged = read.sequence
        deaf.send(*reads)
        assert [int(count(s)) for _ in range(200)] == list(range(1, 201))
        s["y"] = np.ones(100 * MiB, np.uint8)
        assert not any(deaf.receive().HasField("error") for _ in reads)


def test_a_stream_is_not_read_while_a_large_result_waits_for_its_reader(small):
    graph = pb.Graph(nodes=[node("ones", shape=(10 * MiB,))], outputs=[0])
    with Runtime(small.address, "i") as runtime, runtime.session() as s, runtime.stream() as deaf:
        reply = deaf.ask(s, run={"graph": graph})
        deaf.send(deaf.command(s, assign_variable={"name": "x", "value": floats(1)}))
        assert not any(s.contents() for _ in range(50))
        deaf.download(sum(reply.attachments))
        assert not deaf.receive().HasField("error")


@pytest.mark.slow
def test_uploads_behind_a_slow_step_wait_rather_than_fill_the_memory(small):
    value = tensor("uint8", [32 * MiB], attachment=0)
    with (
        small.connect(token="j") as client,
        client.session(compile="never") as s,
        Runtime(small.address, "j") as runtime,
        runtime.stream() as stream,
    ):
        sort.submit(s, AWHILE)
        wait_until(lambda: queued(client, s) == 1)
        for _ in range(9):
            assign = {"name": "x", "value": value}
            stream.send(stream.command(s, assign_variable=assign, attachments=[32 * MiB]))
            stream.upload(bytes(32 * MiB))
        assert not any(stream.receive().HasField("error") for _ in range(9))


@pytest.mark.slow
def test_many_busy_streams_do_not_each_get_a_turn_before_another_call(tmp_path):
    nodes = [node("read_variable", name="x"), node("cos", 0), node("max", 1)]
    run = {"graph": pb.Graph(nodes=nodes, outputs=[2])}
    with (
        Server(tmp_path) as server,
        Runtime(server.address) as runtime,
        contextlib.ExitStack() as stack,
    ):
        messages = {}
        for _ in range(60):
            stream, s = stack.enter_context(runtime.stream()), runtime.session()
            s.assign("x", packed(np.arange(30_000.0)))
            messages[stream] = [stream.command(s, run=run) for _ in range(500)]
        for stream, commands in messages.items():
            stream.send(*commands)
        steps = lambda: runtime.call("GetStats").counters["cache_hits"]  # noqa: E731
        wait_until(lambda: steps() > 1000)
        counts = [steps() for _ in range(20)]
        assert counts[0] < counts[-1] < 60 * 499
        assert min(np.diff(counts)) < 200


def test_calls_beyond_the_backlog_are_refused_at_once_and_write_nothing(small):
    with (
        small.connect(token="f") as client,
        small.connect(token="f") as second,
        small.connect(token="a") as other,
        Runtime(small.address, "f") as runtime,
    ):
        s, idle, theirs = client.session(compile="never"), second.session(), other.session()
        idle["n"] = theirs["n"] = 0
        slow = sort.submit(s, AWHILE)
        wait_until(lambda: queued(client, s) == 1)
        waiting = [add_one(runtime, s, "f") for _ in range(3)]
        wait_until(lambda: queued(client, s) == 4)
        with refused(EXHAUSTED, "overloaded: 4 calls"):
            add_one(runtime, s, "f").result()
        with pytest.raises(td.ResourceExhaustedError, match="overloaded"):
            count(idle)
        assert int(count(theirs)) == 1
        assert not slow.done()
        for call in waiting:
            call.result()
        assert (s["n"].numpy().tolist(), int(count(idle))) == ([3], 1)


def test_a_client_alone_is_slowed_rather_than_refused(small):
    with small.connect(token="g") as client:
        sessions = [client.session(compile="never") for _ in range(8)]
        calls = [sort.submit(s, 1) for s in sessions for _ in range(2)]
        assert {round(float(call.result())) for call in calls} == {-1}


def test_cancelled_late_and_abandoned_calls_are_dropped(small):
    with (
        small.connect(token="h") as client,
        client.session(compile="never") as s,
        Runtime(small.address, "h") as runtime,
    ):
        s["n"] = np.zeros(1, np.float32)
        hasty = [small.connect(token="h", timeout=1, shortcut=way) for way in (True, False)]
        views = [other.session(s.id) for other in hasty]
        slow = sort.submit(s, 4 * AWHILE)
        wait_until(lambda: queued(client, s) == 1)
        late = [count.submit(view) for view in views]
        cancelled = add_one(runtime, s, "h")
        wait_until(lambda: queued(client, s) == 4)
        cancelled.cancel()
        with refused(grpc.StatusCode.DEADLINE_EXCEEDED, ""):
            add_one(runtime, s, "h", timeout=1).result()
        assert all(isinstance(call.exception(), td.DeadlineExceededError) for call in late)
        assert queued(client, s) >= 5
        slow.result()
        assert count(s).numpy().tolist() == [1]


def test_a_step_that_may_take_too_much_work_is_refused(client):
    with client.session() as s:
        s["n"] = 0
        with pytest.raises(td.ResourceExhaustedError, match=r"operations, above the limit of 1"):
            int(td.scan(lambda x, _: (x * x + 1, None), s["n"], length=2**31 - 1)[0])


@pytest.mark.parametrize("mode", ["never", "strict"])
def test_a_loop_of_any_length_runs_if_it_stops_early(client, mode):
    @td.function
    def count_to(s, end, step):
        def twice(start, _):
            state = (start, td.zeros(1 << 20, dtype=td.float64))
            grow = lambda c: (c[0] + step, c[1].at[0].add(1))  # noqa: E731
            return td.while_loop(lambda c: c[0] < end, grow, state, 2**31 - 1)[0], None

        s["n"], _ = td.scan(twice, s["n"], length=2)

    with client.session(compile=mode) as s:
        s["n"] = 0
        count_to(s, 100, 2)
        with pytest.raises(td.ResourceExhaustedError, match=r"stopped after \d+ steps"):
            count_to(s, 200, 0)
        assert int(s["n"]) == 100


@pytest.mark.slow
def test_a_compile_past_its_limit_is_refused_until_it_is_done(tmp_path):
    with Server(tmp_path, max_compile_seconds=0.001) as server, server.connect() as client:
        s = client.session(compile="strict")
        s["n"] = 0
        with pytest.raises(td.ResourceExhaustedError, match=r"over the limit of 0\.001 s"):
            count(s)
        wait_until(lambda: client.stats().compiles)
        assert int(count(s)) == 1


@pytest.mark.slow
def test_one_tenant_s_heavy_steps_do_not_starve_another_s(tmp_path):
    with start(tmp_path) as server, server.connect(token="b") as light:
        heavy = server.connect(token="a", timeout=5)
        # More than it has threads, so that some wait.
        sessions = [heavy.session(compile="never") for _ in range(os.cpu_count() + 8)]
        calls = [sort.submit(s, FOREVER) for s in sessions]
        wait_until(lambda: all(info.counters["queued"] for info in heavy.sessions()))
        for mode in ("never", "strict"):
            assert float(sort(light.session(compile=mode), 1)) == pytest.approx(-1)
        assert server.probe("/readyz") == 200
        assert all(isinstance(call.exception(), td.DeadlineExceededError) for call in calls)


@pytest.mark.slow
def test_a_low_soft_limit_of_open_files_does_not_keep_clients_out(tmp_path):
    command = ("sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", *TENSORD)
    with Server(tmp_path, command=command) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.connect(timeout=10)) for _ in range(64)]
        assert [client.sessions() for client in clients] == [[]] * 64
