"""`tensord top`."""

import contextlib
import json
import os
import pty
import signal
import subprocess

import numpy as np
import pytest

import tensord as td
from servers import PATIENCE_SECONDS, TENSORD, Server, environment, run_tensord

HOSTILE = "[red]\x1b[2J"


@td.function
def tick(s):
    s["n"] += 1


@contextlib.contextmanager
def watching(server, *arguments, output=subprocess.PIPE):
    command = [*TENSORD, "top", "--address", server.address, "--interval=0.1", *arguments]
    variables = environment(TERM="xterm", COLUMNS="100", LINES="24")
    with subprocess.Popen(command, env=variables, stdout=output, stderr=subprocess.PIPE) as top:
        try:
            yield top
        finally:
            top.kill()


def test_its_rates_add_up_to_the_steps_that_ran_and_a_closed_pipe_ends_it(server):
    with server.connect() as client, client.session(compile="strict") as s:
        s["n"] = np.zeros(5, np.int32)
        tick(s)
        with watching(server, "--json") as top:
            frames = map(json.loads, top.stdout)
            next(frames)
            for _ in range(30):
                tick(s)
            steps = hits = 0
            while hits < 30 or steps < 30:
                frame = next(frames)
                (mine,) = [row for row in frame["sessions"] if row["id"] == s.id]
                (program,) = [row for row in frame["programs"] if "tick" in row["signature"]]
                steps += round(mine["steps_per_second"] * frame["seconds"])
                hits += round(program["hits_per_second"] * frame["seconds"])
                if mine["steps_per_second"]:
                    assert (frame["sessions"][0], mine["tier"]) == (mine, "compiled")
            assert (steps, hits, mine["bytes"], program["tier"]) == (30, 30, 20, "compiled")
            assert program["compile_seconds"] > 0
            top.stdout.close()
            top.wait(PATIENCE_SECONDS)
            assert top.stderr.read() == b""


def test_once_prints_plain_text(server):
    with server.connect() as client, client.session(HOSTILE) as s:
        s["x"] = np.zeros(1 << 20, np.uint8)
        result = run_tensord("top", "--once", "--interval=0.05", "--address", server.address)
        client.delete_session(HOSTILE)
    assert result.returncode == 0
    assert ["0.0", "0", "1", "MiB", r"[red]\x1b[2J"] in map(str.split, result.stdout.splitlines())
    assert "\x1b" not in result.stdout


@pytest.mark.slow
def test_when_the_server_goes_a_pipe_ends_and_a_terminal_waits_for_it(tmp_path):
    screen, terminal = pty.openpty()

    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(screen, 1 << 16)

    with (
        Server(tmp_path) as server,
        watching(server, output=terminal) as live,
        watching(server) as piped,
    ):
        read_until(b"sessions: 0")
        assert b"sessions: 0" in piped.stdout.readline()
        server.kill()
        read_until(b"trying again")
        assert piped.wait(PATIENCE_SECONDS) == 1
        assert piped.stderr.read().startswith(b"tensord: ")
        server.start()
        with server.connect() as client, client.session("afterwards"):
            read_until(b"afterwards")
        live.send_signal(signal.SIGTERM)
        read_until(b"\x1b[?1049l")  # It leaves the alternate screen.
        assert live.wait(PATIENCE_SECONDS) == 0
    os.close(screen)
    os.close(terminal)
