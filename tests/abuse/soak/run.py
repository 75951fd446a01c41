"""Runs the clients, kills some, and watches what the server holds."""

import contextlib
import itertools
import multiprocessing
import statistics
import time
from typing import NamedTuple

import numpy as np

import tensord as td
from abuse import gauges
from abuse.soak.activities import ACCOUNTS, ACTIVITIES
from abuse.soak.user import TENANTS, Stage, crowd
from models import makers
from servers import PATIENCE_SECONDS, Server

_PROCESSES = 8
_SECONDS_A_KILL = 10
# The share of the run in which caches and pools may fill, and how much may change after it.
_WARM_UP, _TOLERANCE = 0.25, 0.10
# Single samples catch steps under way, so the medians of periods are compared.
_PERIODS = 5


class Report(NamedTuple):
    done: dict[str, int]
    kills: int
    # For each gauge, its median in each period after the warm-up.
    levels: dict[str, list[float]]

    @property
    def uneven(self):
        return [name for name, xs in self.levels.items() if max(xs) > min(xs) * (1 + _TOLERANCE)]


def soak(folder, seconds, clients, pause):
    """Raises if a client gets a wrong answer, or if the server dies or keeps anything."""
    makers.affine(folder / "models" / "double.onnx", batch=True)
    makers.accumulator(folder / "models" / "sum.onnx")
    (folder / "tokens").write_text("".join(f"{name} {name} admin\n" for name in TENANTS))
    options = {"max_memory": "1GiB", "cache_entries": 128, "token_file": folder / "tokens"}
    with Server(folder / "data", models=folder / "models", **options) as server:
        idle_bytes = gauges.accounted_bytes(server)
        for tenant in TENANTS:
            with server.connect(token=tenant) as client, client.session("bank") as bank:
                bank.update(accounts=np.zeros(ACCOUNTS, np.int64), owner=tenant)
        try:
            report = _drive(server, folder, seconds, clients, pause)
        finally:
            assert server.process.poll() is None, f"the server died:\n{server.log[-4000:]}"
            assert "Traceback" not in server.log, server.log[server.log.index("Traceback") :][:4000]
        for tenant in TENANTS:
            with server.connect(token=tenant) as client:
                _remove_everything(client)
        gauges.check_accounted_bytes(server, idle_bytes)
        assert server.stop() == 0
    return report


def _drive(server, folder, seconds, clients, pause):
    spawn = multiprocessing.get_context("spawn")
    arrays = [spawn.RawArray("q", clients * n) for n in (1, 1, 1, len(ACTIVITIES))]
    stage = Stage(server.address, folder, pause, *arrays, spawn.RawValue("b"))
    done = stage.done

    def start(place):
        numbers = range(place * clients // _PROCESSES, (place + 1) * clients // _PROCESSES)
        stage.is_present[numbers.start : numbers.stop] = [False] * len(numbers)
        process = spawn.Process(target=crowd, args=(stage, numbers), daemon=True)
        process.start()
        return process

    processes, samples, kills = [start(place) for place in range(_PROCESSES)], [], 0
    try:
        started = time.monotonic()
        for second in itertools.count(1):
            time.sleep(1)
            assert all(p.is_alive() for p in processes), "a client failed; its error is above"
            if second % 60 == 0:
                now = gauges.of_process(server)
                print(f"{second // 60} min: {sum(done)} activities, {now}", flush=True)
            # Only samples with the same number of connections can be compared.
            if not all(stage.is_present):
                continue
            samples.append(gauges.of_process(server))
            if time.monotonic() > started + seconds and len(samples) >= 2 * _PERIODS:
                break
            if len(samples) % _SECONDS_A_KILL == 0:
                victim = processes[place := kills % _PROCESSES]
                victim.kill()
                victim.join()
                processes[place], kills = start(place), kills + 1
        stage.is_over.value = True
        for process in processes:
            process.join(PATIENCE_SECONDS)
            assert process.exitcode == 0, "a client failed or hung"
    finally:
        for process in processes:
            process.kill()
    counts = np.reshape(done[:], (clients, -1)).sum(axis=0).tolist()
    names = [activity.__name__ for activity in ACTIVITIES]
    return Report(dict(zip(names, counts, strict=True)), kills, _levels(samples))


def _levels(samples):
    warm = samples[int(len(samples) * _WARM_UP) :]
    return {
        name: [statistics.median(xs) for xs in np.array_split([x[name] for x in warm], _PERIODS)]
        for name in samples[0]
    }


def _remove_everything(client):
    for model in client.models():
        if model.name.startswith("tally"):
            client.unload_model(model.name)
    for session in client.sessions():
        with contextlib.suppress(td.NotFoundError):  # It has just expired.
            client.delete_session(session.id)
