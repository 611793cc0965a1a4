"""What another process prints. It comes through a pipe and only its end is kept, so it takes no room on a disk."""

import fcntl
import os
import select
import threading
from contextlib import suppress
from typing import Self

_PIPE_BYTES = 2**18  # so that a writer seldom waits for us
_POLL_MS = 200  # the longest that `finish` waits if a process has escaped the kill, and still holds the pipe


class Printed:
    """The last `most_bytes` that a process prints. A thread reads until the process ends, or until `finish`.

    Start the process inside `with`, and give it `writer`.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most, self._kept, self._is_over = most_bytes, bytearray(), False
        self._reader, writer = os.pipe()
        self.writer = open(writer, "wb", buffering=0)  # noqa: SIM115
        with suppress(OSError, AttributeError):  # only Linux has this
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._thread = threading.Thread(target=self._read, name="truetune", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.writer.close()

    def _read(self) -> None:
        waiting = select.poll()
        waiting.register(self._reader, select.POLLIN)
        while True:
            is_last = self._is_over  # one read then takes all that the pipe can hold
            if waiting.poll(0 if is_last else _POLL_MS):
                if not (chunk := os.read(self._reader, 4 * _PIPE_BYTES)):
                    break
                self._kept += chunk
                del self._kept[: -self._most]
            if is_last:
                break
        os.close(self._reader)

    def forget(self) -> None:
        self._kept.clear()

    def finish(self) -> bytes:
        """Return the end of what a process printed, once it has ended."""
        self._is_over = True
        self._thread.join()
        return bytes(self._kept)
