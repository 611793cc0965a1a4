"""Search guided by a learned performance model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from truetune.core.config import Config
from truetune.search.grid import Rows
from truetune.search.history import History, borrow, merit
from truetune.search.moves import cross, mutate, openers, viable
from truetune.search.pool import ConfigPool
from truetune.search.strategy import SearchContext

if TYPE_CHECKING:
    from truetune.search.surrogate import Surrogate

OPENERS = 4  # trials before the model takes over
_HINTS = 3  # related jobs that are learned from
# How many candidates of a plan are mutated, crossed, random, and carried over from the last plan.
_MUTANTS, _CROSSES, _RANDOM, _CARRIED = 600, 100, 300, 50
_PARENTS = 6  # on average, the sixth best trial is the one that is mutated
_BATCH = 64  # the most configs in one plan


class ModelSearch:
    """Proposes the candidates with the most expected improvement, given all that has ended or is running."""

    reason = "model-guided search, as asked"

    def __init__(self, context: SearchContext) -> None:
        self._pool = ConfigPool(context.space, context.seed)
        grid = self._pool.grid
        borrowed = (borrow(grid, hint) for hint in context.hints[: 2 * _HINTS])
        self._hints = [hint for hint in borrowed if len(hint) > 1 and hint.merits.any()][:_HINTS]
        self._history = History(grid)
        self._running: dict[bytes, Rows] = {}
        self._usage: dict[bytes, Mapping[str, float]] = {}
        self._planned = self._carried = grid.rows([])

    @property
    def status(self) -> str:
        return "model, warm start" if self._hints else "model"

    def ask(self, count: int) -> list[Config]:
        asked: list[Config] = []
        self._planned = self._pool.fresh(self._planned)
        while len(asked) < count:
            if not len(self._planned):
                if asked and self._pool.scarce:
                    break
                # With more trials, planning is slower and each new score matters less, so plan more at a time.
                self._planned = self._plan(min(max(count - len(asked), min(len(self._history) // 40, 8)), _BATCH))
                if not len(self._planned):
                    break
            row, self._planned = self._planned[0], self._planned[1:]
            self._running[row.tobytes()] = row
            asked.append(self._pool.take(row))
        return asked

    def tell(self, config: Config, score: float | None) -> None:
        row = self._pool.grid.rows([config])[0]
        if merit(score) > self._history.merits.max(initial=0):  # a new best makes the plan out of date
            self._planned = self._planned[:0]
        self._pool.take(row)
        self._running.pop(row.tobytes(), None)
        self._history.record(row, score)

    def observe(self, config: Config, usage: Mapping[str, float]) -> None:
        if usage:
            self._usage[self._pool.grid.rows([config]).tobytes()] = dict(usage)

    @cached_property
    def _surrogate(self) -> Surrogate:
        from truetune.search.surrogate import Surrogate  # SciPy loads while the first configs are built

        return Surrogate(self._pool.grid, self._hints, self._pool.rng)

    def _plan(self, count: int) -> Rows:
        """Return the next `count` rows to try."""
        if not self._hints and (len(self._history) < OPENERS or not self._history.merits.any()):
            return openers(self._pool, count)
        candidates = self._candidates(self._history.best(100))
        if len(candidates) <= 1:
            return candidates
        running = np.vstack([candidates[:0], *list(self._running.values())[-2 * _BATCH :]])
        gains = self._surrogate.gains(self._history, running, self._usage, candidates, count)
        self._carried = candidates[np.argsort(-gains[0], kind="stable")[:_CARRIED]]
        return candidates.take([gain.argmax() for gain in gains], axis=0)

    def _candidates(self, leaders: Rows) -> Rows:
        """Return untried rows to choose from: changes of the leaders and of recent runners-up, and random ones."""
        pool, rng = self._pool, self._pool.rng
        if pool.table is not None and pool.free.sum() <= _MUTANTS + _RANDOM:
            return pool.table[pool.free]
        borrowed = np.vstack([self._carried[:0], *(hint.best(_CARRIED // 2) for hint in self._hints)])
        best = np.vstack([leaders, borrowed])
        parents = best[(rng.geometric(1 / _PARENTS, _MUTANTS) - 1) % len(best)]
        parents[: _MUTANTS // 4] = best[0]
        parents = np.vstack([parents, self._carried.repeat(4, axis=0), borrowed.repeat(4, axis=0)])
        mothers = rng.permutation(parents)[:_CROSSES]
        children = np.vstack(
            [mutate(pool, parents), cross(pool, mothers, rng.permutation(parents)[:_CROSSES]), borrowed]
        )
        near = np.vstack([viable(pool, children, np.vstack([parents, mothers, borrowed])), pool.fresh(self._carried)])
        return pool.fresh(np.vstack([near, pool.sample(_RANDOM, insist=not len(near))]))
