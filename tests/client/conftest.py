"""Several clients on one session, and ways to count what a block of code costs."""

import contextlib
import dataclasses
import gc
import itertools
import types
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensord as td


@pytest.fixture
def name(client):
    """A name that no session has. A session that takes it is deleted afterwards."""
    name = uuid.uuid4().hex
    yield name
    with contextlib.suppress(td.NotFoundError):
        client.delete_session(name)


@pytest.fixture(params=["never", "strict"])
def mode(request):
    return request.param


@pytest.fixture
def join(client, name, mode):
    """Opens the test's named session from a new client at each call, on each tier in turn.

    Every other client speaks gRPC, as one on another machine would.
    """
    shortcuts = itertools.cycle([False, True])
    with contextlib.ExitStack() as stack:

        def open_session():
            joined = stack.enter_context(td.connect(client.address, shortcut=next(shortcuts)))
            return joined.session(name, compile=mode)

        yield open_session


@pytest.fixture
def mine(join):
    return join()


@pytest.fixture
def theirs(join):
    """The same session as `mine`, through another client."""
    return join()


@pytest.fixture
def cost():
    """`with cost(s) as spent:` leaves in `spent` how much each of the session's counters grew."""

    @contextlib.contextmanager
    def measure(session):
        spent, before = types.SimpleNamespace(), dataclasses.asdict(session.stats())
        yield spent
        for counter, after in dataclasses.asdict(session.stats()).items():
            setattr(spent, counter, after - before[counter])

    return measure


@pytest.fixture
def in_threads():
    """Calls a function on each item, all at once, and returns the results."""

    def run(work, items):
        with ThreadPoolExecutor(len(items)) as pool:
            return list(pool.map(work, items))

    return run


@pytest.fixture
def no_collector():
    """Turns off the cycle collector, so that a reference cycle shows as a leak."""
    gc.disable()
    yield
    gc.enable()
