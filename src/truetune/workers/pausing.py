"""Sharing a device: while one worker compiles, another may be timed, and the first must wait until that is over."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Pause:
    """A file that holds one byte while a worker compiles.

    The worker needs the file's lock to remove that byte, so the tuner keeps it off the device by holding the lock.
    """

    file: Path

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """The worker runs work that does not use the device inside this block."""
        self.file.write_bytes(b".")
        try:
            yield
        finally:
            with self.file.open("ab") as opened:
                fcntl.flock(opened, fcntl.LOCK_EX)
                opened.truncate(0)

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Tell the tuner whether the worker is compiling. If so, the worker stays off the device inside the block."""
        with self.file.open("ab") as opened:
            try:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_compiling = os.fstat(opened.fileno()).st_size > 0
            except BlockingIOError:  # the worker has just finished compiling
                is_compiling = False
            yield is_compiling

    def reset(self) -> bool:
        """Empty the file once the worker has died. Return whether it died while compiling."""
        with self.file.open("ab") as opened:
            was_compiling = opened.tell() > 0
            opened.truncate(0)
        return was_compiling


own: Pause | None = None  # this worker's pause, if it shares its device
