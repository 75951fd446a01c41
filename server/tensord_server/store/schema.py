"""The tables. A change to them, or to what a record means, needs a new version and a migration.

A session is a log of records. Small tensors are inside the records, so a small step is one insert.
A larger tensor is a content: immutable, cut into chunks, and shared by every session that holds it.
A content with a base is a patch to that base.
"""

import hashlib

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Sequence,
    Table,
    Text,
    TypeDecorator,
    func,
)

FORMAT_VERSION = 1


class _Escaped(TypeDecorator[str]):
    """As ASCII, since PostgreSQL's text cannot hold NUL, or in some encodings much else."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode("unicode_escape").decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode().decode("unicode_escape")


_Name = Text().with_variant(_Escaped(), "postgresql")
# In SQLite, only this spelling makes a primary key the row's own id.
_Id = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

format_ = Table("format", metadata, Column("version", Integer, nullable=False))

sessions = Table(
    "sessions",
    metadata,
    Column("id", _Name, primary_key=True),
    Column("tenant", _Name, nullable=False),
    Column("name", _Name, nullable=False),
    Column("parent", _Name, nullable=False),
    Column("ttl", Double),
    Column("compile", Text, nullable=False),
    Column("created", Double, nullable=False),
    Index("ix_sessions_tenant", "tenant").ddl_if(dialect="postgresql"),
    Index("ix_sessions_ttl", "ttl").ddl_if(dialect="postgresql"),
)

records = Table(
    "records",
    metadata,
    Column("session", Text, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    # The session's totals after this record, so that listing it needs no load.
    Column("variables", BigInteger, nullable=False),
    Column("variable_bytes", BigInteger, nullable=False),
    # 1 if it holds the whole state, as the first of a log must.
    Column("is_full", Integer, nullable=False),
    Column("checksum", BigInteger, nullable=False),
    # NULL if it is in `long_records`.
    Column("data", LargeBinary),
    # One tree rather than two, so that a small commit writes one page.
    sqlite_with_rowid=False,
)

# To compare a key in `records`, SQLite reads its whole row, so a long one would slow the others.
long_records = Table(
    "long_records",
    metadata,
    Column("session", Text, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)

contents = Table(
    "contents",
    metadata,
    Column("id", _Id, primary_key=True, autoincrement=False),
    Column("base", BigInteger, index=True),
    Column("size", BigInteger, nullable=False),
)

# A large content's chunks are committed ahead of its row in `contents`, a few at a time.
chunks = Table(
    "chunks",
    metadata,
    Column("content", BigInteger, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("checksum", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

# Published functions, each a serialized `tensord.v1.PublishRequest`.
functions = Table(
    "functions",
    metadata,
    Column("tenant", _Name, primary_key=True),
    Column("name", _Name, primary_key=True),
    Column("checksum", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
)

# A content lives while a session holds it or a patch is based on it.
holds = Table(
    "holds",
    metadata,
    Column("session", Text, primary_key=True),
    Column("content", BigInteger, primary_key=True, index=True),
    sqlite_with_rowid=False,
)

# The rest is only in a store that replicas share.
shared = MetaData()

# A commit counts only if it swaps the version here. The key of `records` would not do, since it
# is free again once a log is compacted or deleted.
heads = Table(
    "heads",
    shared,
    Column("session", Text, primary_key=True),
    # From `name_key`.
    Column("name", LargeBinary, nullable=False, unique=True),
    Column("version", BigInteger, nullable=False),
    # The `Log.writer` of that version.
    Column("writer", BigInteger, nullable=False),
    # By the database's clock, the only one that all replicas share.
    Column("used", DateTime(timezone=True), nullable=False, server_default=func.now()),
    # Until then only this replica may write. It is for fairness, and nothing's safety rests on it.
    Column("turn_of", BigInteger, nullable=False, server_default="0"),
    Column("turn_ends", DateTime(timezone=True), nullable=False, server_default="-infinity"),
)

# Contents that have chunks, but no row in `contents`.
loose = Table(
    "loose",
    shared,
    Column("content", BigInteger, primary_key=True, autoincrement=False),
    # When its upload last went on, or NULL if its chunks are to be deleted.
    Column("uploaded", DateTime(timezone=True)),
)

# Each start of a replica takes a block of content ids. They lie above all that SQLite has given.
ID_BLOCK = 1 << 40
id_blocks = Sequence("id_blocks", start=1 << 62, increment=ID_BLOCK, metadata=shared)


def name_key(tenant: str, name: str) -> bytes:
    """A name itself can be too long for an index."""
    return hashlib.sha256(f"{len(tenant)} {tenant}{name}".encode()).digest()
