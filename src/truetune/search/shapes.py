"""Model-guided search for a pick on each of many workloads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from truetune.core.config import Config
from truetune.search.grid import Floats, Rows
from truetune.search.model import OPENERS, ModelSearch
from truetune.search.moves import openers
from truetune.search.strategy import SearchContext

if TYPE_CHECKING:
    from truetune.search.shapes_surrogate import ShapesSurrogate

_LISTED = 4096  # with no more configs left than this, all are candidates
# Little is left to gain once the workloads have these shares of their best speed: on average, and at the least.
_MEAN_SHARE, _LEAST_SHARE = 0.995, 0.97


def guided(context: SearchContext) -> ModelSearch:
    """Return the model-guided search that suits a job."""
    return ShapesSearch(context) if context.each else ModelSearch(context)


class ShapesSearch(ModelSearch):
    """Proposes the configs with the most expected improvement, summed over the workloads."""

    def __init__(self, context: SearchContext) -> None:
        super().__init__(replace(context, hints=()))  # the engine starts with the best configs of a related job
        self._columns: dict[str, int] = {}
        self._speedups: dict[bytes, Floats] = {}  # in the order first told; 0 where the config failed

    def tell_each(self, config: Config, speedups: Mapping[str, float]) -> None:
        columns = [self._columns.setdefault(label, len(self._columns)) for label in speedups]
        row = self._speedups[self._pool.grid.rows([config]).tobytes()] = np.zeros(len(self._columns))
        row[columns] = list(speedups.values())
        self.tell(config, float(row.mean()) if speedups else None)

    def reached(self) -> int:
        """Return after how many trials no workload had much left to gain, by what is known now."""
        if not self._columns:
            return 0
        so_far = np.maximum.accumulate(self._shares())
        return 1 + int(((so_far.mean(axis=1) >= _MEAN_SHARE) & (so_far.min(axis=1) >= _LEAST_SHARE)).argmax())

    def _shares(self) -> Floats:
        """Return each trial's speed on each workload, as a share of the best there."""
        table = np.zeros((len(self._speedups), len(self._columns)))
        for place, row in enumerate(self._speedups.values()):
            table[place, : len(row)] = row
        best, passed = table.max(axis=0), table.max(axis=1, keepdims=True) > 0
        return np.asarray(np.divide(table, best, out=np.ones_like(table) * passed, where=best > 0))

    @cached_property
    def _learner(self) -> ShapesSurrogate:
        from truetune.search.shapes_surrogate import ShapesSurrogate  # SciPy loads while the first configs are built

        return ShapesSurrogate(self._pool.grid, self._pool.rng)

    def _plan(self, count: int) -> Rows:
        pool, rows = self._pool, self._history.rows
        if len(rows) < OPENERS or np.count_nonzero(self._history.merits) < 2:
            # Openers favour extreme values, which teach much but seldom win, so a large first batch has only a few.
            extreme = max(0, OPENERS - len(rows) - len(self._running))
            return openers(pool, min(count, extreme)) if extreme else pool.sample(count, insist=True)[:count]
        shares = self._shares()
        if pool.table is not None and pool.free.sum() <= _LISTED:
            candidates = pool.table[pool.free]
        else:
            best = np.argsort(-shares, axis=0, kind="stable")[:8, pool.rng.permutation(shares.shape[1])[:16]]
            candidates = self._candidates(rows[list(dict.fromkeys(best.ravel().tolist()))])
        if len(candidates) <= 1:
            return candidates
        running = np.vstack([candidates[:0], *self._running.values()])
        return candidates[self._learner.choose(rows, shares, running, candidates, count)]
