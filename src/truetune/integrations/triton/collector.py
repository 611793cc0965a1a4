"""Keeping a tuning from setting off a full garbage collection. With torch loaded, one stops all threads for 0.1 s."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_FURTHER = 100  # collections of the middle generation, before a full one


class _Collector:
    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._usual = self._raised = gc.get_threshold()

    @contextmanager
    def put_off(self) -> Iterator[None]:
        """Make full collections rarer during a block. A threshold that the program sets meanwhile stays."""
        with self._lock:
            if not self._users:
                young, middle, old = self._usual = gc.get_threshold()
                gc.set_threshold(young, middle, min(old + _FURTHER, 2**31 - 1))
                self._raised = gc.get_threshold()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and gc.get_threshold() == self._raised:
                    gc.set_threshold(*self._usual)


rare_full_collections = _Collector().put_off
