"""Tests of what users are handed: the documents, the packages and the image."""

import pytest

from servers import Server

# `make test` needs only Python, so these run only when asked for, and then a missing tool fails.
ON_REQUEST = {
    "deploy": "needs docker-compose, kubectl and haproxy",
    "grpcurl": "needs grpcurl",
    "image": "needs root, buildah and debootstrap",
    "install": "needs git, and downloads packages",
    "node": "needs node and npm, and downloads packages",
}


def pytest_configure(config):
    for marker, needs in ON_REQUEST.items():
        config.addinivalue_line("markers", f"{marker}: {needs}; `make test-{marker}` runs these")


def pytest_collection_modifyitems(config, items):
    unasked = [marker for marker in ON_REQUEST if marker not in config.option.markexpr.split()]
    left_out = {item for item in items if any(map(item.get_closest_marker, unasked))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("data")) as fresh:
        yield fresh
