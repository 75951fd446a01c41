"""Copies a SQLite store into an empty PostgreSQL database, as one transaction."""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from tensord.ir.errors import DataLossError, FailedPreconditionError
from tensord_server.store import postgres, schema
from tensord_server.store.schema import chunks, contents, functions, heads, records, sessions
from tensord_server.store.writer import check_format

_TABLES = [table for table in schema.metadata.sorted_tables if table is not schema.format_]
_BATCH_ROWS, _WIDE_BATCH_ROWS = 1000, 8


class Migrated(NamedTuple):
    sessions: int
    functions: int
    size: int
    # An earlier run had copied it all.
    was_there: bool


def migrate(file: Path, url: str, on_progress: Callable[[str, int], None]) -> Migrated:
    """`on_progress` is told what is being done, and to how many bytes so far."""
    database = postgres.Database(url)
    read_only = f"{file.resolve().as_uri()}?mode=ro"
    engine = sa.create_engine("sqlite://", creator=lambda: sqlite3.connect(read_only, uri=True))
    try:
        with engine.connect() as source:
            if not sa.inspect(source).has_table(schema.format_.name):
                raise FailedPreconditionError(f"{file} is no tensord store")
            check_format(source)
            database.set_up()
            with database.engine.connect() as target:
                return _migrate(source, target, on_progress)
    except sa.exc.DBAPIError as error:
        where = file if isinstance(error.orig, sqlite3.Error) else "the database"
        raise FailedPreconditionError(f"cannot use {where}: {postgres.explain(error)}") from None
    finally:
        engine.dispose()
        database.engine.dispose()


def _migrate(
    source: sa.Connection, target: sa.Connection, on_progress: Callable[[str, int], None]
) -> Migrated:
    target.exec_driver_sql("BEGIN")
    # A replica that is running can write nothing between the look below and the commit.
    target.exec_driver_sql("LOCK heads, functions IN EXCLUSIVE MODE")
    was_there = any(_count(target, table) for table in (sessions, functions))
    copied = total = 0
    if not was_there:
        for table in _TABLES:
            for rows, size in _batches(source, table):
                target.execute(table.insert(), [row._asdict() for row in rows])
                on_progress("Copying", copied := copied + size)
        _add_heads(source, target)
    for table in _TABLES:
        expected, size = _digest(source, table)
        if _digest(target, table)[0] != expected:
            if was_there:
                raise FailedPreconditionError(
                    "the database holds other sessions or functions, or has been used since an "
                    "earlier migration; nothing was changed. Give an empty database"
                )
            raise DataLossError(f"the copy of the table {table.name} differs; nothing was changed")
        on_progress("Verifying", total := total + size)
    target.exec_driver_sql("COMMIT")
    return Migrated(_count(source, sessions), _count(source, functions), total, was_there)


def _add_heads(source: sa.Connection, target: sa.Connection) -> None:
    last = sa.select(sa.func.max(records.c.version)).where(records.c.session == sessions.c.id)
    query = sa.select(sessions.c.id, sessions.c.tenant, sessions.c.name, last.scalar_subquery())
    for part in source.execute(query).partitions(_BATCH_ROWS):
        rows = [
            {"session": id_, "name": schema.name_key(tenant, name), "version": version or 0}
            for id_, tenant, name, version in part
        ]
        target.execute(heads.insert().values(writer=0), rows)


def _count(connection: sa.Connection, table: sa.Table) -> int:
    return connection.execute(sa.select(sa.func.count()).select_from(table)).scalar_one()


def _batches(connection: sa.Connection, table: sa.Table) -> Iterator[tuple[list[sa.Row[Any]], int]]:
    """Its rows with their bytes. They are asked for by key, so a result never holds many."""
    key = sa.tuple_(*table.primary_key)
    is_wide = table in (chunks, schema.long_records, functions)
    query = (
        sa.select(table)
        .order_by(*table.primary_key)
        .limit(_WIDE_BATCH_ROWS if is_wide else _BATCH_ROWS)
    )
    if table is chunks:  # Not those of an upload that a crash cut short.
        query = query.where(sa.exists().where(contents.c.id == chunks.c.content))
    rest = query
    while rows := list(connection.execute(rest)):
        yield rows, sum(len(value) for row in rows for value in row if type(value) is bytes)
        last = (sa.literal(rows[-1]._mapping[column], column.type) for column in table.primary_key)
        rest = query.where(key > sa.tuple_(*last))


def _digest(connection: sa.Connection, table: sa.Table) -> tuple[int, int]:
    """A sum over the rows, since the two databases may sort text differently. And their bytes."""
    total = total_size = 0
    for rows, size in _batches(connection, table):
        for row in rows:
            fields = [hashlib.sha256(x).digest() if type(x) is bytes else x for x in row]
            total += int.from_bytes(hashlib.sha256(repr(fields).encode()).digest())
        total_size += size
    return total, total_size
