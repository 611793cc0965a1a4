"""One tuner at a time for each job of a store. The system frees the lock when its holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from truetune.core.errors import InputError


@contextmanager
def exclusively(path: str) -> Iterator[int]:
    """Wait for the lock file, hold it, and remove it. Gives its descriptor."""
    while True:
        try:
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise InputError(f"{os.path.dirname(path)} cannot hold a store: {error.strerror}.") from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:  # or else the last holder removed this file while we waited
                try:
                    yield descriptor
                finally:
                    with suppress(OSError):
                        os.unlink(path)
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked process may hold a copy of the descriptor
                return
        finally:
            os.close(descriptor)
