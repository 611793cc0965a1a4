"""The trials that a search knows of: its own, and those of related jobs."""

import bisect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from truetune.core.config import Config
from truetune.search.grid import Floats, Grid, GridAxis, Rows


def merit(score: float | None) -> float:
    """Return the score, or for a failure a number below every score."""
    return score if score is not None and math.isfinite(score) and score > 0 else 0.0


class History:
    """Rows with their merits, in the order first told."""

    def __init__(self, grid: Grid) -> None:
        self._places: dict[bytes, int] = {}
        self._rows = np.zeros((64, len(grid.axes)), np.int64)
        self._merits = np.zeros(64)

    def __len__(self) -> int:
        return len(self._places)

    @property
    def rows(self) -> Rows:
        return self._rows[: len(self)]

    @property
    def merits(self) -> Floats:
        return self._merits[: len(self)]

    def record(self, row: Rows, score: float | None) -> None:
        place = self._places.setdefault(row.tobytes(), len(self))
        if place == len(self._rows):
            self._rows, self._merits = np.vstack([self._rows, self._rows]), np.tile(self._merits, 2)
        self._rows[place], self._merits[place] = row, merit(score)

    def best(self, count: int) -> Rows:
        """Return the best rows that did not fail, best first."""
        order = np.argsort(-self.merits, kind="stable")[:count]
        return self.rows[order[self.merits[order] > 0]]


def borrow(grid: Grid, hint: Mapping[Config, float | None]) -> History:
    """Return a related job's trials, with each value replaced by the nearest in this space. They may break rules."""
    history, default = History(grid), grid.space.default or Config()
    for config in sorted(hint, key=lambda config: merit(hint[config])):  # of two that become equal, keep the better
        if not config.keys().isdisjoint(grid.space.parameters):
            ranks = [_nearest(axis, config.get(axis.name, default.get(axis.name))) for axis in grid.axes]
            history.record(np.array(ranks, np.int64), hint[config])
    return history


def _nearest(axis: GridAxis, value: Any) -> int:
    if (rank := axis.rank(value)) is not None:
        return rank
    if not (axis.numeric and isinstance(value, int | float)):
        return 0
    above = min(bisect.bisect(axis.values, value), len(axis.values) - 1)
    return min(max(above - 1, 0), above, key=lambda rank: abs(axis.values[rank] - value))
