"""The energy of one launch, from the power that a device draws while it runs many."""

import time
from collections.abc import Callable

from truetune.core.energy import Draw, Meter
from truetune.core.op import Step

_BATCH_S = 0.01  # between waits for the device
# A launch is given at least this share of the overhead's power, since noise could leave it none.
_LEAST_SHARE = 0.25


def repeated(step: Step, finish: Step) -> Callable[[], int]:
    """Return a function for a meter to call, which runs one batch of steps and returns their count.

    The batches grow until the wait for the device after each is negligible.
    """
    count = 1

    def batch() -> int:
        nonlocal count
        start, done = time.perf_counter(), count
        for _ in range(count):
            step()
        finish()
        count = max(1, min(8 * count, int(count * _BATCH_S / (time.perf_counter() - start))))
        return done

    return batch


def idle_watts(meter: Meter) -> float:
    """Return the power of a device that has just been at work, and now has none."""
    return meter.window(repeated(lambda: time.sleep(_BATCH_S), lambda: None), 0.1, 10.0).watts


def launch_joules(draw: Draw, seconds: float, overhead_watts: float) -> float:
    """Return the energy of a launch that lasts `seconds`, without what was spent between it and the next.

    In that time the device restores arrays or waits for the host, which draws `overhead_watts`.

    >>> launch_joules(Draw(watts=400.0, period_s=1.0), seconds=0.75, overhead_watts=100.0)
    375.0
    """
    joules = draw.watts * draw.period_s - overhead_watts * max(0.0, draw.period_s - seconds)
    return max(joules, _LEAST_SHARE * overhead_watts * seconds)
