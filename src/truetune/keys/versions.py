"""Which release's way of hashing a job was stored with."""

from truetune.core.record import JobInfo

KEYS_VERSION = "4"  # raise it when a release makes its keys differently, so that the user's job is not blamed


def are_comparable(one: JobInfo, other: JobInfo) -> bool:
    """Return whether unequal hashes show that two jobs differ. Equal ones always show that a part is the same."""
    return one.parts.get("keys") == other.parts.get("keys")
