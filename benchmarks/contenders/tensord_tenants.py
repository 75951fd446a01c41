"""tensord with a token file. A client that gives no other token is the first tenant."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import tensord as td

FIRST, SECOND = "first-token", "second-token"


@contextmanager
def serve() -> Iterator[td.Client]:
    os.environ["TENSORD_TOKEN"] = FIRST
    with tempfile.NamedTemporaryFile("w") as tokens:
        print(f"{FIRST} first", f"{SECOND} second", sep="\n", file=tokens, flush=True)
        with td.local(token_file=tokens.name) as client:
            yield client
