"""Writes to a store that other replicas write to at the same time."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tensord_server.store import fencing
from tensord_server.store.changes import CHUNK_BYTES, Commit, ConflictError, Content, Log
from tensord_server.store.postgres import EVICT_STALLED
from tensord_server.store.schema import chunks, contents, heads, loose, name_key, sessions
from tensord_server.store.writer import Writer, batches

# An upload that has stood still for this long is taken for dead.
_UPLOAD_TIME = timedelta(minutes=10)
_CHUNKS_A_SWEEP = 32
_SESSIONS_A_SWEEP = 200
_FUNCTIONS_LOCK = int.from_bytes(b"publish")
_NOW = sa.func.now()


class SharedWriter(Writer):
    def __init__(self, engine: sa.Engine) -> None:
        super().__init__(engine)
        self.replica = secrets.randbits(63)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """On a connection from the pool, which replaces those that have broken."""
        self._connect()
        # The pool rolls back what was not committed.
        with self.connection:
            self.connection.exec_driver_sql("BEGIN")
            yield
            self.connection.exec_driver_sql("COMMIT")

    def commit_current(self, groups: Sequence[Sequence[Commit]]) -> set[str]:
        """Writes the commits of each log that is up to date, and returns those sessions."""
        with self._transaction():
            old = [commits for commits in groups if commits[0].base]
            self._cursor.execute(*fencing.swap(old, self.replica, add_records=False))
            sessions = {session for (session,) in self._cursor.fetchall()}
            sessions |= {c[0].log.session for c in groups if not c[0].base and self._claim(c)}
            self._apply_all([c for cs in groups if cs[0].log.session in sessions for c in cs])
        return sessions

    def _claim(self, commits: Sequence[Commit]) -> bool:
        """For a session that is to be created or deleted."""
        log, description = commits[0].log, commits[0].description
        statement: sa.Insert | sa.Delete = heads.delete().filter_by(session=log.session)
        if description is not None:
            name = name_key(description.tenant, description.name)
            row = log.session, name, fencing.last_version(commits), log.writer
            statement = insert(heads).values(row).on_conflict_do_nothing()
        return self._execute(statement.returning(heads.c.session)).first() is not None

    def has_landed(self, commits: Sequence[Commit]) -> bool:
        """Whether the store shows that an earlier try wrote these commits of one log."""
        log = commits[0].log
        query = sa.select(heads.c.version, heads.c.writer).filter_by(session=log.session)
        with self._transaction():
            head = self._execute(query).first()
        if commits[0].deletes_session:
            return head is None
        return head is not None and tuple(head) == (fencing.last_version(commits), log.writer)

    def take_turn(self, session: str, seconds: float) -> float:
        """Keeps other replicas from writing for a while. Or returns how long another still does."""
        left = sa.extract("epoch", sa.func.greatest(heads.c.turn_ends, _NOW) - _NOW)
        others = sa.select(left).where(heads.c.session == session, heads.c.turn_of != self.replica)
        ours = heads.update().values(turn_of=self.replica, turn_ends=_NOW + timedelta(0, seconds))
        with self._transaction():
            if not (wait := self._execute(others.with_for_update()).scalar()):
                self._execute(ours.filter_by(session=session))
        return float(wait or 0)

    def evict_stalled(self) -> None:
        with self._transaction():
            self.connection.exec_driver_sql(EVICT_STALLED)

    def set_function(self, tenant: str, name: str, data: bytes | None) -> None:
        with self._transaction():
            self._execute(sa.select(sa.func.pg_advisory_xact_lock(_FUNCTIONS_LOCK)))
            self._set_function(tenant, name, data)

    # Contents. Whoever holds one anew locks it against deletion, and whoever may delete one locks
    # it before looking for its users.

    def _lock(self, ids: Sequence[int], *, to_delete: bool) -> set[int]:
        query = sa.select(contents.c.id).order_by(contents.c.id)
        query = query.with_for_update(read=not to_delete, key_share=not to_delete)
        parts = (query.where(contents.c.id.in_(part)) for part in batches(sorted(ids)))
        return {id_ for part in parts for id_ in self._execute(part).scalars()}

    def _stored(self, candidates: list[Content]) -> set[int]:
        stored = self._lock([content.id for content in candidates], to_delete=False)
        if freed := [content for content in candidates if content.id not in stored]:
            for content in freed:
                assert content.on_freed is not None
                content.on_freed()
            raise ConflictError("a value that it shares has just left the store; try again")
        return stored

    def _unused(self, candidates: Sequence[int]) -> dict[int, int | None]:
        locked: set[int] = set()
        wanted = set(candidates)
        while True:
            self._lock(list(wanted - locked), to_delete=True)
            locked |= wanted
            unused = super()._unused(candidates)
            if (wanted := set(unused)) <= locked:
                return unused

    def _drop(self, ids: Sequence[int]) -> None:
        """Leaves a large content's chunks to `sweep`, so that the commit stays short."""
        for part in batches(ids):
            dropped = contents.delete().where(contents.c.id.in_(part))
            sizes = self._execute(dropped.returning(contents.c.id, contents.c.size)).all()
            if small := [id_ for id_, size in sizes if size <= CHUNK_BYTES]:
                self._execute(chunks.delete().where(chunks.c.content.in_(small)))
            if large := [{"content": id_} for id_, size in sizes if size > CHUNK_BYTES]:
                self._execute(loose.insert(), large)

    # Uploads

    def to_stage(self, held: list[Content]) -> list[Content]:
        return [content for content in held if not content.may_exist]

    def stage(self, content: Content, start: int, stop: int) -> None:
        with self._transaction():
            if start == 0:
                self._execute(loose.insert().values(content=content.id, uploaded=_NOW))
            self._go_on(loose.update().values(uploaded=_NOW), content)
            self._add_chunks(content, start, stop)

    def _add(self, content: Content) -> None:
        if content.is_staged:
            self._go_on(loose.delete(), content)
        super()._add(content)

    def _go_on(self, statement: sa.Update | sa.Delete, content: Content) -> None:
        is_alive = loose.c.content == content.id, loose.c.uploaded.is_not(None)
        if not self._execute(statement.where(*is_alive)).rowcount:
            raise ConflictError("the upload stood still for too long; try again")

    def unstage(self, ids: Sequence[int]) -> None:
        with self._transaction():
            for part in batches(ids):
                self._execute(loose.update().where(loose.c.content.in_(part)).values(uploaded=None))

    def sweep(self) -> bool:
        """Deletes some chunks of a freed content or a dead upload. Returns whether it found one."""
        is_dead = loose.c.uploaded.is_(None) | (loose.c.uploaded < _NOW - _UPLOAD_TIME)
        dead = sa.select(loose.c.content).where(is_dead).limit(1).with_for_update(skip_locked=True)
        with self._transaction():
            if (id_ := self._execute(dead).scalar()) is None:
                return False
            some = sa.select(chunks.c.start).filter_by(content=id_).limit(_CHUNKS_A_SWEEP)
            dropped = chunks.delete().filter_by(content=id_).where(chunks.c.start.in_(some))
            is_last = self._execute(dropped).rowcount < _CHUNKS_A_SWEEP
            rest = loose.delete() if is_last else loose.update().values(uploaded=None)
            self._execute(rest.where(loose.c.content == id_))
        return True

    # Expiry. A session that is locked is being written, which renews it too.

    def renew(self, ids: Sequence[str]) -> None:
        with self._transaction():
            for part in batches(ids):
                free = sa.select(heads.c.session).where(heads.c.session.in_(part))
                free = free.with_for_update(skip_locked=True)
                self._execute(heads.update().where(heads.c.session.in_(free)).values(used=_NOW))

    def expire(self, grace: float) -> list[tuple[str, str]]:
        """Deletes some that are `grace` seconds past their ttl. Returns their tenants and ids."""
        is_over = sa.extract("epoch", _NOW - heads.c.used) > sessions.c.ttl + grace
        query = (
            sa.select(sessions.c.id, sessions.c.tenant)
            .join(heads, heads.c.session == sessions.c.id)
            .where(sessions.c.ttl.is_not(None), is_over)
            .limit(_SESSIONS_A_SWEEP)
            .with_for_update(skip_locked=True)
        )
        with self._transaction():
            ends = [Commit(Log(*row), deletes_session=True) for row in self._execute(query)]
            self._apply_all([commit for commit in ends if self._claim([commit])])
        return [(commit.log.tenant, commit.log.session) for commit in ends]
