"""Files that builds read where they are, rather than from a snapshot."""

import functools
from collections.abc import Iterable
from pathlib import Path

from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.keys.digest import digest

_LARGEST_HASHED = 2**25  # bytes. A larger file counts by its size and time, so that a rerun stays quick.


class WatchedFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._first = {path: _file_hash(path) for path in paths}

    def hashes(self) -> dict[Path, str | None]:
        """Return each file's hash as the calling machine has it now. It is None for one that cannot be read."""
        return {path: _file_hash(path) for path in self._first}

    def refuse_if_edited(self) -> None:
        """Stop if a file has changed, since a build of its new content would be stored under the old key."""
        edited = [path for path, hashed in self.hashes().items() if hashed != self._first[path]]
        if edited:
            raise InputError(f"{edited[0]} changed during the tuning. Run again to tune it as it is now.")


def _file_hash(path: Path) -> str | None:
    try:
        status = path.stat()
        return _hash_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        stop_if_raised(error)
        return None


@functools.lru_cache(maxsize=8192)
def _hash_version(path: Path, size: int, modified_ns: int, changed_ns: int) -> str:
    return digest(size, modified_ns) if size > _LARGEST_HASHED else digest(path.read_bytes())
