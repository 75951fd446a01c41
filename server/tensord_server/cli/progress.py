"""A progress bar for long transfers."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tensord

# A transfer that ends sooner shows nothing.
_DELAY_SECONDS = 0.3


@contextlib.contextmanager
def showing_progress(client: "tensord.Client", action: str, total: int | None) -> Iterator[None]:
    """Follows the client's transfers on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return

    from rich import progress
    from rich.console import Console, RenderableType
    from rich.live import Live

    bar = progress.Progress(
        action,
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    task = bar.add_task(action, total=total)
    before, due = client.bytes_transferred, time.monotonic() + _DELAY_SECONDS

    def render() -> RenderableType:
        bar.update(task, completed=client.bytes_transferred - before)
        return bar if time.monotonic() >= due else ""

    with Live(
        get_renderable=render, console=Console(stderr=True), transient=True, redirect_stdout=False
    ):
        yield
