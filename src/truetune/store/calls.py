"""The calls of a decorated kernel that a stored pick was checked on. A new process need not check those again."""

from contextlib import closing
from pathlib import Path

from truetune.core.config import Config
from truetune.core.record import Record
from truetune.store.database import Database
from truetune.store.store import StoredJob


def note_call(path: Path, call: str, job: str, config: Config) -> None:
    """Note that the job with this key has a pick which passed its check on a call."""
    with closing(Database(path, read_only=False)) as database, database.transaction() as sql:
        sql.execute("REPLACE INTO calls VALUES (?, ?, ?)", (call, job, config.key))


def checked_on(path: Path, call: str) -> Record | None:
    """Return the job whose present pick was checked on a call."""
    with closing(Database(path, read_only=True)) as database, database.transaction(write=False) as sql:
        found = sql.execute(
            "SELECT id FROM calls JOIN jobs ON jobs.key = calls.job JOIN picks ON picks.job = id"
            " WHERE calls.key = ? AND best = config",
            [call],
        ).fetchone()
        return StoredJob(database, found[0]).record() if found else None
