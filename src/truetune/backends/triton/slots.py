"""How many threads may be in Triton's compiler at once."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CACHED_S = 0.025  # a build that takes longer is a real one
_FROM_CACHE = 3  # threads that load cached builds; more only contend for the interpreter
_HEAD_START_S = 0.05  # for the first real build, so that the launcher is built while the others compile


class CompilerSlots:
    """Admits a few threads at a time while builds come from Triton's cache, and `width` after the first real build."""

    def __init__(self, width: int) -> None:
        self._free, self._widened = threading.Semaphore(min(width, _FROM_CACHE)), threading.Lock()
        self._more = width - _FROM_CACHE
        self._latest = time.monotonic()

    @contextmanager
    def take(self) -> Iterator[None]:
        while not self._free.acquire(timeout=None if self._widened.locked() else _HEAD_START_S):
            self._widen_after(_HEAD_START_S)
        self._latest = time.monotonic()
        try:
            yield
        finally:
            self._widen_after(_CACHED_S)
            self._free.release()

    def _widen_after(self, seconds: float) -> None:
        if self._more > 0 and time.monotonic() - self._latest >= seconds and self._widened.acquire(blocking=False):
            self._free.release(self._more)
