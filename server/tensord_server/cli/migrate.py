"""`tensord migrate`."""

import contextlib
import fcntl
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tensord_server.sizes import format_bytes
from tensord_server.terminal import printable


def migrate(
    store: Annotated[
        str,
        typer.Option(envvar="TENSORD_STORE", metavar="URL", help="An empty PostgreSQL database."),
    ],
    data: Annotated[
        Path | None,
        typer.Option(
            envvar="TENSORD_DATA",
            help="The folder of a server that is stopped. It is left as it is.",
            show_default="the user's data folder",
        ),
    ] = None,
) -> None:
    """Copy a server's named sessions and published functions to PostgreSQL, for replicas."""
    import platformdirs
    from rich.console import Console

    from tensord.ir.errors import Error
    from tensord_server.store.opening import FILE_NAME, check_driver

    folder, console = data or platformdirs.user_data_path("tensord"), Console(stderr=True)
    if not (folder / FILE_NAME).is_file():
        sys.exit(f"tensord: there is no store in {folder}; give the server's --data folder")
    try:
        check_driver()
        from tensord_server.store import migration

        with _keeping_servers_out(folder), console.status("Connecting") as status:
            done = migration.migrate(
                folder / FILE_NAME,
                store,
                lambda action, size: status.update(f"{action}: {format_bytes(size)}"),
            )
    except (Error, OSError) as error:
        sys.exit(f"tensord: {printable(str(error))}")
    what = (
        f"named sessions: {done.sessions}, published functions: {done.functions}, "
        f"{format_bytes(done.size)} in all"
    )
    print(
        f"{'The database already has it all' if done.was_there else 'Copied and verified'}; {what}"
    )


@contextlib.contextmanager
def _keeping_servers_out(folder: Path) -> Iterator[None]:
    """A folder without a lock file is a copy that no server has used."""
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(
                stack.enter_context((folder / "lock").open()), fcntl.LOCK_SH | fcntl.LOCK_NB
            )
        except FileNotFoundError:
            pass
        except BlockingIOError:
            sys.exit(f"tensord: a server is using {folder}; stop it first")
        yield
