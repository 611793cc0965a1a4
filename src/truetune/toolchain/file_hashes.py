"""Watching files that builds read where they are, rather than from a snapshot."""

import functools
from collections.abc import Mapping
from pathlib import Path

from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.keys.digest import digest

_LARGEST_HASHED = 2**25  # bytes. A larger file counts by its size and time, so that a rerun stays quick.


def file_hash(path: Path) -> str | None:
    try:
        status = path.stat()
        return _hash_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        stop_if_raised(error)
        return None


@functools.lru_cache(maxsize=8192)
def _hash_version(path: Path, size: int, modified_ns: int, changed_ns: int) -> str:
    return digest(size, modified_ns) if size > _LARGEST_HASHED else digest(path.read_bytes())


def refuse_if_edited(hashes: Mapping[Path, str | None]) -> None:
    """Stop if a file has changed, since a build of its new content would be stored under the old key."""
    for path, hashed in hashes.items():
        if file_hash(path) != hashed:
            raise InputError(f"{path} changed during the tuning. Run again to tune it as it is now.")
