"""Successive versions of one candidate. Each is compared with the last right version, and with the best so far."""

from typing import Any, NamedTuple

from truetune.core.result import Result
from truetune.integrations.compare.judged import Judged
from truetune.integrations.compare.wording import overlap


class _Right(NamedTuple):
    """A version that was shown to be right."""

    number: int
    speedup: float
    result: Result


class Version(NamedTuple):
    number: int
    right: _Right | None  # this version, if it is right
    last: _Right | None  # the latest right version before this
    best: _Right | None

    @property
    def change(self) -> float | None:
        """Its speed over that of `last`. Each was timed beside the old side, so a drift of the machine cancels."""
        return self.right.speedup / self.last.speedup if self.right and self.last else None

    @property
    def remarks(self) -> list[str]:
        parts = []
        if self.right and self.last:
            change = "no clear change from" if overlap(self.right.result, self.last.result) else f"{self.change:.2f}x"
            parts.append(f"{change} v{self.last.number}")
        if self.best and self.best is not self.right:
            parts.append(f"the best is v{self.best.number} at {self.best.speedup:.3f}x")
        elif self.last:
            parts.append("the best so far")
        return parts

    def to_dict(self) -> dict[str, Any]:
        best = self.best and {"version": self.best.number, "speedup": self.best.speedup}
        return {"version": self.number, "change": self.change, "best_so_far": best}


class Versions:
    def __init__(self) -> None:
        self._count = 0
        self._last: _Right | None = None
        self._best: _Right | None = None

    def add(self, judged: Judged) -> Version:
        self._count += 1
        right, last = None, self._last
        if judged.result and judged.speedup:
            right = self._last = _Right(self._count, judged.speedup, judged.result)
            if not self._best or right.speedup > self._best.speedup:
                self._best = right
        return Version(self._count, right, last, self._best)

    def forget_speedups(self) -> None:
        """Call this when the old side has changed, since earlier speedups then no longer compare."""
        self._last = self._best = None
