"""Commands that list what a server holds."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any

from tensord_server.cli.options import DEFAULT_ADDRESS, Address, Json, connected, printable


def cache(address: Address = DEFAULT_ADDRESS, as_json: Json = False) -> None:
    """List the compile cache, and why each entry missed."""
    with connected(address) as client:
        entries = client.cache()
    if as_json:
        return print_json(map(dataclasses.asdict, entries))
    rows = [
        (
            e.signature,
            e.hits,
            e.tier,
            f"{e.compile_seconds * 1e3:.0f} ms{' (disk)' * e.from_disk}"
            if e.compile_seconds
            else "",
            e.miss,
        )
        for e in entries
    ]
    return print_table(("signature", "hits", "tier", "compile", "why it missed"), rows)


def print_json(items: Iterable[Any]) -> None:
    print(json.dumps(list(items), indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # In a pipe, keep each row on one line.
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)
