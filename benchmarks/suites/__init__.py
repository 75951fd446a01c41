"""The suites, one module each, found by their presence in this folder.

A suite has `ROWS`, a dict from a row's name to a function that takes the `Bench` and yields
`Result`s. The cases that only it uses live beside them.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Result

Row = Callable[[Bench], Iterable[Result]]

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def select(names: Iterable[str]) -> dict[str, Row]:
    """The rows that these names mean, each a `suite` or a `suite/row`."""
    selected = {}
    for name in names:
        suite, _, only = name.partition("/")
        if suite not in NAMES:
            raise LookupError(f"no suite {suite!r}; choose from {', '.join(NAMES)}")
        rows = importlib.import_module(f"{__name__}.{suite}").ROWS
        if only and only not in rows:
            raise LookupError(f"no row {only!r} in {suite}; choose from {', '.join(rows)}")
        selected |= {f"{suite}/{row}": rows[row] for row in ([only] if only else rows)}
    return selected
