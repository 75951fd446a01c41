"""The compare-and-swap that keeps a replica from writing, or answering from, an old state."""

from collections.abc import Sequence
from typing import Any

from tensord_server.store.changes import Commit
from tensord_server.store.writer import record_row

# For each session, it swaps the version and adds the records, or for a read just compares. It
# returns the sessions that were as expected. Being one statement, it takes one round trip, and a
# replica cannot stall while it holds the locks.
_SWAP = """
WITH claims AS (
    SELECT * FROM {claims} AS _ (session, base, version, writer, writes)
), swapped AS (
    UPDATE heads SET version = claims.version, used = now(),
        writer = CASE WHEN claims.version = base THEN heads.writer ELSE claims.writer END
    FROM claims WHERE writes AND heads.session = claims.session AND heads.version = base
        AND (turn_ends < now() OR turn_of = %b::int8)
    RETURNING heads.session
), added AS (
    INSERT INTO records SELECT * FROM {records} AS _ (session)
    WHERE session IN (SELECT session FROM swapped)
)
SELECT session FROM swapped UNION ALL
SELECT session FROM claims JOIN heads USING (session) WHERE NOT writes AND heads.version = base
"""
_COLUMNS = {
    "claims": ("text", "int8", "int8", "int8", "bool"),
    "records": ("text", "int8", "int8", "int8", "int4", "int8", "bytea"),
}


def _statement(rows: str, column: str) -> str:
    return _SWAP.format_map(
        {
            name: rows.format(", ".join(map(column.format, types)))
            for name, types in _COLUMNS.items()
        }
    )


_SWAP_MANY = _statement("unnest({})", "%b::{}[]")
# Arrays cost both sides time that a lone step, whose client is waiting for it, can be spared.
_SWAP_ONE = _statement("(VALUES ({}))", "%b::{}")
_COMPARE_ONE = "SELECT session FROM heads WHERE session = %b::text AND version = %b::int8"


def last_version(commits: Sequence[Commit]) -> int:
    """That of a session after these commits of its log."""
    last = commits[-1]
    return last.record.version if last.record else last.base


def swap(
    groups: Sequence[Sequence[Commit]], replica: int, *, add_records: bool
) -> tuple[str, list[Any]]:
    """The statement and its arguments. Each group has one log's commits."""
    claims, rows = [], []
    for commits in groups:
        log, base, version = commits[0].log, commits[0].base, last_version(commits)
        writes = version != base or any(commit.renews for commit in commits)
        claims.append((log.session, base, version, log.writer, writes))
        if add_records:
            rows += [record_row(log.session, commit.record) for commit in commits if commit.record]
    if len(claims) == 1 and not writes:
        return _COMPARE_ONE, [log.session, base]
    if len(claims) == len(rows) == 1:
        return _SWAP_ONE, [*claims[0], replica, *rows[0]]
    return _SWAP_MANY, [*_columns(claims, "claims"), replica, *_columns(rows, "records")]


def _columns(rows: Sequence[Sequence[Any]], kind: str) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(len(_COLUMNS[kind]))]
