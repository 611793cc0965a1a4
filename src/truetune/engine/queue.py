"""Which configs enter the loop, and when: the queue between the search, the builders and the devices."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.engine.builds import Builds
from truetune.engine.candidate import Entry
from truetune.engine.deadlines import Deadlines
from truetune.engine.problem import Problem
from truetune.engine.tasks import Scheduler, until
from truetune.engine.trials import Ledger
from truetune.search.strategy import Strategy

_BACKLOG = 128  # built variants that may wait for a device
_SEARCH_SHARE = 0.9  # of a time limit; the rest is for the final
_MOST_REPEATS = 1000
_IN_ORDER = 64  # configs; if these give no baseline, their corner of the space is a bad one
_OVERTIME = 16  # configs that may be tried for a baseline whatever the time


class Intake:
    def __init__(
        self,
        problem: Problem,
        scheduler: Scheduler,
        ledger: Ledger,
        builds: Builds,
        deadlines: Deadlines,
        started: float,
    ) -> None:
        self._problem, self._scheduler, self._ledger = problem, scheduler, ledger
        self._builds, self._deadlines = builds, deadlines
        limit = problem.options.time_limit
        self._opened, self._closes = time.monotonic(), None if limit is None else started + _SEARCH_SHARE * limit
        self._earlier_s = max((trial.elapsed_s for trial in ledger.trials.values()), default=0.0)  # of stored trials
        self._queue: dict[Config, Entry | None] = {}  # in the order admitted; None while it builds
        self._first: deque[Config] = deque()
        self._in_order: Iterator[Config] | None = None
        self._strategy: Strategy | None = None
        self._dry_at = -1  # how many trials had ended when the strategy last had nothing to offer
        self._nominated = 0
        self.building = 0
        self.racing = 0  # entries that a device has taken

    def open(self, strategy: Strategy, first: Iterable[Config], in_order: bool) -> None:
        """Start with `first`. With `in_order`, go on in space order until there is a baseline."""
        self._strategy = strategy
        self._first.extend(first)
        self._in_order = islice(self._problem.job.space, _IN_ORDER) if in_order else None
        self.fill()

    @property
    def expired(self) -> bool:
        """Whether the time is up. A run goes on until it has one config to offer, or has tried many in vain."""
        if self._closes is None or (self._ledger.baseline is None and self._nominated < _OVERTIME):
            return False
        return time.monotonic() > self._closes

    @property
    def is_over(self) -> bool:
        return self.expired or not (self._queue or self.racing)

    @property
    def has_work(self) -> bool:
        paused = self._problem.backend.traits.building.disturbs_timing and self.building
        return len(self._queue) > self.building and not paused and not self.expired

    def capacity(self) -> int | None:
        """Return how many configs the whole run can afford, if that is known."""
        budget, done, now = self._problem.options.budget, len(self._ledger.measured), time.monotonic()
        if self._closes is None or done < max(4, self._builds.size):
            return budget
        affordable = len(self._ledger.trials) + int(done * max(0.0, self._closes - now) / (now - self._opened))
        return affordable if budget is None else min(affordable, budget)

    def trial_cost(self) -> float | None:
        """Return the mean wall time of a trial, stored ones included, if that is known."""
        done = len(self._ledger.trials)
        if self._problem.backend.traits.building.instant or done < max(4, self._builds.size):
            return None
        return (self._earlier_s + time.monotonic() - self._opened) / done

    def fill(self) -> None:
        """Start as many builds as there is room for."""
        room, repeats = 0 if self.expired else self._room(), 0
        while room > 0 and repeats < _MOST_REPEATS and (configs := self._propose(room)):
            for config in configs:
                if self._ledger.knows(config):
                    repeats += 1
                else:
                    self.admit(config)
                    room -= 1

    def _room(self) -> int:
        size, traits = self._builds.size, self._problem.backend.traits
        adaptive = getattr(self._strategy, "adaptive", True)
        waiting = len(self._queue) - self.building + self.racing
        if traits.building.disturbs_timing:
            room = 0 if self._queue or self.racing else size if adaptive else max(4 * size, traits.sampling.batch)
        elif adaptive:  # each result that a proposal has not seen makes it worse
            room = size - self.building - max(0, waiting - max(size // 2, len(self._problem.devices)))
        else:
            ahead = 2 * size if self._closes else 8 * size  # with no hurry, the builders can choose their order
            room = ahead - self.building if waiting < _BACKLOG else 0
        if self._in_order and adaptive and self._ledger.baseline is None:
            room = min(room, 2 - len(self._queue))
        if (budget := self._problem.options.budget) is not None:
            room = min(room, budget - len(self._ledger.trials) - self._ledger.unfinished)
        return room

    def _propose(self, count: int) -> list[Config]:
        assert self._strategy is not None
        if self._first:
            return [self._first.popleft()]
        if self._in_order and self._ledger.baseline is None and (following := list(islice(self._in_order, count))):
            return following
        if self._dry_at == len(self._ledger.measured):
            return []
        asked = [Config(config) for config in self._strategy.ask(count)[:count]]
        if not asked:
            self._dry_at = len(self._ledger.measured)
        for config in asked:
            if config not in self._problem.job.space:
                raise InputError(f"the strategy asked for {config.label}, which is not in the space.")
        return asked

    def admit(self, config: Config) -> None:
        self._ledger.expect(config)
        self._prepare(config, None)

    def _prepare(self, config: Config, entry: Entry | None) -> None:
        self._queue[config] = None
        self.building += 1
        self._scheduler.spawn(self._build(config, entry))

    async def _build(self, config: Config, entry: Entry | None) -> None:
        entry = entry or await self._builds.entry(config)
        if self._deadlines.twins_pay and not self.expired:
            await self._builds.add_twins(entry)
        self._queue[config] = entry
        self.building -= 1
        self.fill()

    def take(self) -> Entry | None:
        """Hand a built entry to a device, which takes it off `racing` when its trial ends."""
        if self._deadlines.twins_pay:
            for config, entry in self._queue.items():
                if entry and not entry.twinned:
                    self._prepare(config, entry)
        entry = next(filter(None, self._queue.values()), None) if self.has_work else None
        if entry:
            del self._queue[entry.config]
            self.racing += 1
        return entry

    def share(self) -> int:
        """Return how many entries one heat may hold, so that no device idles while another has a queue."""
        built = len(self._queue) - self.building + self.racing
        return min(self._problem.backend.traits.sampling.batch, math.ceil(built / len(self._problem.devices)))

    async def next_in_order(self) -> Entry | None:
        """Return the entry that was admitted first, once it is built; None if no config or no time is left."""
        self.fill()
        if not self._queue:
            return None
        config = next(iter(self._queue))
        await until(lambda: (self._queue[config] and self.has_work) or self.expired)
        if self.expired:
            return None
        self._nominated += 1
        return self._queue.pop(config)

    def put_back(self, entries: Iterable[Entry]) -> None:
        self._queue = {**{entry.config: entry for entry in entries}, **self._queue}
