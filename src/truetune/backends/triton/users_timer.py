"""Timing with the `do_bench` that a user gave the decorator."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from truetune.backends.triton.internals import active_driver, interpreting
from truetune.core.memory import Region
from truetune.core.patching import replaced
from truetune.core.timer import Step, Timer
from truetune.core.traits import Counts
from truetune.measure.race import Stage

_QUANTILES = 0.5, 0.2, 0.8
_SAMPLES = 12


def median_of(answer: Any) -> float:
    """Return the milliseconds in a `do_bench`'s answer: one number, or quantiles with the median first."""
    return float(answer[0] if hasattr(answer, "__len__") and getattr(answer, "ndim", 1) > 0 else answer)


class UsersTimer:
    """Libraries often pass one that only wraps the driver's default. Inside it, that default is our timer."""

    tick = 0.0

    def __init__(self, do_bench: Callable[..., Any], ours: Timer) -> None:
        self._do_bench, self._ours = do_bench, ours
        self.warnings = ours.warnings

    def once(self, launch: Step, limit_s: float) -> float:
        return self._ours.once(launch, limit_s)

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        samples = []
        for launch in launches:
            restore()
            with self._as_default(restore, limit_s):
                answer = self._do_bench(launch, quantiles=_QUANTILES)
            samples.append(min(median_of(answer) / 1e3, 1e9))
        return samples

    @contextmanager
    def _as_default(self, restore: Step, limit_s: float) -> Iterator[None]:
        if interpreting():
            yield
            return
        driver, lent_to = active_driver(), [threading.current_thread()]
        default = driver.get_benchmarker()

        def benchmark(launch: Step, *args: Any, **options: Any) -> Any:
            if threading.current_thread() not in lent_to or args or options.keys() != {"quantiles"}:
                return default(launch, *args, **options)
            restore()
            count = Stage.SECOND.depth(Counts(second=_SAMPLES), self._ours.once(launch, limit_s))
            samples = self._ours.time([launch] * count, restore, limit_s)
            return np.quantile(1e3 * np.array(samples), options["quantiles"] or 0.5).tolist()

        try:
            with replaced(driver, "get_benchmarker", lambda: benchmark):
                yield
        finally:
            lent_to.clear()
