"""What one of a program's processes has seen. It is written as it goes, since a server's processes are often killed."""

import atexit
import multiprocessing.util
import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from truetune.integrations.programs.clock import LaunchClock, new_clock
from truetune.integrations.programs.task import ProgramTask

_PERIOD_S = 0.5


class Journal:
    def __init__(self, task: ProgramTask) -> None:
        self.name = secrets.token_hex(6)
        self.clock: LaunchClock | None = new_clock() if task.captures or task.measures else None
        self.kernels: Callable[[], list[dict[str, Any]]] = list  # the handler sets this to its own summary
        self._task, self._pid = task, os.getpid()
        self._closed, self._lock = threading.Event(), threading.Lock()
        threading.Thread(target=self._keep_writing, name="truetune journal", daemon=True).start()
        atexit.register(self.close)
        multiprocessing.util.Finalize(None, self.close, exitpriority=0)  # its processes do not run `atexit`

    def write(self) -> None:
        with self._lock, suppress(OSError):  # the command has ended, and removed the folder
            timing = self.clock.summary() if self.clock else {}
            self._task.answer(self.name, {"kernels": self.kernels(), **timing})

    def close(self) -> None:
        if os.getpid() == self._pid and not self._closed.is_set():
            self._closed.set()
            if self.clock:
                self.clock.close()
            self.write()

    def _keep_writing(self) -> None:
        while not self._closed.wait(_PERIOD_S):
            if self.clock:
                self.clock.collect()
            self.write()
