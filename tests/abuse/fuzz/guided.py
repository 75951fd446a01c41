"""Runs a decoder under atheris: `python -m abuse.fuzz.guided TARGET INPUTS [FLAG | FILE]...`.

libFuzzer's bytes are the generator's choices, so coverage guides inputs that stay well formed.
Give it a file that a finding has left to see that finding again.
"""

import json
import os
import sys
from collections import Counter

import atheris

with atheris.instrument_imports(include=["tensord", "tensord_server"]):
    from abuse.fuzz import decoders
    from abuse.fuzz.dice import LoadedDice

program, name, inputs, *flags = sys.argv
outcomes = Counter()


def try_one(data):
    outcomes[decoders.outcome_of(getattr(decoders, name), LoadedDice(data))] += 1
    if outcomes.total() == int(inputs):
        print(json.dumps(outcomes), flush=True)
        os._exit(0)  # libFuzzer never returns.


atheris.Setup([program, *flags], try_one)
atheris.Fuzz()
