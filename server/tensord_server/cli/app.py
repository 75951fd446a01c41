"""The list of commands."""

import os

import typer

from tensord_server.cli import health, migrate, reports, serve, top, variables

app = typer.Typer(
    help="A gRPC server that keeps tensors resident and runs compiled programs on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("serve")(serve.serve)
app.command("health")(health.health)
app.command("sessions")(reports.sessions)
app.command("top")(top.top)
app.command("vars")(variables.list_)
app.command("get")(variables.get)
# A negative number is a value, not an option.
app.command("set", context_settings={"ignore_unknown_options": True})(variables.set_)
app.command("export")(variables.export)
app.command("import")(variables.import_)
app.command("delete")(variables.delete)
app.command("models")(reports.models)
app.command("cache")(reports.cache)
app.command("migrate")(migrate.migrate)
app.command("top")(top.top)


def run() -> None:
    # Kubernetes sets this to an address in every pod beside a Service named tensord.
    if "://" in os.environ.get("TENSORD_PORT", ""):
        del os.environ["TENSORD_PORT"]
    app(prog_name="tensord")
