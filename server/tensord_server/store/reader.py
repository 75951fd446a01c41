"""Every read of the store, with its checksums checked. The calls block, and any may run at once."""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import DataLossError
from tensord.wire.framing import allocate
from tensord_server.store import sqlite
from tensord_server.store.changes import Description, LogRecord
from tensord_server.store.checksums import checksum
from tensord_server.store.schema import chunks, contents, functions, long_records, records, sessions

_CHUNKS = (
    sa.select(chunks.c.start, chunks.c.checksum, chunks.c.data)
    .where(chunks.c.content == sa.bindparam("id"))
    .order_by(chunks.c.start)
)


class Reader:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise sqlite.translate(error) from None

    def sessions(self) -> list[Description]:
        with self._connect() as connection:
            rows = connection.execute(sa.select(sessions).order_by(sessions.c.created))
            return [Description(*row) for row in rows]

    def functions(self) -> dict[tuple[str, str], bytes | None]:
        """By tenant and name. None for one that is damaged."""
        with self._connect() as connection:
            return {
                (tenant, name): data if _is_sound(data, check, tenant, name) else None
                for tenant, name, check, data in connection.execute(sa.select(functions))
            }

    def last_content_id(self) -> int:
        with self._connect() as connection:
            return connection.execute(sa.select(sa.func.max(contents.c.id))).scalar() or 0

    def totals(self, ids: list[str]) -> list[tuple[int, int]]:
        """For each session, its number of variables and their bytes: zeros if it is unreadable."""
        latest = (
            sa.select(records.c.variables, records.c.variable_bytes)
            .where(records.c.session == sa.bindparam("id"))
            .order_by(records.c.version.desc())
            .limit(1)
        )
        found = []
        with self._connect() as connection:
            for id_ in ids:
                row = None
                with contextlib.suppress(sa.exc.DatabaseError):
                    row = connection.execute(latest, {"id": id_}).first()
                found.append((row[0], row[1]) if row else (0, 0))
        return found

    def log(self, session: str) -> list[LogRecord]:
        is_same = sa.and_(
            *(long_records.c[key] == records.c[key] for key in ("session", "version"))
        )
        query: sa.Executable = (
            sa.select(*list(records.c)[:-1], sa.func.coalesce(records.c.data, long_records.c.data))
            .outerjoin(long_records, is_same)
            .where(records.c.session == session)
            .order_by(records.c.version)
        )
        log: list[LogRecord] = []
        with self._connect() as connection:
            for _, version, variables, size, is_full, check, data in connection.execute(query):
                follows = version == log[-1].version + 1 if log else is_full
                if not (follows and _is_sound(data, check, session, version, bool(is_full))):
                    raise DataLossError(f"record {version} of its log is damaged or out of place")
                log.append(LogRecord(version, variables, size, bool(is_full), data))
        if not log:
            raise DataLossError("its log is missing")
        return log

    def content(self, id_: int) -> Iterator[HostArray]:
        """The bytes of a whole tensor, then those of each patch to it in turn."""
        head = sa.select(contents).where(contents.c.id == id_).cte(recursive=True)
        base = contents.alias()
        # A patch is younger than its base, so even a damaged chain ends.
        older = sa.select(base).where(base.c.id == head.c.base, base.c.id < head.c.id)
        chain = head.union_all(older)
        with self._connect() as connection:
            links = connection.execute(sa.select(chain).order_by(chain.c.id)).all()
            if not links or links[0].base is not None:
                raise DataLossError("a part of it is missing")
            for link in links:
                yield _read(connection, link.id, link.size)


def _is_sound(data: object, check: int, *key: object) -> bool:
    return type(data) is bytes and check == checksum(data, *key)


def _read(connection: sa.Connection, id_: int, size: int) -> HostArray:
    try:
        array = allocate(size)
    except (MemoryError, TypeError, ValueError):
        raise DataLossError("its size is wrong") from None
    filled = 0
    for start, check, data in connection.execute(_CHUNKS, {"id": id_}):
        if not _is_sound(data, check, id_, start) or start != filled or start + len(data) > size:
            raise DataLossError("a checksum is wrong")
        filled += len(data)
        array.data[start:filled] = data
    if filled != size:
        raise DataLossError("a part of it is missing")
    return array
