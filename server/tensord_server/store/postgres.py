"""What is particular to PostgreSQL: its connections, its settings and its errors."""

import contextlib
import logging
import time
from collections.abc import Generator, Iterator
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict

from tensord.ir.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)
from tensord_server.store import schema
from tensord_server.store.writer import check_format

# A database that says nothing for this long is given up. TCP alone would wait for ever on one
# whose machine is up.
SILENCE_SECONDS = 10
# After a try to connect has timed out, others fail at once for this long rather than wait in line.
_REST_SECONDS = 0.2
_DEFAULTS = {"connect_timeout": "3", "target_session_attrs": "read-write"}
_SETTINGS = """
SELECT set_config(name, value, false) FROM (VALUES
    ('search_path', 'tensord'),
    ('default_transaction_isolation', 'read committed'),
    ('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on')),
    ('lock_timeout', '1s'),
    ('idle_in_transaction_session_timeout', '10min'),
    -- A prepared statement keeps its plan, which was perhaps made while the tables were empty.
    ('enable_seqscan', 'off'),
    ('jit', 'off')
) AS settings (name, value)
"""
# A replica that is paused or cut off inside a transaction keeps its locks. A timeout for idle
# transactions would miss one that stopped halfway through sending a statement.
EVICT_STALLED = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE application_name = 'tensord' AND datname = current_database() AND usename = current_user
    AND backend_xid IS NOT NULL AND wait_event_type = 'Client'
    AND state_change < now() - interval '0.9 s'
"""
_SETUP_LOCK = int.from_bytes(b"tensord")

_log = logging.getLogger(__name__)


class UnreachableError(psycopg.OperationalError):
    """No connection could be made, so nothing was sent."""


def _impatient(
    steps: Generator[Any, Any, Any], connection: "psycopg.BaseConnection[Any]"
) -> Generator[Any, Any, Any]:
    """Counts psycopg's wake-ups rather than the time, since this process may have been paused."""
    silences = 0
    try:
        wanted = next(steps)
        while silences < SILENCE_SECONDS:
            ready = yield wanted
            silences = 0 if ready else silences + 1
            wanted = steps.send(ready)
    except StopIteration as stop:
        return stop.value
    connection.pgconn.finish()
    raise psycopg.OperationalError(f"no answer for {SILENCE_SECONDS} s")


class _Connection(psycopg.Connection[Any]):
    def wait(self, gen: Any, *_: Any, **__: Any) -> Any:
        return super().wait(_impatient(gen, self), interval=1)


class AsyncConnection(psycopg.AsyncConnection[Any]):
    async def wait(self, gen: Any, *_: Any, **__: Any) -> Any:
        return await super().wait(_impatient(gen, self), interval=1)


class _BinaryCursor(psycopg.Cursor[Any]):
    """Else tensors would come back in hexadecimal."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.format = psycopg.pq.Format.BINARY


class Database:
    def __init__(self, url: str) -> None:
        self._options: dict[str, Any] = {**_DEFAULTS, **_parse(url)}
        self._options |= {"application_name": "tensord", "client_encoding": "utf8"}
        self._rest_ends = 0.0
        self._logged_at = 0.0
        # It begins no transaction by itself, as with SQLite.
        self.engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            isolation_level="AUTOCOMMIT",
            paramstyle="format",
            pool_pre_ping=True,
            pool_size=6,
            hide_parameters=True,
            use_native_hstore=False,
        )
        sa.event.listen(self.engine, "checkout", self._note_answer)

    def _note_answer(self, *_: object) -> None:
        self._rest_ends = 0.0

    def _connect(self) -> _Connection:
        with self._connecting():
            connection = _Connection.connect(autocommit=True, **self._options)
            connection.cursor_factory = _BinaryCursor
            connection.execute(_SETTINGS)
        return connection

    async def connect_async(self) -> AsyncConnection:
        with self._connecting():
            connection = await AsyncConnection.connect(autocommit=True, **self._options)
            await connection.execute(f"{_SETTINGS}; SET plan_cache_mode = force_generic_plan")
        return connection

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        if time.monotonic() < self._rest_ends:
            raise UnreachableError("a try to connect has just timed out")
        try:
            yield
        except psycopg.Error as error:
            if isinstance(error, psycopg.errors.ConnectionTimeout):
                self._rest_ends = time.monotonic() + _REST_SECONDS
            raise UnreachableError(str(error)) from None

    def set_up(self) -> None:
        """Makes the tables if need be. Any number of replicas may do so at once."""
        with self.engine.connect() as connection:
            run = connection.exec_driver_sql
            run("BEGIN")
            run("SET LOCAL lock_timeout = 0")
            run(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
            # Asked first, so that a role which was given the schema needs no right to make one.
            if not run("SELECT count(*) FROM pg_namespace WHERE nspname = 'tensord'").scalar():
                run("CREATE SCHEMA tensord")
            is_new = not sa.inspect(connection).has_table(schema.format_.name)
            check_format(connection, schema.metadata, schema.shared)
            if is_new:  # Tensors seldom compress, and the attempt is slow.
                run("ALTER TABLE chunks ALTER data SET STORAGE EXTERNAL")
            run("COMMIT")

    def translate(self, error: Exception) -> Error:
        """The driver's message names the host and the user, so only the log gets it."""
        if isinstance(error, Error):
            return error
        cause = cause_of(error)
        if time.monotonic() > self._logged_at + 1:
            self._logged_at = time.monotonic()
            _log.error("the database failed: %s", explain(error))
        if isinstance(cause, psycopg.errors.DiskFull):
            return ResourceExhaustedError("the database's disk is full, so nothing was written")
        if isinstance(cause, psycopg.errors.DataCorrupted | psycopg.errors.IndexCorrupted):
            return DataLossError("the database is damaged")
        return UnavailableError(
            f"the database of named sessions is unavailable ({type(cause).__name__})"
        )


def cause_of(error: Exception) -> BaseException:
    return getattr(error, "orig", None) or error


def explain(error: Exception) -> str:
    """For the operator. The later lines of a message can quote a row."""
    return str(cause_of(error)).partition("\n")[0]


def _parse(url: str) -> dict[str, Any]:
    """No message here or later may quote a part of the URL that could be its password."""
    with contextlib.suppress(psycopg.Error, UnicodeError):
        if url.startswith(("postgresql://", "postgres://")):
            options = conninfo_to_dict(url)
            ports = str(options.get("port", "")).replace(",", "") or "0"
            if ports.isdigit() and "@" not in f"{options.get('host')}{options.get('dbname')}":
                return options
    raise InvalidArgumentError(
        "the store's URL must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any of @ / ? % in the password percent-encoded"
    )
