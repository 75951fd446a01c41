"""`tensord serve`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tensord_server.cli import machine, process

# The rest is for the runtime itself, for messages in flight and for compiles.
_MEMORY_SHARE = 0.75


def _option(name: str, help: str, **settings: Any) -> Any:
    flag = "--" + name.replace("_", "-")
    return typer.Option(flag, envvar=f"TENSORD_{name.upper()}", help=help, **settings)


def _file(name: str, help: str) -> Any:
    return _option(name, help, exists=True, dir_okay=False)


def _size(text: str) -> int:
    try:
        return machine.parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _references(options: list[str]) -> dict[str, str]:
    references: dict[str, str] = {}
    for option in options:
        name, _, reference = option.partition("=")
        if not name or not reference or name in references:
            problem = "is given twice" if name in references else "is not NAME=PATH"
            raise typer.BadParameter(f"{option!r} {problem}", param_hint="--model")
        references[name] = reference
    return references


def serve(
    host: Annotated[str, _option("host", "An address to listen on, or unix:PATH.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "For gRPC. 0 picks a free one.", min=0, max=65535)] = 7470,
    http_port: Annotated[
        int, _option("http_port", "For /healthz, /readyz and /metrics.", min=0, max=65535)
    ] = 7471,
    data: Annotated[
        Path | None,
        _option("data", "The folder for all it keeps.", show_default="the user's data folder"),
    ] = None,
    store: Annotated[
        str | None,
        _option(
            "store",
            "A postgresql:// URL, for replicas that share their named sessions.",
            metavar="URL",
            show_default="SQLite in the data folder",
        ),
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], _option("device", "Where large programs run.")
    ] = "auto",
    models: Annotated[
        Path | None, _option("models", "A folder of models to serve.", exists=True, file_okay=False)
    ] = None,
    model: Annotated[
        list[str] | None,
        _option(
            "model", "One more model. May be repeated.", metavar="NAME=PATH|NAME=hf://REPO/FILE"
        ),
    ] = None,
    max_memory: Annotated[
        int | None,
        _option(
            "max_memory",
            "For tensors and running steps, such as 8GiB.",
            parser=_size,
            metavar="SIZE",
            show_default="3/4 of the machine's or container's",
        ),
    ] = None,
    max_tenant_memory: Annotated[
        int | None,
        _option(
            "max_tenant_memory",
            "The most of that for one tenant.",
            parser=_size,
            metavar="SIZE",
            show_default="all",
        ),
    ] = None,
    max_sessions: Annotated[int, _option("max_sessions", "At one time.", min=1)] = 100_000,
    max_tenant_sessions: Annotated[
        int | None,
        _option(
            "max_tenant_sessions", "The most of those for one tenant.", min=1, show_default="all"
        ),
    ] = None,
    max_queued: Annotated[
        int, _option("max_queued", "A tenant's calls that may wait before more are refused.", min=1)
    ] = 1024,
    max_step_work: Annotated[
        float, _option("max_step_work", "The estimated operations of one step.", min=1)
    ] = 1e13,
    max_compile_seconds: Annotated[
        float, _option("max_compile_seconds", "How long a call waits for a compile.", min=0.001)
    ] = 240,
    cache_entries: Annotated[int, _option("cache_entries", "In the compile cache.", min=1)] = 1024,
    token_file: Annotated[Path | None, _file("token_file", "Accept only these tokens.")] = None,
    no_auth: Annotated[bool, _option("no_auth", "Serve other machines without tokens.")] = False,
    tls_cert: Annotated[Path | None, _file("tls_cert", "A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, _file("tls_key", "Its PEM private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _file("tls_client_ca", "Require client certificates from this authority.")
    ] = None,
    log_format: Annotated[
        Literal["text", "json"], _option("log_format", "Of each line.", case_sensitive=False)
    ] = "text",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        _option("log_level", "`debug` adds a line for each call.", case_sensitive=False),
    ] = "info",
    supervised: Annotated[
        bool, typer.Option(hidden=True, help="Print the address, and stop when stdin closes.")
    ] = False,
) -> None:
    """Start the server."""
    process.exit_on_signals(reloads=bool(token_file or tls_cert))
    process.budget_threads(cpus := machine.cpus())
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    import platformdirs

    from tensord.ir.errors import Error
    from tensord_server.rpc.settings import Settings
    from tensord_server.telemetry import logs

    settings = Settings(
        host=host,
        port=port,
        http_port=http_port,
        data=data or platformdirs.user_data_path("tensord"),
        store=store,
        device=device,
        models=models,
        model=_references(model or []),
        max_memory=max_memory or int(machine.memory() * _MEMORY_SHARE),
        max_tenant_memory=max_tenant_memory,
        max_sessions=max_sessions,
        max_tenant_sessions=max_tenant_sessions,
        max_queued=max_queued,
        max_step_work=max_step_work,
        max_compile_seconds=max_compile_seconds,
        cache_entries=cache_entries,
        cpus=cpus,
        token_file=token_file,
        no_auth=no_auth,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
    )
    logs.start(log_format, log_level)
    try:
        process.run_until_stopped(settings, supervised=supervised)
    except (Error, OSError) as error:
        if log_format == "json":
            logging.getLogger(__name__).error("cannot start: %s", error)
        logs.flush()
        sys.exit(1 if log_format == "json" else f"tensord: {error}")
