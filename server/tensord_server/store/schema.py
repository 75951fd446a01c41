"""The tables. A change to them, or to what a record means, needs a new version and a migration.

A session is a log of records. Small tensors are inside the records, so a small step is one insert.
A larger tensor is a content: immutable, cut into chunks, and shared by every session that holds it.
A content with a base is a patch to that base.
"""

from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, MetaData, Table, Text

FORMAT_VERSION = 1

# In SQLite, only this spelling makes a primary key the row's own id.
_Id = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

format_ = Table("format", metadata, Column("version", Integer, nullable=False))

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("parent", Text, nullable=False),
    Column("ttl", Double),
    Column("compile", Text, nullable=False),
    Column("created", Double, nullable=False),
)

# The key makes each insert a compare-and-swap of the session's version.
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
    Column("tenant", Text, primary_key=True),
    Column("name", Text, primary_key=True),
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
