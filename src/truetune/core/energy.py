"""What measuring needs from a device's energy counter."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

TIME, ENERGY = "time", "energy"  # what a tuning may minimise


class Draw(NamedTuple):
    """A device's mean power while some work was repeated, and the wall time from one repeat to the next."""

    watts: float
    period_s: float


class Meter(Protocol):
    def window(self, work: Callable[[], int], span_s: float, limit_s: float) -> Draw:
        """Call `work` until the power has been measured over about `span_s`.

        `work` waits for the device, and returns how many repeats it ran. `limit_s` holds for each call.
        """
