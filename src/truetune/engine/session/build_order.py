"""Which waiting build goes next: the slowest first, so that no core is left alone with a long one at the end."""

import math
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

from truetune.core.config import Config
from truetune.engine.session.tasks import wait

_IN_TURN = 4  # every fourth build is the one that has waited longest, which keeps results flowing in space order


class BuildOrder:
    """Lets `places` builds be under way. A build's time is guessed from those that share its parameters' values."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: dict[Future[None], Config] = {}
        # The sum of the builds' log times, and their count: for each parameter with its value, and for all builds.
        self._logs: dict[tuple[str, Any], list[float]] = defaultdict(lambda: [0.0, 0])
        self._total, self._timed = 0.0, 0
        self._ended = 0

    async def enter(self, config: Config) -> None:
        """Wait until a config's build may start."""
        if self._free:
            self._free -= 1
            return
        turn: Future[None] = Future()
        self._waiting[turn] = config
        await wait(turn)

    def leave(self, config: Config, seconds: float) -> None:
        """Free a place. `seconds` is 0 where nothing was compiled."""
        self._ended += 1
        if seconds:
            self._total, self._timed = self._total + math.log(seconds), self._timed + 1
            for item in config.items():
                self._logs[item][0] += math.log(seconds)
                self._logs[item][1] += 1
        if not self._waiting:
            self._free += 1
            return
        turn = self._likely_slowest() if seconds and self._ended % _IN_TURN else next(iter(self._waiting))
        del self._waiting[turn]
        turn.set_result(None)

    def _likely_slowest(self) -> Future[None]:
        mean = self._total / self._timed
        effects = {item: total / count - mean for item, (total, count) in self._logs.items()}
        return max(self._waiting, key=lambda turn: sum(effects.get(item, 0.0) for item in self._waiting[turn].items()))
