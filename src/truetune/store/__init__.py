"""One SQLite file of jobs, trials, samples and picks."""

from truetune.store.store import Store, StoredJob

__all__ = ["Store", "StoredJob"]
