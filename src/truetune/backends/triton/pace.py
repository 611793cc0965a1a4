"""When a tuning may use the device: at any time or, in the background, only while a call waits for it."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from truetune.core.memory import Region
from truetune.core.op import Step
from truetune.core.timer import Timer

THREAD_NAME = "truetune-background"  # of every thread of a tuning in the background
_GAP_S = 0.002  # how long a caller waits for the next piece of work
_BATCH_S, _FIRST_BATCH = 0.005, 2  # the time that a batch of samples should take, and the size of the first


class Pace:
    """The pace of a tuning that the caller waits for. It always has the device, so these methods do nothing."""

    in_background = False

    def turn(self) -> AbstractContextManager[object]:
        """Hold the device for a block."""
        return nullcontext()

    def pause(self) -> None:
        """Within a turn, let the caller go on if its time is up."""

    def aside(self) -> AbstractContextManager[object]:
        """Within a turn, let the caller go on during a block that does not use the device."""
        return nullcontext()

    def compiling(self) -> AbstractContextManager[object]:
        """Mark a block that runs a compiler in this process."""
        return nullcontext()


class BorrowedTime(Pace):
    """The pace of a tuning in the background.

    Its threads get turns only while the caller is inside `lend`, and so is neither launching nor capturing a graph.
    """

    in_background = True

    def __init__(self) -> None:
        self._changed, self._compiler = threading.Condition(), threading.RLock()
        self._holder: threading.Thread | None = threading.current_thread()  # until `begin`
        self._until = 0.0
        self.waiting = 0

    def begin(self) -> None:
        """End the turn of the thread that set the tuning up."""
        self._release()

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self._holder is threading.current_thread():
            yield
            return
        self._acquire()
        try:
            yield
        finally:
            self._release()

    def pause(self) -> None:
        if self._holder is threading.current_thread() and time.monotonic() > self._until:
            self._release()
            self._acquire()

    @contextmanager
    def aside(self) -> Iterator[None]:
        self._release()
        try:
            yield
        finally:
            self._acquire()

    def compiling(self) -> AbstractContextManager[object]:
        return self._compiler

    def stop(self, patience_s: float) -> None:
        """Keep every thread out of the compiler from now on. One that is inside as Python exits may crash it."""
        self._compiler.acquire(timeout=patience_s)

    def lend(self, seconds: float) -> None:
        """Let turns begin for `seconds`, and return once none is under way."""
        with self._changed:
            self._until = time.monotonic() + seconds
            self._changed.notify_all()
            try:
                while (left := self._until - time.monotonic()) > 0:
                    busy = self._holder or self.waiting
                    if not self._changed.wait(left if busy else min(left, _GAP_S)) and not busy:
                        break
            finally:
                self._until = 0.0
                self._changed.wait_for(lambda: self._holder is None)

    def _acquire(self) -> None:
        with self._changed:
            self.waiting += 1
            self._changed.wait_for(lambda: self._holder is None and time.monotonic() < self._until)
            self.waiting -= 1
            self._holder = threading.current_thread()

    def _release(self) -> None:
        with self._changed:
            self._holder = None
            self._changed.notify_all()


class Paced:
    """Times in short batches, and lets the caller's thread go on between them."""

    def __init__(self, inner: Timer, pace: Pace) -> None:
        self._inner, self._pace, self.clock, self.notices = inner, pace, inner.clock, inner.notices

    def once(self, launch: Step, limit_s: float) -> float:
        self._pace.pause()
        return self._inner.once(launch, limit_s)

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        samples, size = list[float](), _FIRST_BATCH
        while batch := launches[len(samples) : len(samples) + size]:
            self._pace.pause()
            start = time.perf_counter()
            samples += self._inner.time(batch, restore, limit_s, data)
            size = max(1, min(4 * size, int(len(batch) * _BATCH_S / (time.perf_counter() - start))))
        return samples
