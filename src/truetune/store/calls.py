"""The calls of a decorated kernel that a stored pick was checked on. A new process need not check those again."""

from pathlib import Path

from truetune.core.config import Config
from truetune.core.record import Record
from truetune.store.database import Database
from truetune.store.store import StoredJob


def note_call(path: Path, call: str, job: str, config: Config) -> None:
    """Note that the job with this key has a pick which passed its check on a call."""
    database = Database(path, read_only=False)
    try:
        with database.transaction() as sql:
            sql.execute("REPLACE INTO calls VALUES (?, ?, ?)", (call, job, config.key))
    finally:
        database.close()


def checked_on(path: Path, call: str) -> Record | None:
    """Return the job whose present pick was checked on a call."""
    database = Database(path, read_only=True)
    try:
        with database.transaction(write=False) as sql:
            query = "SELECT id, config FROM calls JOIN jobs ON jobs.key = job WHERE calls.key = ?"
            if not (found := sql.execute(query, [call]).fetchone()):
                return None
            record = StoredJob(database, found[0]).record()
    finally:
        database.close()
    best = record.pick.best if record.pick else None
    return record if best is not None and best.key == found[1] else None
