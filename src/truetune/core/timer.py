"""What measuring needs from a device's clock."""

from collections.abc import Sequence
from typing import Protocol

from truetune.core.memory import Region
from truetune.core.notices import Notice
from truetune.core.op import Step


class Timer(Protocol):
    tick: float  # its step, in seconds
    notices: list[Notice]  # of what may have spoilt its readings

    def once(self, launch: Step, limit_s: float) -> float:
        """Run a launch to its end, and return a rough time."""

    def time(self, launches: Sequence[Step], restore: Step, limit_s: float, data: Sequence[Region] = ()) -> list[float]:
        """Return the seconds of each launch. Each must have run once already.

        `core.op.make_ready` runs before each. A timer of cold launches sees that no cache holds any of `data`.
        """
