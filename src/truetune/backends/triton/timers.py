"""Timers that wrap another."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from truetune.backends.triton.pace import Pace
from truetune.core.memory import Region
from truetune.core.timer import Step, Timer

_BATCH_S, _FIRST_BATCH = 0.005, 2


@dataclass
class Bracketed:
    """Runs `before` ahead of each launch, and `after` once the launches have ended. Neither is timed."""

    inner: Timer
    before: Step
    after: Step = lambda: None

    def __post_init__(self) -> None:
        self.tick, self.warnings = self.inner.tick, self.inner.warnings

    def once(self, launch: Step, limit_s: float) -> float:
        self.before()
        seconds = self.inner.once(launch, limit_s)
        self.after()
        return seconds

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        samples = self.inner.time(launches, lambda: (restore(), self.before()), limit_s, data)
        self.after()
        return samples


class Paced:
    """Times in short batches, and lets the caller's thread go on between them."""

    def __init__(self, inner: Timer, pace: Pace) -> None:
        self._inner, self._pace, self.tick, self.warnings = inner, pace, inner.tick, inner.warnings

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
