"""Commands that read and write a session's variables.

They never close the session that they open: it may be another client's scratch session, named by
its id, and closing would free it.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensord_server.cli.options import DEFAULT_ADDRESS, Address, Json, connected
from tensord_server.cli.progress import showing_progress
from tensord_server.cli.reports import format_size, print_json, print_table
from tensord_server.terminal import printable

if TYPE_CHECKING:
    import tensord
    from tensord.ir.types import Name

Session = Annotated[str, typer.Argument(help="A session's name or id.")]
Variable = Annotated[str, typer.Argument(help="A variable's name. '#7' is the integer id 7.")]


def list_(session: Session, address: Address = DEFAULT_ADDRESS, as_json: Json = False) -> None:
    """List a session's variables."""
    with connected(address) as client:
        _report(dict(_existing(client, session)), as_json)


def get(
    session: Session,
    name: Variable,
    file: Annotated[Path | None, typer.Argument(help="A .npy or .safetensors file.")] = None,
    address: Address = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Print a variable, or write it to a file."""
    from tensord.ir.types import parse_name
    from tensord_server.cli import values

    with connected(address) as client, _existing(client, session).snapshot() as snapshot:
        key = parse_name(name)
        value = snapshot[key]
        with showing_progress(client, "reading", values.size_of([value])):
            if file is None:
                fetched = value.numpy()
            else:
                values.write(file, key, value)
    if file is not None:
        _report({key: value}, as_json)
    elif as_json:
        print_json(values.describe({key: value})[0] | {"value": values.as_json(fetched)})
    else:
        print(values.as_text(fetched))


def set_(
    session: Session,
    name: Variable,
    value: Annotated[str, typer.Argument(help="A .npy or .safetensors file, or JSON.")],
    dtype: Annotated[str | None, typer.Option(help="Such as float32 or bfloat16.")] = None,
    address: Address = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Assign a variable. The session is created if need be."""
    from tensord.ir.types import parse_name
    from tensord_server.cli import values

    with connected(address) as client:
        key = parse_name(name)
        _report(_assign(client, session, {key: values.parse(value, key, dtype)}), as_json)


def export(
    session: Session,
    file: Annotated[Path, typer.Argument(help="A safetensors file.")],
    address: Address = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Save a snapshot of a session's variables."""
    from tensord.remote.checkpoints import saving
    from tensord_server.cli import values

    with connected(address) as client, _existing(client, session).snapshot() as snapshot:
        variables = dict(snapshot)
        with showing_progress(client, "exporting", values.size_of(variables.values())):
            saving.write(file, variables)
    _report(variables, as_json)


def import_(
    session: Session,
    file: Annotated[
        Path, typer.Argument(help="A safetensors file, or a sharded checkpoint's index or folder.")
    ],
    address: Address = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Assign all that a checkpoint holds. The session is created if need be."""
    from tensord.remote.checkpoints import loading

    with connected(address) as client:
        _report(_assign(client, session, loading.read(file)), as_json)


def delete(
    session: Session,
    names: Annotated[list[str] | None, typer.Argument(help="Variables' names.")] = None,
    address: Address = DEFAULT_ADDRESS,
    as_json: Json = False,
) -> None:
    """Delete some variables, or if none is named, the session."""
    import tensord
    from tensord.ir.types import parse_name

    unique = list(dict.fromkeys(names or ()))

    @tensord.function
    def delete_variables(s: tensord.Session) -> None:
        for name in unique:
            del s[parse_name(name)]

    with connected(address) as client:
        opened = _existing(client, session)
        if unique:
            delete_variables(opened)
        else:
            client.delete_session(opened.id)
    if as_json:
        print_json({"session": session, "variables": unique or None})
    else:
        print(printable(f"deleted {', '.join(unique)}{' from ' * bool(unique)}session {session}"))


def _existing(client: "tensord.Client", session: str) -> "tensord.Session":
    return client.session(session, create=False, compile="never")


def _assign(
    client: "tensord.Client", session: str, variables: "Mapping[Name, Any]"
) -> "dict[Name, Any]":
    """Assigns in one transaction, and returns lazy reads of what was assigned."""
    import tensord
    from tensord_server.cli import values

    with showing_progress(client, "writing", values.size_of(variables.values())):
        with contextlib.suppress(tensord.NotFoundError):
            target = _existing(client, session)
            target.update(variables)
            return {name: target[name] for name in variables}
        # Create the session only once the server has accepted the values. Sharing copies nothing.
        with client.session(compile="never") as staged:
            staged.update(variables)
            target = client.session(session)
            target.update(staged)
            return {name: target[name] for name in variables}


def _report(variables: "Mapping[Name, Any]", as_json: bool) -> None:
    from tensord_server.cli import values

    described = values.describe(variables)
    if as_json:
        return print_json(described)
    rows = [(row["name"], row["type"], format_size(row["bytes"])) for row in described]
    return print_table(("name", "type", "size"), rows)
