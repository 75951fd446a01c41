"""A short `make soak`. It is too short for levels to settle, so it checks only the answers."""

import pytest

from abuse.soak.run import soak


@pytest.mark.slow
def test_clients_get_right_answers_while_others_give_up_and_die(tmp_path):
    report = soak(tmp_path, seconds=60, clients=40, pause=0.2)
    assert report.kills >= 3
    assert min(report.done.values()) > 0, report.done
