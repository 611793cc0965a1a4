"""Which release's way of hashing a job was stored with."""

from truetune.core.record import JobInfo

KEYS_VERSION = "4"  # raise it when a release hashes differently, so that no job is wrongly said to have changed


def are_comparable(one: JobInfo, other: JobInfo) -> bool:
    """Return whether two jobs were hashed the same way. Only then do unequal hashes show that the jobs differ."""
    return one.parts.get("keys") == other.parts.get("keys")
