"""Run the benchmarks and print each figure beside its target, as Markdown tables.

A missed target is reported; only a wrong output or a crash fails the command.
"""

import argparse
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks import suites
from benchmarks.harness import page
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import PEERS
from benchmarks.harness.report import results_table
from benchmarks.harness.worker import PeerCrashError, WorkerError

RETRIES = 3

log = logging.getLogger("benchmarks")


def peer_names(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if unknown := set(names) - set(PEERS):
        raise argparse.ArgumentTypeError(f"no such peer: {', '.join(sorted(unknown))}")
    return list(dict.fromkeys(names))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="SUITE[/ROW]",
        help=f"what to run (default: all of {', '.join(suites.NAMES)})",
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=suites.NAMES,
        metavar="SUITE",
        help="leave this suite out",
    )
    parser.add_argument(
        "--peers",
        type=peer_names,
        help=f"some of {','.join(PEERS)}, or none (default: all, or none with --quick)",
    )
    parser.add_argument(
        "--quick", action="store_true", help="only see that it all runs; the figures mean little"
    )
    parser.add_argument(
        "--write", action="store_true", help=f"also put the figures and the chart in {page.PAGE}"
    )
    options = parser.parse_args()
    if options.write and (
        options.quick or options.peers is not None or "/" in "".join(options.names)
    ):
        parser.error("--write takes whole suites, with every peer and without --quick")
    if options.peers is None:
        options.peers = [] if options.quick else PEERS
    try:
        selected = suites.select(options.names or suites.NAMES)
    except LookupError as error:
        parser.error(str(error))
    options.rows = {suite: rows for suite, rows in selected.items() if suite not in options.skip}
    if options.write and (missing := [name for name in options.rows if not page.has_block(name)]):
        parser.error(f"{page.PAGE} has no place for {', '.join(missing)}")
    return options


def measure(row: Callable[[Bench], Iterable[Any]], bench: Bench) -> list[Any]:
    """A peer's crash starts the row again, since Triton's stream does so now and then."""
    for _ in range(RETRIES):
        try:
            return list(row(bench))
        except PeerCrashError as error:
            log.warning("  starting again, since %s", str(error).partition("\n")[0])
            bench.restart()
    return list(row(bench))


def run(name: str, options: argparse.Namespace) -> None:
    suite, found, start = suites.load(name), {}, time.monotonic()
    with Bench(options.peers, quick=options.quick) as bench:
        for row in options.rows[name]:
            log.info("%s/%s", name, row)
            found[row] = measure(suite.ROWS[row], bench)
    log.info("%s took %.0f s", name, time.monotonic() - start)
    markdown = getattr(suite, "markdown", results_table)(found)
    print(f"\n## {name}\n\n{markdown}\n", flush=True)
    if options.write:
        if hasattr(suite, "draw"):
            suite.draw(found, page.CHART)
            markdown = f"![A chart of the next table]({page.CHART.name})\n\n{markdown}"
        page.rewrite(name, markdown)
        page.rewrite("machine", page.machine())


def main() -> None:
    options, failed = parse(), []
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    # Leave by an exception, so that the workers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in options.rows:
        try:
            run(name, options)
        except WorkerError as error:
            log.error("%s", error)
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
