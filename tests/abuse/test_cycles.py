"""Memory comes back at once. In a cycle, it would wait for a collection that may never come."""

import sys

import pytest

from abuse.fuzz import campaign, served
from abuse.fuzz.subject import Subject
from abuse.gauges import accounted_bytes
from server.raw import Runtime
from servers import wait_until

pytestmark = pytest.mark.slow

WITHOUT_COLLECTOR = (
    "import gc; gc.disable(); gc.enable = lambda: None;"
    "from tensord_server.__main__ import main; main()"
)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    command = sys.executable, "-c", WITHOUT_COLLECTOR
    with Subject(tmp_path_factory.mktemp("cycles"), command=command) as running:
        yield running


@pytest.mark.parametrize("target", [served.commands, served.shortcut, served.unary])
def test_after_failed_commands(subject, target):
    assert campaign.through_server(target, subject, 200, seed=1000).findings == []


def test_after_a_cancelled_upload(subject):
    size = 8 << 20
    with Runtime(subject.server.address) as runtime, runtime.stream() as stream:
        stream.send(subject.command(subject.scratch, attachments=[size]))
        wait_until(lambda: accounted_bytes(subject.server) > size)
    subject.check_memory()
