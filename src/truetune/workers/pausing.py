"""A worker that is compiling leaves the device to others, and cannot come back while one of them is timed."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Pause:
    """A file that holds a byte while one worker compiles. To take that byte away, the worker needs the file's lock."""

    file: Path

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """In the worker, surrounds work that does not use the device."""
        self.file.write_bytes(b".")
        try:
            yield
        finally:
            with self.file.open("ab") as opened:
                fcntl.flock(opened, fcntl.LOCK_EX)
                opened.truncate(0)

    @contextmanager
    def held(self) -> Iterator[bool]:
        """In the tuner, give whether the worker is compiling. If so, it stays off the device inside the block."""
        with self.file.open("ab") as opened:
            try:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_compiling = os.fstat(opened.fileno()).st_size > 0
            except BlockingIOError:  # it is just coming back
                is_compiling = False
            yield is_compiling

    def reset(self) -> bool:
        """In the tuner, once the worker has died. Return whether it was compiling."""
        with self.file.open("ab") as opened:
            was_compiling = opened.tell() > 0
            opened.truncate(0)
        return was_compiling


own: Pause | None = None  # of this worker, if it shares its device
