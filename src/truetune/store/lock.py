"""One tuner at a time for each job of a store. The system frees the lock when its holder dies.

These are POSIX locks, as SQLite's are. Network file systems share them between machines, which not all do for `flock`.
"""

import errno
import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from truetune.core.errors import InputError
from truetune.store.mounts import why_locks_are_local

_POLL_S = 0.05
# Written to a lock file after its removal, for whoever has already opened it. No text starts with this byte, nor
# does a file that a power cut has left full of zeros.
_REMOVED = b"\xff"
# A POSIX lock belongs to a process, so its threads take turns here. The process id keeps a fork apart from its parent.
_turns: dict[tuple[int, str], threading.Lock] = {}


def require_locks(folder: Path) -> None:
    """Refuse a folder where a lock would not keep all others out. Raises `OSError` if no file can be made there."""
    if reason := why_locks_are_local(folder):
        raise InputError(
            f"{folder} cannot hold a store, as other machines would not see its locks: {reason}. "
            "Choose a file on a local disk, or mount it with locks."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise InputError(
                f"{folder} cannot hold a store, as its file system cannot lock files ({error.strerror}). "
                "Choose a file on a local disk, or mount it with locks."
            ) from None


@contextmanager
def exclusively(path: str) -> Iterator[int]:
    """Wait for the lock file, hold it, and remove it. Gives its descriptor."""
    with _turns.setdefault((os.getpid(), path), threading.Lock()):
        while (descriptor := _take(path)) is None:
            time.sleep(_POLL_S)
        try:
            yield descriptor
        finally:
            with suppress(OSError):
                os.unlink(path)
                os.pwrite(descriptor, _REMOVED, 0)
            with suppress(OSError):
                os.close(descriptor)


def _take(path: str) -> int | None:
    """Return the descriptor of the locked file, or None if another process holds it or has just removed it."""
    descriptor = None
    try:
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.pread(descriptor, 1, 0) != _REMOVED:
            taken, descriptor = descriptor, None
            return taken
    except OSError as error:
        held = descriptor is not None and error.errno in (errno.EAGAIN, errno.EACCES)
        if not held and error.errno != errno.ESTALE:
            raise InputError(f"{os.path.dirname(path)} cannot hold a store: {error.strerror}.") from None
    finally:
        if descriptor is not None:
            os.close(descriptor)
    return None
