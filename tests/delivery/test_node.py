"""A program in another language needs only the schema and a gRPC library."""

import json
import shutil
import sys

import pytest
from commands import ROOT, output_of, run

pytestmark = pytest.mark.node


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """The example with its packages, in a tree that has nothing else but the schema."""
    tree = tmp_path_factory.mktemp("node")
    for folder in "examples/node", "protos/tensord/v1":
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("node_modules"))
    output_of("npm", "install", "--no-audit", "--ignore-scripts", cwd=tree / "examples/node")
    return tree / "examples/node/tally.mjs"


@pytest.fixture
def address(server):
    """That of a server with the function."""
    output_of(sys.executable, ROOT / "examples/node/publish.py", TENSORD_ADDRESS=server.address)
    return server.address


def test_each_run_calls_the_function_in_a_session_of_its_own(program, address, server):
    with server.connect() as client:
        before = client.sessions()
        for _ in range(2):
            printed = output_of("node", program, "1,2,3", "10,20,30", TENSORD_ADDRESS=address)
            assert [*map(json.loads, printed.splitlines())] == [[1, 1, -3], [11, 11, -33]]
        assert client.sessions() == before


def test_a_wrong_input_is_told_what_the_function_expects(program, address):
    result = run("node", program, "1,2", TENSORD_ADDRESS=address)
    assert result.returncode == 1
    assert "INVALID_ARGUMENT" in result.stderr
    assert "it expects x: float32[3]" in result.stderr
