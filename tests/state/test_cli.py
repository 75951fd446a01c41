"""The commands that read and write sessions. Most run in this process, to spare its start."""

import io
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import tensord as td
from servers import run_tensord, wait_until
from tensord_server.cli.app import app
from tensord_server.cli.progress import showing_progress

NAME = "cli"


class Shell:
    def __init__(self, client):
        self.client = client

    def run(self, *arguments):
        environment = {k: None for k in os.environ if k.startswith("TENSORD_")}
        environment["TENSORD_ADDRESS"] = self.client.address
        return CliRunner().invoke(
            app, [*map(str, arguments)], env=environment, catch_exceptions=False
        )

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"), parse_constant=pytest.fail)

    def rows(self, *arguments):
        return [line.split() for line in self(*arguments).splitlines()]

    def error(self, *arguments):
        result = self.run(*arguments)
        assert result.exit_code == 1
        (line,) = result.output.splitlines()
        assert line.startswith("tensord: ")
        return line


@pytest.fixture
def tensord(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield Shell(client)
    if exists(client):
        client.delete_session(NAME)


@pytest.fixture
def named(client, tensord):
    with client.session(NAME, compile="never") as session:
        yield session


def exists(client):
    return NAME in [listed.name for listed in client.sessions()]


def test_sessions_lists_names_and_sizes(tensord, named):
    named["w"] = np.zeros(512, np.float32)
    assert [NAME, named.id, "1", "2", "KiB"] in tensord.rows("sessions")
    listed = {"id": named.id, "name": NAME, "parent": None, "ttl": None}
    assert {**listed, "variables": 1, "variable_bytes": 2048} in tensord.json("sessions")


def test_vars_lists_types_in_order(tensord, named):
    named.update({"w": np.zeros(3, np.float32), 7: td.TensorList([1]), "#7": b"text"})
    assert tensord.rows("vars", NAME) == [
        ["name", "type", "size"],
        ["w", "float32[3]", "12", "B"],
        ["#7", "list(int64[])", "8", "B"],
        ["##7", "string[]"],
    ]
    assert tensord.json("vars", NAME)[::2] == [
        {"name": "w", "type": "float32[3]", "bytes": 12},
        {"name": "##7", "type": "string[]", "bytes": None},
    ]


@pytest.mark.parametrize(
    ("value", "text", "data"),
    [
        (np.uint64(2**64 - 1), "18446744073709551615", 2**64 - 1),
        (np.array([[1, 2], [3, 4]]), "[[1, 2],\n [3, 4]]", [[1, 2], [3, 4]]),
        (np.array([1.5], td.bfloat16), "[1.5]", [1.5]),
        (np.array([np.nan, -np.inf]), "[ nan, -inf]", ["NaN", "-Infinity"]),
        (np.complex64(1 + 2j), "1.+2.j", [1, 2]),
        (b"\x1b\xff", r"b'\x1b\xff'", "\x1b\udcff"),
        (
            {7: td.TensorList([1, td.UNSET]), "o": td.Optional(True), "n": td.Optional()},
            "{7: [1, UNSET], 'o': Optional(True), 'n': Optional()}",
            {"#7": [1, None], "o": [True], "n": []},
        ),
    ],
)
def test_get_prints_a_value(tensord, named, value, text, data):
    named["v"] = value
    assert tensord("get", NAME, "v") == text + "\n"
    assert tensord.json("get", NAME, "v")["value"] == data


@pytest.mark.parametrize("file", ["v.npy", "v.safetensors"])
@pytest.mark.parametrize("shape", [(), (2, 0), (300, 400)], ids=str)
def test_a_variable_goes_through_a_file_and_back(tensord, named, file, shape):
    named["v"] = array = np.random.default_rng(0).random(shape, np.float32)
    tensord("get", NAME, "v", file)
    read = np.load(file) if file == "v.npy" else safetensors.numpy.load_file(file)["v"]
    np.testing.assert_array_equal(read, array, strict=True)
    assert tensord.json("set", NAME, "#7", file)[0]["name"] == "#7"
    np.testing.assert_array_equal(named[7].numpy(), array, strict=True)


def test_bfloat16_goes_through_npy_as_float32(tensord, named):
    named["v"] = np.array([1.5, 2.0**100], td.bfloat16)
    assert "float32" in tensord.run("get", NAME, "v", "v.npy").stderr
    np.testing.assert_array_equal(np.load("v.npy"), np.float32([1.5, 2.0**100]), strict=True)
    tensord("set", NAME, "back", "v.npy", "--dtype", "bfloat16")
    assert named["back"].numpy().tobytes() == named["v"].numpy().tobytes()


def test_strings_go_through_npy(tensord, named):
    named["v"] = [b"", b"a\0b", b"\xff"]
    tensord("get", NAME, "v", "v.npy")
    tensord("set", NAME, "back", "v.npy")
    assert np.load("v.npy").tolist() == named["back"].numpy().tolist() == [b"", b"a\0b", b"\xff"]


@pytest.mark.parametrize(
    ("value", "file", "message"),
    [
        (b"a\0", "v.npy", "ends in NUL"),
        (td.Optional(), "v.npy", "name a .safetensors file"),
        (1, "v.txt", "name a .npy or .safetensors file"),
    ],
)
def test_get_writes_no_file_that_cannot_hold_the_value(tensord, named, value, file, message):
    named["v"] = value
    assert message in tensord.error("get", NAME, "v", file)
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-3"], np.array(-3)),
        (["-1e-3", "--dtype", "float32"], np.array(-1e-3, np.float32)),
        (["[[1, 2.5]]"], np.array([[1, 2.5]])),
        (["[]", "--dtype", "int8"], np.array([], np.int8)),
        (["true"], np.array(True)),
        (['"hi"'], np.array(b"hi", object)),
    ],
)
def test_set_creates_the_session_from_json(tensord, client, arguments, expected):
    tensord("set", NAME, "v", *arguments)
    with client.session(NAME, create=False) as s:
        np.testing.assert_array_equal(s["v"].numpy(), expected, strict=True)


