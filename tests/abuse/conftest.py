import pytest

from abuse.fuzz.subject import Subject


@pytest.fixture(scope="session")
def subject(tmp_path_factory):
    with Subject(tmp_path_factory.mktemp("fuzz")) as running:
        yield running
