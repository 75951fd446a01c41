import pytest

from cluster import Cluster


@pytest.fixture(scope="module")
def running_cluster(postgres):
    with Cluster(postgres.new_database()) as running:
        yield running


@pytest.fixture
def cluster(running_cluster):
    """Three replicas and their proxy, with no session or function."""
    running_cluster.wait_until_up()
    yield running_cluster
    for replica in running_cluster.replicas:
        with replica.connect() as client:
            for model in client.models():
                client.unload_model(model.name)
            for info in client.sessions():
                client.delete_session(info.id)


@pytest.fixture
def client(cluster):
    """It goes through the proxy."""
    with cluster.connect(timeout=60) as connected:
        yield connected


@pytest.fixture
def a(cluster):
    """It goes straight to the first replica."""
    with cluster.replicas[0].connect(timeout=60) as connected:
        yield connected


@pytest.fixture
def b(cluster):
    with cluster.replicas[1].connect(timeout=60) as connected:
        yield connected
