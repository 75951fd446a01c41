"""The suites, one module each, found by their presence in this folder.

A suite has `ROWS`, a dict from a row's name to a function that takes the `Bench` and yields
`Result`s. The cases that only it uses live beside them. A suite whose rows yield something else has
`markdown`, which takes what they yielded by row, and maybe `draw`, which also takes a path.
"""

import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(suite: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{suite}")


def select(names: Iterable[str]) -> dict[str, list[str]]:
    """The rows that these names mean, by suite. Each is a `suite` or a `suite/row`."""
    selected: dict[str, list[str]] = {}
    for name in names:
        suite, _, only = name.partition("/")
        if suite not in NAMES:
            raise LookupError(f"no suite {suite!r}; choose from {', '.join(NAMES)}")
        rows = load(suite).ROWS
        if only and only not in rows:
            raise LookupError(f"no row {only!r} in {suite}; choose from {', '.join(rows)}")
        selected.setdefault(suite, []).extend([only] if only else rows)
    return selected
