"""Run the benchmarks and print each ratio beside its target, as a Markdown table.

A missed target is reported; only a wrong output or a crash fails the command.
"""

import argparse
import logging
import signal
import sys

from benchmarks import suites
from benchmarks.harness.bench import Bench
from benchmarks.harness.environments import PEERS
from benchmarks.harness.report import HEADER
from benchmarks.harness.worker import WorkerError

log = logging.getLogger("benchmarks")


def peer_names(text: str) -> list[str]:
    names = [] if text == "none" else text.split(",")
    if unknown := set(names) - set(PEERS):
        raise argparse.ArgumentTypeError(f"no such peer: {', '.join(sorted(unknown))}")
    return list(dict.fromkeys(names))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="SUITE[/ROW]",
        help=f"what to run (default: all of {', '.join(suites.NAMES)})",
    )
    parser.add_argument(
        "--peers",
        type=peer_names,
        help=f"some of {','.join(PEERS)}, or none (default: all, or none with --quick)",
    )
    parser.add_argument(
        "--quick", action="store_true", help="only see that it all runs; the figures mean little"
    )
    options = parser.parse_args()
    if options.peers is None:
        options.peers = [] if options.quick else PEERS
    try:
        rows = suites.select(options.names or suites.NAMES)
    except LookupError as error:
        parser.error(str(error))

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    # Leave by an exception, so that the workers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    table = [HEADER]
    try:
        with Bench(options.peers, quick=options.quick) as bench:
            for name, row in rows.items():
                log.info(name)
                table.extend(result.markdown(name) for result in row(bench))
    except WorkerError as error:
        sys.exit(str(error))
    finally:
        print(*table, sep="\n")


if __name__ == "__main__":
    main()
