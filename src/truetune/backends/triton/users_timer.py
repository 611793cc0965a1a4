"""Timing with the `do_bench` that a user gave the decorator."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from truetune.backends.triton.collectives import has_peers
from truetune.backends.triton.pace import Pace
from truetune.core.memory import Region
from truetune.core.op import Step, make_ready
from truetune.core.patching import replaced
from truetune.core.timer import Clock, Timer
from truetune.core.traits import Counts
from truetune.measure.race import Stage
from truetune.toolchain.triton.internals import active_driver, interpreting

_QUANTILES = 0.5, 0.2, 0.8
_SAMPLES = 12
_SHORTEST_S, _LONGEST_S = 1e-12, 1e9


def median_of(answer: Any) -> float:
    """Return the milliseconds in a `do_bench`'s answer: one number, or quantiles with the median first."""
    return float(answer[0] if hasattr(answer, "__len__") and getattr(answer, "ndim", 1) > 0 else answer)


def same_on_every_rank(timer: Timer) -> Callable[..., float]:
    """Return a `do_bench` whose number of launches does not depend on their times."""
    return lambda launch, quantiles: 1e3 * median(timer.time([launch] * _SAMPLES, lambda: None, _LONGEST_S))


class UsersTimer:
    """Times with the user's `do_bench`.

    Libraries often pass a `do_bench` that only wraps the driver's default. So while it runs, that default is our timer.
    """

    clock = Clock("do_bench")

    def __init__(self, do_bench: Callable[..., Any], ours: Timer, pace: Pace, in_step: bool) -> None:
        self._do_bench, self._ours, self._pace, self._in_step = do_bench, ours, pace, in_step
        self.notices = ours.notices
        self._our_answer: Any = None
        self.only_wraps = False  # its latest answer was our own, so it may be asked any number of times

    def once(self, launch: Step, limit_s: float) -> float:
        return self._ours.once(launch, limit_s)

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        samples = []
        for launch in launches:
            self._pace.pause()
            make_ready(launch, restore)
            self._our_answer = None
            with self._as_default(partial(make_ready, launch, restore), limit_s):
                answer = self._do_bench(partial(launch), quantiles=_QUANTILES)
            self.only_wraps = answer is self._our_answer and not (self._in_step or has_peers())
            seconds = median_of(answer) / 1e3
            samples.append(max(seconds, _SHORTEST_S) if seconds < _LONGEST_S else _LONGEST_S)  # NaN comes last
        return samples

    @contextmanager
    def _as_default(self, restore: Step, limit_s: float) -> Iterator[None]:
        """Make our timer the driver's default benchmarker, for this thread and during this block."""
        if interpreting():
            yield
            return
        driver, lent_to = active_driver(), [threading.current_thread()]
        default = driver.get_benchmarker()

        def benchmark(launch: Step, *args: Any, **options: Any) -> Any:
            if threading.current_thread() not in lent_to or args or options.keys() != {"quantiles"}:
                return default(launch, *args, **options)
            restore()
            rough_s = self._ours.once(launch, limit_s)
            count = _SAMPLES if self._in_step else Stage.SECOND.depth(Counts(second=_SAMPLES), rough_s)
            samples = self._ours.time([launch] * count, restore, limit_s)
            self._our_answer = np.quantile(1e3 * np.array(samples), options["quantiles"] or 0.5).tolist()
            return self._our_answer

        try:
            with replaced(driver, "get_benchmarker", lambda: benchmark):
                yield
        finally:
            lent_to.clear()
