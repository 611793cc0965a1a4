"""Any file of results, as records."""

from pathlib import Path

from truetune.model.record import Record
from truetune.store import Store


def read_records(path: Path) -> list[Record]:
    """Return the jobs in a file, the most recently tuned first. The file is never changed."""
    with Store(path, read_only=True) as store:
        return [job.record() for job in store.jobs()]
