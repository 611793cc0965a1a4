"""Configs drawn at random, each once."""

from truetune.core.config import Config
from truetune.search.pool import ConfigPool
from truetune.search.strategy import SearchContext

_DRAW = 256  # configs at a time, whatever is asked for, so that the order depends on the seed alone


class Random:
    adaptive = False
    reason = "random, as asked"

    def __init__(self, context: SearchContext) -> None:
        self._pool = ConfigPool(context.space, context.seed)
        self._drawn = self._pool.grid.rows([])

    def ask(self, count: int) -> list[Config]:
        """Return the next configs of an order that the seed fixes, however many are asked for at a time."""
        self._drawn = self._pool.fresh(self._drawn)
        asked: list[Config] = []
        while len(asked) < count:
            if not len(self._drawn):
                if asked and self._pool.scarce:
                    break
                self._drawn = self._pool.sample(_DRAW)
                if not len(self._drawn):
                    break
            asked.append(self._pool.take(self._drawn[0]))
            self._drawn = self._drawn[1:]
        return asked

    def tell(self, config: Config, score: float | None) -> None:
        self._pool.take(self._pool.grid.rows([config])[0])
