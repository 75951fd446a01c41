"""`tensord top`: what a tenant's sessions and programs are doing now."""

import itertools
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

import typer

from tensord_server.cli.options import DEFAULT_ADDRESS, Address, connected
from tensord_server.cli.reports import format_compile
from tensord_server.sizes import format_bytes
from tensord_server.terminal import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    import tensord
    from tensord.remote.stats import CacheEntry, SessionInfo

# What `--json` prints.
Frame: TypeAlias = dict[str, Any]

_TIMEOUT_SECONDS = 10
# A listing of many sessions is work for the server, so at most this share of the time goes to it.
_LISTING_SHARE = 0.2
# Of each table, where no screen sets a limit.
_ROWS = 20
_RUNS = {"interpreter": "interpreted_runs", "compiled": "compiled_runs", "model": "model_runs"}


class _Sample(NamedTuple):
    time: float
    sessions: "dict[str, SessionInfo]"
    programs: "dict[str, CacheEntry]"


def top(
    address: Address = DEFAULT_ADDRESS,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, help="In seconds.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one interval, and exit.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="A line for each interval.")] = False,
) -> None:
    """Watch sessions and programs, the busiest first."""
    from rich.console import Console
    from rich.live import Live

    # So that the terminal is restored.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console()
    is_live = console.is_interactive and not (once or as_json)
    try:
        with connected(address, timeout=_TIMEOUT_SECONDS) as client:
            if is_live:
                with Live(console=console, screen=True, auto_refresh=False) as live:
                    for frame in _frames(
                        client, interval, lambda text: live.update(text, refresh=True)
                    ):
                        live.update(_view(address, frame, (console.height - 6) // 2), refresh=True)
            for frame in itertools.islice(_frames(client, interval), 1 if once else None):
                if as_json:
                    print(json.dumps(frame), flush=True)
                else:
                    wide = console if console.is_terminal else Console(width=10_000)
                    wide.print(_view(address, frame, _ROWS), "" if once else "\n", end="")
    except KeyboardInterrupt:
        sys.exit(0)


def _frames(
    client: "tensord.Client",
    interval: float,
    show_outage: "Callable[[RenderableType], None] | None" = None,
) -> Iterator[Frame]:
    """Without `show_outage`, a server that is away is an error."""
    from rich.text import Text

    import tensord

    before = None
    while True:
        start = time.monotonic()
        try:
            sessions, programs = client.sessions(), client.cache()
        except (tensord.UnavailableError, tensord.DeadlineExceededError) as error:
            if show_outage is None:
                raise
            show_outage(Text(f"{printable(str(error))}; trying again"))
            before = None
            time.sleep(interval)
            continue
        now = _Sample(time.monotonic(), {s.id: s for s in sessions}, {p.key: p for p in programs})
        if before is not None:
            yield _frame(before, now)
        before = now
        time.sleep(max(interval, (now.time - start) / _LISTING_SHARE))


def _frame(before: _Sample, now: _Sample) -> Frame:
    def rate(count: int) -> float:
        return round(count / (now.time - before.time), 1)

    sessions = []
    for id_, session in now.sessions.items():
        old = before.sessions[id_].counters if id_ in before.sessions else {}
        runs = {
            tier: _growth(old.get(counter, 0), session.counters.get(counter, 0))
            for tier, counter in _RUNS.items()
        }
        sessions.append(
            {
                "name": session.name,
                "id": id_,
                "steps_per_second": rate(sum(runs.values())),
                "queued": session.counters.get("queued", 0),
                "bytes": session.variable_bytes,
                "tier": "+".join(tier for tier, count in runs.items() if count) or None,
            }
        )
    programs = [
        {
            "signature": entry.signature,
            "hits_per_second": rate(
                _growth(before.programs[key].hits if key in before.programs else 0, entry.hits)
            ),
            "hits": entry.hits,
            "tier": entry.tier,
            "compile_seconds": entry.compile_seconds,
            "from_disk": entry.from_disk,
        }
        for key, entry in now.programs.items()
    ]
    sessions.sort(key=lambda s: (s["steps_per_second"], s["queued"], s["bytes"]), reverse=True)
    programs.sort(key=lambda p: (p["hits_per_second"], p["hits"]), reverse=True)
    return {"seconds": round(now.time - before.time, 3), "sessions": sessions, "programs": programs}


def _growth(before: int, now: int) -> int:
    """A count that fell has started again from zero, as after a restart."""
    return now - before if now >= before else now


def _view(address: str, frame: Frame, rows: int) -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    sessions, programs = frame["sessions"], frame["programs"]
    steps, queued = (sum(s[name] for s in sessions) for name in ("steps_per_second", "queued"))
    summary = (
        f"{printable(address)}  sessions: {len(sessions):,}  steps/s: {steps:,.0f}  "
        f"queued: {queued:,}  programs: {len(programs):,}"
    )
    rows = max(rows, 1)
    # Either table may use the rows that the other leaves.
    most_sessions, most_programs = (max(rows, 2 * rows - len(x)) for x in (programs, sessions))
    session_rows = [
        (
            f"{s['steps_per_second']:,.1f}",
            f"{s['queued']:,}",
            format_bytes(s["bytes"]),
            s["tier"] or "",
            s["name"] or s["id"],
        )
        for s in sessions[:most_sessions]
    ]
    program_rows = [
        (
            f"{p['hits_per_second']:,.1f}",
            f"{p['hits']:,}",
            format_compile(p["compile_seconds"], p["from_disk"]),
            p["tier"],
            p["signature"],
        )
        for p in programs[:most_programs]
    ]
    return Group(
        Text(summary, style="bold", no_wrap=True),
        "",
        *_lines([("steps/s", "queued", "size", "tier", "session"), *session_rows]),
        "",
        *_lines([("hits/s", "hits", "compile", "tier", "program"), *program_rows]),
    )


def _lines(rows: list[tuple[str, ...]]) -> "Iterator[RenderableType]":
    """Columns of a fixed width, so that they stay in place from one frame to the next."""
    from rich.text import Text

    for number, row in enumerate(rows):
        line = printable("{:>9} {:>11} {:>13}  {:<20} {}".format(*row))
        yield Text(line, style="" if number else "reverse", no_wrap=True, overflow="ellipsis")
