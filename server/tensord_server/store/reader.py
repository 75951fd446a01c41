"""Every read of the store, with its checksums checked. The calls block, and any may run at once."""

import contextlib
from collections.abc import Callable, Iterator

import sqlalchemy as sa

from tensord.ir.dtypes import HostArray
from tensord.ir.errors import DataLossError, Error
from tensord.wire.framing import allocate
from tensord_server.store.changes import CHUNK_BYTES, Description, LogRecord, Totals
from tensord_server.store.checksums import checksum
from tensord_server.store.schema import (
    chunks,
    contents,
    functions,
    heads,
    long_records,
    name_key,
    records,
    sessions,
)

# A driver may hold all of a result in memory, so a content is asked for this much at a time.
_PAGE_BYTES = 8 * CHUNK_BYTES
_CHUNKS = (
    sa.select(chunks.c.start, chunks.c.checksum, chunks.c.data)
    .where(chunks.c.content == sa.bindparam("id"))
    .where(chunks.c.start >= sa.bindparam("start"), chunks.c.start < sa.bindparam("stop"))
    .order_by(chunks.c.start)
)


def _latest(column: sa.Column[int], session: object) -> sa.ScalarSelect[int]:
    newest_first = sa.select(column).order_by(records.c.version.desc())
    return newest_first.where(records.c.session == session).limit(1).scalar_subquery()


_TOTALS = records.c.variables, records.c.variable_bytes


class Reader:
    def __init__(
        self,
        connect: Callable[[], contextlib.AbstractContextManager[sa.Connection]],
        translate: Callable[[Exception], Error],
    ) -> None:
        self._open, self._translate = connect, translate

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sa.Connection]:
        try:
            with self._open() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._translate(error) from None

    def sessions(self) -> list[Description]:
        with self._connect() as connection:
            rows = connection.execute(sa.select(sessions).order_by(sessions.c.created))
            return [Description(*row) for row in rows]

    def session(self, tenant: str, reference: str) -> Description | None:
        """The one with this id or name, in a shared store."""
        named = sa.select(heads.c.session).where(heads.c.name == name_key(tenant, reference))
        is_it = (sessions.c.id == reference) | (sessions.c.id == named.scalar_subquery())
        query = sa.select(sessions).where(is_it, sessions.c.tenant == tenant)
        with self._connect() as connection:
            row = connection.execute(query.order_by(sessions.c.id != reference)).first()
        return None if row is None else Description(*row)

    def listing(self, tenant: str) -> list[tuple[Description, Totals]]:
        totals = (_latest(column, sessions.c.id) for column in _TOTALS)
        query = sa.select(sessions, *totals).where(sessions.c.tenant == tenant)
        with self._connect() as connection:
            return [
                (Description(*row), Totals(variables or 0, size or 0))
                for *row, variables, size in connection.execute(query)
            ]

    def function_checksums(self, tenant: str) -> dict[str, int]:
        query = sa.select(functions.c.name, functions.c.checksum).filter_by(tenant=tenant)
        with self._connect() as connection:
            return dict(connection.execute(query).tuples().all())

    def functions(self, **only: str) -> dict[tuple[str, str], tuple[int, bytes | None]]:
        """By tenant and name: its checksum, and its data unless that is damaged."""
        query = sa.select(functions).filter_by(**only)
        with self._connect() as connection:
            return {
                (tenant, name): (check, data if _is_sound(data, check, tenant, name) else None)
                for tenant, name, check, data in connection.execute(query)
            }

    def last_content_id(self) -> int:
        with self._connect() as connection:
            return connection.execute(sa.select(sa.func.max(contents.c.id))).scalar() or 0

    def totals(self, ids: list[str]) -> list[Totals]:
        """Zeros for a session that is unreadable."""
        latest = sa.select(*(_latest(column, sa.bindparam("id")) for column in _TOTALS))
        found = []
        with self._connect() as connection:
            for id_ in ids:
                row = None
                with contextlib.suppress(sa.exc.DatabaseError):
                    row = connection.execute(latest, {"id": id_}).first()
                found.append(Totals(row[0] or 0, row[1] or 0) if row else Totals(0, 0))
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
        # A union drops repeats, so even a damaged chain ends.
        chain = head.union(sa.select(base).where(base.c.id == head.c.base))
        with self._connect() as connection:
            by_base = {link.base: link for link in connection.execute(sa.select(chain))}
            if None not in by_base:
                raise DataLossError("a part of it is missing")
            link = by_base.pop(None, None)
            while link is not None:
                yield _read(connection, link.id, link.size)
                link = by_base.pop(link.id, None)


def _is_sound(data: object, check: int, *key: object) -> bool:
    return type(data) is bytes and check == checksum(data, *key)


def _read(connection: sa.Connection, id_: int, size: int) -> HostArray:
    try:
        array = allocate(size)
    except (MemoryError, TypeError, ValueError):
        raise DataLossError("its size is wrong") from None
    filled = 0
    for page in range(0, size, _PAGE_BYTES):
        wanted = {"id": id_, "start": page, "stop": page + _PAGE_BYTES}
        for start, check, data in connection.execute(_CHUNKS, wanted):
            is_sound = _is_sound(data, check, id_, start)
            if not is_sound or start != filled or start + len(data) > size:
                raise DataLossError("a checksum is wrong")
            filled += len(data)
            array.data[start:filled] = data
        if filled < min(size, page + _PAGE_BYTES):
            break
    if filled != size:
        raise DataLossError("a part of it is missing")
    return array
