"""An evolutionary search: crossover and mutation among the best configs so far."""

import numpy as np

from truetune.core.config import Config
from truetune.search.grid import Rows
from truetune.search.history import History, borrow
from truetune.search.moves import cross, mutate, openers, viable
from truetune.search.pool import ConfigPool
from truetune.search.strategy import SearchContext

_POPULATION = 16
_CROSSOVER = 0.5  # the share of children that have two parents. The others are mutations of one
_IMMIGRATION = 0.1  # the share of proposals that are random, and no children
_BROOD = 16  # tries for each child wanted: most repeat an old config or break a rule
_NICHE = 1  # a config this few changes from two better ones is left out of the population


class Evolution:
    """Breeds new configs from the best. Each joins the population as soon as it has a score, so builders never wait."""

    reason = "evolution, as asked"

    def __init__(self, context: SearchContext) -> None:
        self._pool = pool = ConfigPool(context.space, context.seed)
        self._history = History(pool.grid)
        borrowed = [borrow(pool.grid, hint).best(_POPULATION // 2) for hint in context.hints[:2]]
        founders = np.vstack([pool.grid.rows([]), *borrowed])
        self._founders = founders[pool.valid(founders)]

    @property
    def status(self) -> str:
        return f"generation {len(self._history) // _POPULATION + 1}"

    def ask(self, count: int) -> list[Config]:
        pool = self._pool
        asked = [pool.take(row) for row in pool.fresh(self._founders)[:count]]
        if len(self._history) >= _POPULATION // 2 and len(population := self._population()):
            wanted = int(pool.rng.binomial(count - len(asked), 1 - _IMMIGRATION))
            asked += [pool.take(row) for row in self._children(population, wanted)]
        if len(asked) < count and not (asked and pool.scarce):
            asked += [pool.take(row) for row in openers(pool, count - len(asked))]
        return asked

    def tell(self, config: Config, score: float | None) -> None:
        row = self._pool.grid.rows([config])[0]
        self._pool.take(row)
        self._history.record(row, score)

    def _population(self) -> Rows:
        """Return the best configs, leaving out near copies of better ones so that the population stays varied."""
        best = self._history.best(8 * _POPULATION)
        close = (best[:, None] != best[None]).sum(axis=2) <= _NICHE
        return best.compress(np.tril(close, -1).sum(axis=1) < 2, axis=0)[:_POPULATION]

    def _children(self, population: Rows, count: int) -> Rows:
        pool, rng, tries = self._pool, self._pool.rng, _BROOD * count
        # Each parent is the best of four, or of two, random members. The population is sorted best first.
        mothers, fathers = (
            population[rng.integers(len(population), size=(size, tries)).min(axis=0)] for size in (4, 2)
        )
        crossed = rng.random((tries, 1)) < _CROSSOVER
        children = np.where(crossed, cross(pool, mothers, fathers), mutate(pool, mothers, again=0.2))
        return viable(pool, children, mothers)[:count]
