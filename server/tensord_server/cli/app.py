"""The list of commands."""

import os

import typer

from tensord_server.cli import health, reports, serve

app = typer.Typer(
    help="A gRPC server that keeps tensors resident and runs compiled programs on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, health.health, reports.cache):
    app.command()(command)


def run() -> None:
    # Kubernetes sets this to an address in every pod beside a Service named tensord.
    if "://" in os.environ.get("TENSORD_PORT", ""):
        del os.environ["TENSORD_PORT"]
    app(prog_name="tensord")
