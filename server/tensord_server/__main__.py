"""The `tensord` command."""

import importlib.util
import sys


def main() -> None:
    if not all(map(importlib.util.find_spec, ("typer", "grpc_health", "jax"))):
        sys.exit(
            "this is the client alone; install tensord with its [server] extra for the command"
        )
    from tensord_server.cli.app import run

    run()


if __name__ == "__main__":
    main()
