import socket

import pytest
from raw import Runtime

from servers import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The server of the tests that need no options. Nothing that they send may upset it."""
    with Server(tmp_path_factory.mktemp("data"), max_memory="1GiB") as shared:
        yield shared
        assert "Traceback" not in shared.log, shared.log


@pytest.fixture(scope="session")
def runtime(server):
    with Runtime(server.address) as shared:
        yield shared


@pytest.fixture
def scratch(runtime):
    with runtime.session(compile="never") as session:
        yield session


@pytest.fixture
def stream(runtime):
    with runtime.stream() as opened:
        yield opened


@pytest.fixture
def deaf_address():
    """An address that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{deaf.getsockname()[1]}"


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