def test_json_takes_the_dtype_of_the_variable(tensord, named):
    named["rate"] = np.float16(1)
    tensord("set", NAME, "rate", "0.5")
    np.testing.assert_array_equal(named["rate"].numpy(), np.float16(0.5), strict=True)


def test_set_reads_npy_in_any_layout(tensord, named):
    array = np.arange(200_000).reshape(400, 500)
    np.save("v.npy", np.asfortranarray(array, ">i4"))
    tensord("set", NAME, "v", "v.npy")
    assert np.array_equal(named["v"], array)


def test_set_picks_its_variable_from_a_file_of_several(tensord, named):
    safetensors.numpy.save_file({"a": np.array(1), "b": np.array(2)}, "v.safetensors")
    tensord("set", NAME, "b", "v.safetensors")
    assert {name: named[name].item() for name in named} == {"b": 2}
    assert "none is named 'c'" in tensord.error("set", NAME, "c", "v.safetensors")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["set", "v", "oops"], "neither JSON nor"),
        (["set", "v", "[[1], [2, 3]]"], "cannot make a tensor"),
        (["set", "v", "null"], "cannot make a tensor"),
        (["set", "v", "1.5", "--dtype", "int32"], "int32 cannot hold 1.5"),
        (["set", "v", "300", "--dtype", "uint8"], "out of range"),
        (["set", "v", "1", "--dtype", "float8"], "unknown dtype"),
        (["set", "#x", "1"], "no integer id"),
        (["set", "\udcff", "1"], "encode"),
        (["set", "", "1"], "1 to 1024 characters"),
        (["set", "v", "missing.npy"], "No such file"),
        (["set", "v", "empty.npy"], "truncated"),
        (["set", "v", "cut.npy"], "truncated"),
        (["set", "v", "bfloat16.npy"], "--dtype bfloat16"),
        (["set", "v", "bools.npy"], "a bool must be"),
        (["import", "cut.npy"], "no safetensors file"),
        (["import", "bools.safetensors"], "a bool must be"),
    ],
)
def test_a_bad_value_leaves_no_session(tensord, client, tmp_path, arguments, message):
    bools = np.array([1, 2], np.uint8).view(bool)
    np.save("bools.npy", bools)
    np.save("bfloat16.npy", np.ones(2, td.bfloat16))
    safetensors.numpy.save_file({"v": bools}, "bools.safetensors")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "bools.npy").read_bytes()[:-1])
    (tmp_path / "empty.npy").touch()
    before = {listed.id for listed in client.sessions()}
    assert message in tensord.error(arguments[0], NAME, *arguments[1:])
    assert {listed.id for listed in client.sessions()} <= before


