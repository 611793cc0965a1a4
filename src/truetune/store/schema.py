"""The file's format, and the steps from each version to the next."""

import sqlite3
from collections.abc import Callable

from truetune.core.errors import InputError
from truetune.store.migration import to_format_4

APPLICATION_ID = int.from_bytes(b"ttun", "big")

# Step n takes a file from version n to n + 1. A released step never changes.
_STEPS: list[list[str] | Callable[[sqlite3.Connection], None]] = [
    [
        """CREATE TABLE jobs (
            id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, name TEXT NOT NULL, used REAL NOT NULL,
            info TEXT NOT NULL, baseline TEXT)""",
        "CREATE INDEX jobs_by_name ON jobs (name, used)",
        """CREATE TABLE trials (
            job INTEGER NOT NULL REFERENCES jobs, config TEXT NOT NULL, position INTEGER NOT NULL,
            status TEXT NOT NULL, detail TEXT NOT NULL, variant TEXT NOT NULL, signature TEXT NOT NULL,
            usage TEXT NOT NULL, limit_s REAL, elapsed_s REAL NOT NULL, PRIMARY KEY (job, config)) WITHOUT ROWID""",
        """CREATE TABLE rounds (
            id INTEGER PRIMARY KEY, job INTEGER NOT NULL REFERENCES jobs, workload TEXT NOT NULL,
            device TEXT NOT NULL, anchor TEXT NOT NULL, confirms INTEGER NOT NULL, samples TEXT NOT NULL)""",
        "CREATE INDEX rounds_by_job ON rounds (job)",
        "CREATE TABLE picks (job INTEGER PRIMARY KEY REFERENCES jobs, pick TEXT NOT NULL)",
        """CREATE TABLE starts (
            job INTEGER NOT NULL REFERENCES jobs, config TEXT NOT NULL, unfinished INTEGER NOT NULL,
            PRIMARY KEY (job, config)) WITHOUT ROWID""",
    ],
    [
        "ALTER TABLE rounds ADD COLUMN metric TEXT NOT NULL DEFAULT 'seconds'",
        "ALTER TABLE trials ADD COLUMN stale INTEGER NOT NULL DEFAULT 0",
    ],
    [
        "ALTER TABLE trials ADD COLUMN failures TEXT NOT NULL DEFAULT '{}'",
        "ALTER TABLE trials ADD COLUMN metrics TEXT NOT NULL DEFAULT '{}'",
        "CREATE TABLE calls (key TEXT PRIMARY KEY, job TEXT NOT NULL, config TEXT NOT NULL) WITHOUT ROWID",
    ],
    to_format_4,
]
VERSION = len(_STEPS)


def version_of(connection: sqlite3.Connection, place: str) -> int:
    """Return the file's format version, 0 if it is empty. Refuses a file that this release must not touch."""
    owner, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != APPLICATION_ID and (owner or version or tables):
        raise InputError(f"{place} is another program's database, not a truetune store. Choose another file.")
    if version > VERSION:
        raise InputError(
            f"{place} was written by a newer truetune (format {version}; this one reads up to {VERSION}). "
            "Upgrade truetune, or choose another file."
        )
    return int(version)


def upgrade(connection: sqlite3.Connection, place: str) -> None:
    """Bring the file to the current version. The caller holds a write transaction."""
    for step in _STEPS[version_of(connection, place) :]:
        if callable(step):
            step(connection)
        else:
            for statement in step:
                connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {VERSION}")
