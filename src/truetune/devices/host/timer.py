"""Timing on the CPU: native calls with no interpreter in between, and anything else by the wall clock."""

import ctypes
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from truetune.core.memory import Region
from truetune.core.notices import Kind, Notice
from truetune.core.op import Step, make_ready
from truetune.core.patching import replaced
from truetune.core.timer import Clock
from truetune.workers.alarm import alarm

# The machine is busy if, after this much timing, the thread has spent this share of it waiting for a core.
_BUSY_AFTER_S, _BUSY_SHARE = 0.05, 0.2


class ClockTimer:
    """Times launches by the wall clock. `finish` waits for the work that a launch has left running."""

    def __init__(self, finish: Step = lambda: None) -> None:
        self._finish = finish
        self.clock = Clock(tick=time.get_clock_info("perf_counter").resolution)
        self.notices: list[Notice] = []

    def once(self, launch: Step, limit_s: float) -> float:
        with alarm(limit_s):
            start = time.perf_counter()
            launch()
            self._finish()
            return time.perf_counter() - start

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        samples = []
        for launch in launches:
            make_ready(launch, restore)
            samples.append(self.once(launch, limit_s))
        return samples


def harness_source() -> str:
    return files(__package__).joinpath("harness.c").read_text()


class NativeTimer:
    """Counts only the time inside `call`, which each launch must use. `harness` is harness.c, built and loaded."""

    def __init__(self, harness: ctypes.CDLL, hot: bool) -> None:
        self._harness, self._hot = harness, hot
        harness.truetune_time.restype, harness.truetune_time.argtypes = ctypes.c_double, [ctypes.c_void_p] * 2
        harness.truetune_time_held_up.restype = ctypes.c_double
        harness.truetune_time_held_up.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_double
        harness.truetune_flush.restype, harness.truetune_flush.argtypes = None, [ctypes.c_void_p, ctypes.c_size_t]
        # The clock may count nanoseconds, but it cannot resolve less than the time that it takes to read it.
        readings = (harness.truetune_time(None, None) for _ in range(200))
        self.clock = Clock(tick=min(filter(None, readings), default=time.get_clock_info("monotonic").resolution))
        self.notices: list[Notice] = []
        self._called_s = self._timed_s = self._waited_s = self._held_up_s = 0.0

    def call(self, entry: Any, arguments: Any) -> None:
        """Call a C function that takes an array of pointers."""
        if self._held_up_s:
            self._called_s += self._harness.truetune_time_held_up(entry, arguments, self._held_up_s)
        else:
            self._called_s += self._harness.truetune_time(entry, arguments)

    @contextmanager
    def holding_up(self, after_s: float) -> Iterator[None]:
        """Inside the block, each call is delayed by some milliseconds once it has run for `after_s`."""
        with replaced(self, "_held_up_s", after_s):
            yield

    def flush(self, data: Sequence[Region]) -> None:
        for region in data:
            self._harness.truetune_flush(region.address, region.size)

    def once(self, launch: Step, limit_s: float) -> float:
        self._called_s = 0.0
        with alarm(limit_s):
            launch()
        return self._called_s

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        start, waited, samples = time.perf_counter(), _waited_s(), []
        for launch in launches:
            make_ready(launch, restore)
            if self._hot:
                self.once(launch, limit_s)
                make_ready(launch, restore)
            else:
                self.flush(data)
            samples.append(self.once(launch, limit_s))
        self._timed_s += time.perf_counter() - start
        self._waited_s += _waited_s() - waited
        if self._timed_s > _BUSY_AFTER_S and self._waited_s > _BUSY_SHARE * self._timed_s:
            self.notices.append(Notice(Kind.BUSY))
        return samples


def _waited_s() -> float:
    """Return how long this thread has waited for a core, where the system tells."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0