def test_nothing_is_unpickled(tensord, tmp_path):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save("objects.npy", np.array([Trace()]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trace()))
    for file in ("objects.npy", "pickle.npy"):
        assert "pickled objects" in tensord.error("set", NAME, "v", file)
    assert not (tmp_path / "unpickled").exists()


def test_import_restores_what_was_exported(tensord, client, named):
    named.update({"w": np.arange(3), 7: {"names": [b"a", b""]}, "none": td.Optional()})
    exported = tensord.json("export", NAME, "all.safetensors")
    tensord("delete", NAME)
    assert tensord.json("import", NAME, "all.safetensors") == exported
    with client.session(NAME, create=False) as s:
        assert list(s) == ["w", 7, "none"]
        assert s["w"].numpy().tolist() == [0, 1, 2]
        assert s[7]["names"].numpy().tolist() == [b"a", b""]


def test_delete_takes_all_the_names_or_none(tensord, named):
    named.update({"a": 1, 7: 2, "7": 3})
    assert "'b' is unset" in tensord.error("delete", NAME, "a", "b")
    assert list(named) == ["a", 7, "7"]
    assert tensord.json("delete", NAME, "a", "#7") == {"session": NAME, "variables": ["a", "#7"]}
    assert list(named) == ["7"]


def test_delete_without_names_takes_the_session(tensord, client, named):
    assert tensord("delete", NAME) == "deleted session cli\n"
    assert not exists(client)


@pytest.mark.parametrize(
    "arguments", [["vars"], ["get", "v"], ["export", "file"], ["delete"], ["delete", "v"]]
)
def test_only_set_and_import_create_a_session(tensord, client, arguments):
    assert "'cli'" in tensord.error(arguments[0], NAME, *arguments[1:])
    assert (exists(client), os.listdir()) == (False, [])


def test_a_scratch_session_can_be_named_by_its_id_and_lives_on(tensord, session):
    tensord("set", session.id, "v", "5")
    tensord("vars", session.id)
    assert tensord("get", session.id, "v") == "5\n"
    assert int(session["v"]) == 5


def test_names_reach_the_terminal_as_text(tensord, named):
    name = "[red]\x1b[2J\n:smile:"
    named[name] = {name: 1}
    shown = r"[red]\x1b[2J\n:smile:"
    assert tensord.rows("vars", NAME)[1][0] == shown
    assert tensord("get", NAME, name) == f"{{'{shown}': 1}}\n"
    assert tensord("delete", NAME, name) == f"deleted {shown} from session cli\n"
    assert shown in tensord.error("get", NAME, name)


def test_the_real_command_fails_with_one_line(client):
    result = run_tensord("vars", "unheard-of", "--address", client.address)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("tensord: there is no session 'unheard-of'")


def test_the_list_of_commands_loads_no_heavy_library():
    code = "import sys, tensord_server.cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", "jax", "tensord"}.isdisjoint(loaded)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(client, session, monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("tensord_server.cli.progress._DELAY_SECONDS", 0)
    with showing_progress(client, "writing", 8 << 20):
        session["v"] = np.zeros(4 << 20, np.uint8)
        if is_terminal:
            wait_until(lambda: "4.0/8.0 MiB" in stderr.getvalue())
    assert bool(stderr.getvalue()) == is_terminal
