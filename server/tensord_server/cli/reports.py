"""Commands that list what a server holds."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from tensord_server.cli.options import DEFAULT_ADDRESS, Address, Json, connected
from tensord_server.sizes import format_bytes
from tensord_server.terminal import printable


def sessions(address: Address = DEFAULT_ADDRESS, as_json: Json = False) -> None:
    """List the sessions, oldest first."""
    with connected(address) as client:
        listed = client.sessions()
    if as_json:
        # `tensord top` has the counters.
        return print_json([{k: v for k, v in vars(s).items() if k != "counters"} for s in listed])
    rows = [
        (
            s.name or "",
            s.id,
            s.variables,
            format_size(s.variable_bytes),
            s.parent or "",
            "" if s.ttl is None else f"{s.ttl:g} s",
        )
        for s in listed
    ]
    return print_table(("name", "id", "variables", "size", "parent", "ttl"), rows)


def models(
    load: Annotated[str | None, typer.Option(help="First load, or reload, this one.")] = None,
    unload: Annotated[str | None, typer.Option(help="First unload this one.")] = None,
    address: Address = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """List the models and published functions."""
    with connected(address) as client:
        if unload is not None:
            client.unload_model(unload)
        if load is not None:
            client.load_model(load)
        listed = client.models()
    described = [
        {"name": m.name, "status": m.status, "platform": m.platform}
        | {kind: [*map(str, getattr(m, kind).values())] for kind in ("inputs", "outputs", "state")}
        | {"batches": m.batches, "error": m.error}
        for m in listed
    ]
    if as_json:
        return print_json(described)
    columns = ("name", "status", "platform", "inputs", "outputs", "state", "error")
    cells = [[model[column] for column in columns] for model in described]
    return print_table(
        columns, [[_brief(c) if isinstance(c, list) else c for c in row] for row in cells]
    )


def _brief(ports: list[str]) -> str:
    return ", ".join(ports[:4]) + (f", ... {len(ports)} in all" if len(ports) > 4 else "")


def cache(address: Address = DEFAULT_ADDRESS, as_json: Json = False) -> None:
    """List the compile cache, and why each entry missed."""
    with connected(address) as client:
        entries = client.cache()
    if as_json:
        return print_json([*map(dataclasses.asdict, entries)])
    rows = [
        (e.signature, e.hits, e.tier, format_compile(e.compile_seconds, e.from_disk), e.miss)
        for e in entries
    ]
    return print_table(("signature", "hits", "tier", "compile", "why it missed"), rows)


def format_compile(seconds: float, from_disk: bool) -> str:
    return f"{seconds * 1e3:.0f} ms{' (disk)' * from_disk}" if seconds else ""


def format_size(size: float | None) -> str:
    return "" if size is None else format_bytes(size)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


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
