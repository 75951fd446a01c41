"""The package works when it is installed, away from the checkout."""

import sys
import tomllib
from pathlib import Path

import pytest
from commands import ROOT, output_of, run
from packaging.requirements import Requirement
from packaging.version import Version

from servers import Server

pytestmark = pytest.mark.install

UV = Path(sys.executable).with_name("uv")
LOCKED = ("--constraint", ROOT / "requirements/server.txt")

STEPS = """
import numpy as np, tensord as td

@td.function
def accumulate(s, x):
    s["total"] += x
    return td.sum(s["total"])

with td.connect() as client:
    for mode in ("never", "strict"):
        with client.session(compile=mode) as s:
            s["total"] = np.zeros(1 << 20, td.bfloat16)
            print(float(accumulate(s, np.ones(1 << 20, td.bfloat16))), s["total"].numpy()[-1])
"""


class Environment:
    """A new virtual environment."""

    def __init__(self, folder):
        self.folder = folder
        self.python, self.tensord = folder / "bin/python", folder / "bin/tensord"
        output_of(UV, "venv", "--python", sys.executable, folder)

    def install(self, *arguments):
        output_of(UV, "pip", "install", "--python", self.python, *arguments, cwd=self.folder)

    def evaluate(self, code, **variables):
        return output_of(self.python, "-I", "-c", code, cwd=self.folder, **variables).strip()

    def check_calls(self, server):
        assert self.evaluate(STEPS, TENSORD_ADDRESS=server.address).split() == [
            *("1048576.0", "1"),
            *("1048576.0", "1"),
        ]

    def check_serves(self):
        location = self.evaluate("import tensord_server; print(tensord_server.__file__)")
        assert Path(location).is_relative_to(self.folder)
        with Server(self.folder / "data", command=[self.tensord]) as server:
            assert output_of(self.tensord, "health", server.address) == "SERVING\n"
            self.check_calls(server)
            assert server.stop() == 0


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, which must therefore be complete too."""
    folder = tmp_path_factory.mktemp("dist")
    output_of(UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def venv(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture(scope="module")
def client_only(tmp_path_factory, wheel):
    venv = Environment(tmp_path_factory.mktemp("client") / "venv")
    venv.install(*LOCKED, wheel)
    return venv


def test_the_server_runs_from_a_wheel(venv, wheel):
    venv.install(*LOCKED, f"tensord[server] @ {wheel.as_uri()}")
    venv.check_serves()


def test_the_server_runs_from_a_git_url(venv):
    venv.install(*LOCKED, f"tensord[server] @ git+{ROOT.as_uri()}")
    venv.check_serves()


def test_the_client_alone_calls_a_server_without_jax(client_only, server):
    assert client_only.evaluate("import importlib.util as u; print(u.find_spec('jax'))") == "None"
    client_only.check_calls(server)


def test_the_command_names_the_missing_extra(client_only):
    result = run(client_only.tensord, "--help")
    assert result.returncode == 1
    assert "[server] extra" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_local_server_names_the_missing_extra(client_only):
    result = run(client_only.python, "-I", "-c", "import tensord; tensord.local().__enter__()")
    assert "UnavailableError" in result.stderr
    assert "[server] extra" in result.stderr


def test_the_oldest_declared_versions_work(venv, wheel):
    project = ROOT / "pyproject.toml"
    venv.install("--resolution=lowest-direct", "-r", project, "--extra=server")
    venv.install("--no-deps", wheel)
    for needed in map(Requirement, tomllib.loads(project.read_text())["project"]["dependencies"]):
        (floor,) = (clause.version for clause in needed.specifier if clause.operator == ">=")
        found = venv.evaluate(f"import importlib.metadata as m; print(m.version({needed.name!r}))")
        assert Version(found) == Version(floor), needed.name
    venv.check_serves()
