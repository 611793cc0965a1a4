"""Which waiting build goes next: the slowest first, so that no core is left alone with a long one at the end."""

import math
from collections import defaultdict
from concurrent.futures import Future
from typing import Any

from truetune.core.config import Config
from truetune.engine.session.tasks import wait

_IN_TURN = 4  # every so many builds go to the longest waiting, which keeps results flowing in space order


class BuildOrder:
    """Lets `places` builds be under way. A build's time is guessed from those that share its parameters' values."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: dict[Future[None], Config] = {}
        self._logs: dict[tuple[str, Any], list[float]] = defaultdict(lambda: [0.0, 0])  # a sum and a count
        self._total, self._timed, self._left = 0.0, 0, 0

    async def enter(self, config: Config) -> None:
        if self._free:
            self._free -= 1
            return
        turn: Future[None] = Future()
        self._waiting[turn] = config
        await wait(turn)

    def leave(self, config: Config, seconds: float) -> None:
        """Free a place. `seconds` is 0 where nothing was compiled."""
        self._left += 1
        if seconds:
            self._total, self._timed = self._total + math.log(seconds), self._timed + 1
            for item in config.items():
                self._logs[item][0] += math.log(seconds)
                self._logs[item][1] += 1
        if not self._waiting:
            self._free += 1
            return
        turn = next(iter(self._waiting))
        if seconds and self._left % _IN_TURN:
            effects = {item: total / count - self._total / self._timed for item, (total, count) in self._logs.items()}
            turn = max(
                self._waiting, key=lambda each: sum(effects.get(item, 0.0) for item in self._waiting[each].items())
            )
        del self._waiting[turn]
        turn.set_result(None)
