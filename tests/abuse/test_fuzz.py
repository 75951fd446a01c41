"""A short, seeded part of `make fuzz`."""

from collections import Counter

import pytest

from abuse.fuzz import campaign, decoders, programs, served
from abuse.fuzz.dice import Dice
from tensord.ir.rules import RULES

# Of the full run's inputs.
SHARE = 250


def name_of(target):
    return target.__name__


def assert_goes_deep(outcomes):
    """A fuzzer that is always refused at the door, or never, tests little."""
    assert outcomes.total() / 10 < outcomes["OK"] < outcomes.total(), outcomes


@pytest.mark.parametrize("target", decoders.TARGETS, ids=name_of)
def test_a_decoder_raises_only_our_errors(target):
    seeds = range(decoders.TARGETS[target] // SHARE)
    assert_goes_deep(Counter(decoders.outcome_of(target, Dice(seed)) for seed in seeds))


@pytest.mark.parametrize("target", served.TARGETS, ids=name_of)
def test_the_server_answers_each_input_properly(subject, target):
    report = campaign.through_server(target, subject, served.TARGETS[target] // SHARE)
    assert report.findings == []
    assert_goes_deep(report.outcomes)


def test_programs_have_every_primitive():
    missing = set(RULES)
    for seed in range(20_000):
        graphs = programs.program(Dice(seed), hostility=0).graph.walk()
        missing -= {node.op for graph in graphs for node in graph.nodes}
        if not missing:
            break
    assert not missing
