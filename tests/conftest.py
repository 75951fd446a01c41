"""Every test talks to a real server, in a process of its own."""

import pytest
from hypothesis import HealthCheck, settings

import tensord as td

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="--device of the server that most tests share")


@pytest.fixture(scope="session")
def client(request):
    """A client of the server that most tests share."""
    with td.local(
        max_memory="4GiB", timeout=120, device=request.config.getoption("device")
    ) as shared:
        yield shared


@pytest.fixture(scope="session")
def postgres():
    """For tests marked `replicas`."""
    from cluster import Postgres

    with Postgres() as running:
        yield running


@pytest.fixture(params=["never", "strict"])
def s(client, request):
    """A current session on each tier in turn."""
    with client.session(compile=request.param) as session:
        yield session


@pytest.fixture
def session(client):
    """A current session that only interprets, for tests in which the tier plays no part."""
    with client.session(compile="never") as session:
        yield session


@pytest.fixture
def strict_session(client):
    with client.session(compile="strict") as session:
        yield session
