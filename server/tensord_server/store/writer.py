"""Every write to the store. The calls block, and only one may run at a time."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from tensord.ir.errors import FailedPreconditionError
from tensord_server.store import schema
from tensord_server.store.changes import CHUNK_BYTES, Commit, Content, LogRecord
from tensord_server.store.checksums import checksum
from tensord_server.store.schema import (
    chunks,
    contents,
    functions,
    holds,
    long_records,
    records,
    sessions,
)

T = TypeVar("T")

# Well below any database's limit on a statement's parameters.
_IDS_A_STATEMENT = 500


def _unused_contents() -> sa.Executable:
    """Those of `ids` that nothing uses, and the chains of bases that only they use."""

    def is_unused(content: Any, except_by: Any) -> Any:
        patch = contents.alias()
        is_held = sa.exists().where(holds.c.content == content.c.id)
        return ~is_held & ~sa.exists().where(patch.c.base == content.c.id, patch.c.id != except_by)

    is_asked = contents.c.id.in_(sa.bindparam("ids", expanding=True))
    heads = sa.select(contents.c.id, contents.c.base).where(is_asked, is_unused(contents, 0))
    unused, base = heads.cte(recursive=True), contents.alias()
    bases = sa.select(base.c.id, base.c.base).where(
        base.c.id == unused.c.base, is_unused(base, unused.c.id)
    )
    return sa.select(unused.union_all(bases))


_UNUSED = _unused_contents()
_EXISTING = sa.select(contents.c.id).where(contents.c.id.in_(sa.bindparam("ids", expanding=True)))
_ADD_CHUNK, _ADD_CONTENT, _ADD_HOLD = chunks.insert(), contents.insert(), holds.insert()
_ADD_LONG_RECORD = long_records.insert()
_DROP_CHUNKS = chunks.delete().where(chunks.c.content == sa.bindparam("id"))
_DROP_CONTENT = contents.delete().where(contents.c.id == sa.bindparam("id"))
_DROP_HOLD = holds.delete().where(
    holds.c.session == sa.bindparam("session"), holds.c.content == sa.bindparam("id")
)


def check_format(connection: sa.Connection, *new: sa.MetaData) -> None:
    """Refuses a store that this release cannot read. An empty one first gets the `new` tables."""
    if not sa.inspect(connection).has_table(schema.format_.name):
        for tables in new:
            tables.create_all(connection)
        connection.execute(schema.format_.insert().values(version=schema.FORMAT_VERSION))
    version = connection.execute(sa.select(schema.format_.c.version)).scalar()
    if version != schema.FORMAT_VERSION:
        raise FailedPreconditionError(
            f"the store has format {version}, but this tensord reads format "
            f"{schema.FORMAT_VERSION}; run a newer release"
        )


def record_row(session: str, record: LogRecord) -> tuple[Any, ...]:
    version, variables, variable_bytes, is_full, data = record
    check = checksum(data, session, version, is_full)
    inline = None if record.is_long else data
    return session, version, variables, variable_bytes, int(is_full), check, inline


class Writer:
    """As it stands, it takes itself for the store's only writer."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        # The usual commit is this statement alone, so it skips SQLAlchemy's work for each call.
        self._add_record = str(records.insert().compile(engine))

    def open(self) -> None:
        self._connect()
        with self._transaction():
            check_format(self.connection, schema.metadata)
        # A crash may have cut an upload short.
        orphans = sa.select(chunks.c.content).except_(sa.select(contents.c.id))
        with contextlib.suppress(sa.exc.DBAPIError):  # A full or damaged store must still open.
            self.unstage(self._execute(orphans).scalars().all())

    def _connect(self) -> None:
        self.connection = self._engine.connect()
        self._execute = self.connection.execute
        self._cursor = self.connection.connection.cursor()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._cursor.execute("BEGIN")
        try:
            yield
            self._cursor.execute("COMMIT")
        except BaseException:
            self.connection.connection.rollback()
            raise

    def commit(self, commits: Sequence[Commit]) -> bool:
        """Writes all or none. Returns whether that may have freed much space."""
        if len(commits) == 1 and commits[0].is_plain:
            self._append(commits[0].log.session, commits[0].record)
            return False
        with self._transaction():
            return self._apply_all(commits)

    def _apply_all(self, commits: Sequence[Commit]) -> bool:
        released = [id_ for commit in commits for id_ in self._apply(commit)]
        return self._collect(released) or any(c.record and c.record.is_long for c in commits)

    def _apply(self, commit: Commit) -> Sequence[int]:
        session = commit.log.session
        if commit.deletes_session:
            self._execute(sessions.delete().where(sessions.c.id == session))
            for table in (records, long_records):
                self._execute(table.delete().where(table.c.session == session))
            dropped = holds.delete().where(holds.c.session == session).returning(holds.c.content)
            return self._execute(dropped).scalars().all()
        if commit.description is not None:
            self._execute(sessions.delete().where(sessions.c.id == session))
            self._execute(sessions.insert(), commit.description._asdict())
        self._append(session, commit.record)
        if commit.held:
            stored = self._stored([content for content in commit.held if content.may_exist])
            for content in commit.held:
                if content.id not in stored:
                    self._add(content)
            self._execute(_ADD_HOLD, [{"session": session, "content": c.id} for c in commit.held])
        if commit.released:
            self._execute(_DROP_HOLD, [{"session": session, "id": id_} for id_ in commit.released])
        return commit.released

    def _append(self, session: str, record: LogRecord | None) -> None:
        if record is None:
            return
        version, _, _, is_full, data = record
        self._cursor.execute(self._add_record, record_row(session, record))
        if record.is_long:
            self._execute(_ADD_LONG_RECORD, {"session": session, "version": version, "data": data})
        if is_full and version > 1:
            for table in (records, long_records):
                older = table.c.session == session, table.c.version < version
                self._execute(table.delete().where(*older))

    def _stored(self, candidates: list[Content]) -> set[int]:
        return self._existing(content.id for content in candidates)

    def _add(self, content: Content) -> None:
        size = len(content.data())
        if not content.is_staged:
            if content.may_exist:
                self._execute(_DROP_CHUNKS, {"id": content.id})
            self._add_chunks(content, 0, size)
        self._execute(_ADD_CONTENT, {"id": content.id, "base": content.base, "size": size})

    def _add_chunks(self, content: Content, start: int, stop: int) -> None:
        data = content.data()
        for offset in range(start, min(stop, len(data)), CHUNK_BYTES):
            chunk = data[offset : offset + CHUNK_BYTES].data
            check = checksum(chunk, content.id, offset)
            row = {"content": content.id, "start": offset, "checksum": check, "data": chunk}
            self._execute(_ADD_CHUNK, row)

    def _collect(self, candidates: Sequence[int]) -> bool:
        has_freed = False
        while candidates:
            if unused := self._unused(candidates):
                has_freed = True
                self._drop(list(unused))
            # Two patches that went together may have been the last users of one base.
            candidates = [base for base in unused.values() if base and base not in unused]
        return has_freed

    def _unused(self, candidates: Sequence[int]) -> dict[int, int | None]:
        """Each with its base."""
        return {
            id_: base
            for ids in batches(candidates)
            for id_, base in self._execute(_UNUSED, {"ids": ids})
        }

    def _drop(self, ids: Sequence[int]) -> None:
        for statement in (_DROP_CHUNKS, _DROP_CONTENT):
            self._execute(statement, [{"id": id_} for id_ in ids])

    def set_function(self, tenant: str, name: str, data: bytes | None) -> None:
        with self._transaction():
            self._set_function(tenant, name, data)

    def _set_function(self, tenant: str, name: str, data: bytes | None) -> None:
        self._execute(functions.delete().filter_by(tenant=tenant, name=name))
        if data is not None:
            check = checksum(data, tenant, name)
            self._execute(functions.insert().values((tenant, name, check, data)))

    def _existing(self, ids: Iterable[int]) -> set[int]:
        parts = batches(list(ids))
        return {id_ for ids in parts for id_ in self._execute(_EXISTING, {"ids": ids}).scalars()}

    def to_stage(self, held: list[Content]) -> list[Content]:
        stored = self._existing(content.id for content in held if content.may_exist)
        return [content for content in held if content.id not in stored]

    def stage(self, content: Content, start: int, stop: int) -> None:
        """Commits some chunks of a content ahead of the commit that adds it."""
        with self._transaction():
            if start == 0:
                self._execute(_DROP_CHUNKS, {"id": content.id})
            self._add_chunks(content, start, stop)

    def unstage(self, ids: Sequence[int]) -> None:
        for id_ in set(ids) - self._existing(ids):
            self._execute(_DROP_CHUNKS, {"id": id_})

    def close(self) -> None:
        self.connection.close()


def batches(ids: Sequence[T]) -> Iterator[Sequence[T]]:
    return (ids[i : i + _IDS_A_STATEMENT] for i in range(0, len(ids), _IDS_A_STATEMENT))
