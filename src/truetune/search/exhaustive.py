"""Every config, in space order."""

from itertools import islice

from truetune.core.config import Config
from truetune.search.strategy import SearchContext


class Exhaustive:
    adaptive = False
    reason = "exhaustive, as asked"

    def __init__(self, context: SearchContext) -> None:
        self._told: set[Config] = set()
        self._rest = (config for config in context.space if config not in self._told)

    def ask(self, count: int) -> list[Config]:
        return list(islice(self._rest, count))

    def tell(self, config: Config, score: float | None) -> None:
        self._told.add(config)
