"""What is particular to SQLite: its settings, its errors, and giving space back."""

import os
import sqlite3
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tensord.ir.errors import DataLossError, Error, ResourceExhaustedError, UnavailableError

_PRAGMAS = (
    # This one works only before the first table is made.
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    # A commit returns only once the disk has it.
    "synchronous = FULL",
    "journal_size_limit = 8388608",
)
_PAGE_BYTES = 4096


def open_engine(path: Path) -> sa.Engine:
    """An engine that begins no transaction by itself, so a lone insert is one call to SQLite."""
    # The log's files inherit this mode.
    os.close(os.open(path, os.O_CREAT, 0o600))
    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", max_overflow=-1)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        is_new = path.stat().st_size == 0
        for pragma in _PRAGMAS[not is_new :]:
            connection.execute(f"PRAGMA {pragma}")

    return engine


def translate(error: Exception) -> Error:
    cause = getattr(error, "orig", error)
    code = getattr(cause, "sqlite_errorcode", 0)
    # A write that fails never reaches the log's commit mark, so the step surely did not apply.
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE):
        return ResourceExhaustedError("the server's disk is full, so nothing was written")
    if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DataLossError(f"the store is damaged: {cause}")
    return UnavailableError(f"the store failed: {type(cause).__name__}: {cause}")


def space(connection: sa.Connection) -> tuple[int, int]:
    """The bytes that the file has free, and in all."""
    free, total = (
        connection.exec_driver_sql(f"PRAGMA {name}").scalar_one() * _PAGE_BYTES
        for name in ("freelist_count", "page_count")
    )
    return free, total


def shrink(connection: sa.Connection, size: int) -> bool:
    """Gives up to this many free bytes back to the file system. Returns whether more are free."""
    driver: Any = connection.connection.driver_connection
    # As a script, since a plain `execute` would free only one page.
    driver.executescript(f"PRAGMA incremental_vacuum({size // _PAGE_BYTES})")
    if space(connection)[0]:
        return True
    _empty_log(connection)
    return False


def _empty_log(connection: sa.Connection) -> None:
    # A reader may be loading a large session. Don't wait for it.
    connection.exec_driver_sql("PRAGMA busy_timeout = 0")
    try:
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
    finally:
        connection.exec_driver_sql("PRAGMA busy_timeout = 5000")
