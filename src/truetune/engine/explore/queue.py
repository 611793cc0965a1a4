"""Which configs are tried, and when: the queue between the search, the builders and the devices."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.trial import Failure, Status
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.builds import Builds
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import Scheduler, until
from truetune.engine.session.twins import Twins
from truetune.search.strategy import Strategy

_MOST_WAITING = 128  # built candidates that may wait for a device
# The share of a time limit that the search gets: with one final, and with a final for each workload.
_SEARCH_SHARE, _EACH_SHARE = 0.9, 0.7
# Where samples are costly, time is set aside for the runs that race the finalists and for those that confirm a gain.
_FINAL_RUNS, _CONFIRMING_RUNS = 8, 12
_MOST_FOR_FINAL = 0.4  # the greatest share of the time limit that is set aside
_MOST_REPEATS = 1000  # proposals of known configs in one `fill`, so that a strategy that repeats itself cannot hang it
_IN_ORDER = 64  # configs taken in space order. If none of them can be the baseline, the strategy chooses the next
_OVERTIME = 16  # configs that may be tried for a baseline whatever the time


class CandidateQueue:
    """Asks the strategy for configs, builds them ahead within the budget, and hands them to the devices."""

    def __init__(
        self,
        problem: Problem,
        scheduler: Scheduler,
        log: TrialLog,
        builds: Builds,
        twins: Twins,
        started: float,
    ) -> None:
        self._problem, self._scheduler, self._log = problem, scheduler, log
        self._builds, self._twins = builds, twins
        limit, share = problem.options.time_limit, _EACH_SHARE if log.goal.has_many_picks else _SEARCH_SHARE
        self._opened, self._closes = time.monotonic(), None if limit is None else started + share * limit
        self._earlier_s = max((trial.elapsed_s for trial in log.trials.values()), default=0.0)  # of stored trials
        self._queue: dict[Config, Candidate | None] = {}  # in the order admitted; None while it builds
        self._first: deque[Config] = deque()
        self._in_order: Iterator[Config] | None = None
        self._strategy: Strategy | None = None
        self._exhausted_at = -1  # how many trials had ended when the strategy last had nothing to offer
        self._tried_as_baseline = 0
        self._building = 0
        self.runs, self.runs_s = 0, 0.0  # how many candidates have had a first check, and the wall time of those
        self._racing = 0  # candidates that a device has taken

    def open(self, strategy: Strategy, first: Iterable[Config], in_order: bool) -> None:
        """Start with `first`. With `in_order`, go on in space order until there is a baseline."""
        self._strategy = strategy
        self._first.extend(first)
        self._in_order = islice(self._problem.job.space, _IN_ORDER) if in_order else None
        self.fill()

    @property
    def expired(self) -> bool:
        """Whether the time is up. A run goes on until it has one config to offer, or has tried many in vain."""
        if self._closes is None or (self._log.baseline is None and self._tried_as_baseline < _OVERTIME):
            return False
        return time.monotonic() > self._closes - self._final_s() and not self._owes_a_stand_in()

    def _final_s(self) -> float:
        """Return how much sooner the search must end, where a final takes many runs of a slow program."""
        options, baseline = self._problem.options, self._log.baseline
        if not (self._problem.backend.traits.sampling.costly and options.time_limit and baseline and self.runs):
            return 0.0
        runs = _FINAL_RUNS if self._log.best == baseline.variant else _FINAL_RUNS + _CONFIRMING_RUNS
        needed_s = min(_MOST_FOR_FINAL * options.time_limit, runs * self.runs_s / self.runs)
        return max(0.0, needed_s - (1 - _SEARCH_SHARE) * options.time_limit)

    def _owes_a_stand_in(self) -> bool:
        """Return whether a config of a mixed baseline has yet to be tried, so that a workload may have no pick."""
        baseline = self._log.baseline
        return bool(baseline and baseline.stand_ins and not self._log.trials.keys() >= set(baseline.configs))

    @property
    def is_over(self) -> bool:
        return self.expired or not (self._queue or self._racing)

    @property
    def is_disturbing(self) -> bool:
        """Whether builds are under way that would spoil a timing."""
        return self._problem.backend.traits.building.disturbs_timing and self._building > 0

    @property
    def has_work(self) -> bool:
        """Whether a device may take a candidate now."""
        if self.is_disturbing:  # only checks can go on, and in the order admitted, so that a seeded search repeats
            can_check = self._problem.backend.traits.building.beside_checks and self._log.baseline
            return bool(can_check and next(iter(self._queue.values()))) and not self.expired
        return len(self._queue) > self._building and not self.expired

    async def quiet(self) -> None:
        """Wait until no build disturbs timing. Once the time is up, builds are stopped instead."""
        await until(lambda: not self.is_disturbing or self.expired)
        if self.is_disturbing:
            self._builds.abandon()

    def capacity(self) -> int | None:
        """Return how many configs the whole run can afford, if that is known."""
        budget, done, now = self._problem.options.budget, len(self._log.measured), time.monotonic()
        if self._closes is None or done < max(4, self._builds.size):
            return budget
        affordable = len(self._log.trials) + int(done * max(0.0, self._closes - now) / (now - self._opened))
        return affordable if budget is None else min(affordable, budget)

    def trial_cost(self) -> float | None:
        """Return the mean wall time of a trial, stored ones included, if that is known."""
        done = len(self._log.trials)
        if self._problem.backend.traits.building.instant or done < max(4, self._builds.size):
            return None
        return (self._earlier_s + time.monotonic() - self._opened) / done

    def fill(self) -> None:
        """Start as many builds as there is room for."""
        room = 0 if self.expired else self._room()
        repeats = 0
        while room > 0 and repeats < _MOST_REPEATS and (configs := self._propose(room)):
            for config in configs:
                if self._log.knows(config):
                    repeats += 1
                else:
                    self.admit(config)
                    room -= 1
        is_exhausted = self._exhausted_at == len(self._log.measured) and not getattr(self._strategy, "adaptive", True)
        if not self._building and (is_exhausted or self._budget_left <= 0):
            self._builds.wind_down()

    def _room(self) -> int:
        """Return how many more configs to start building now."""
        size, traits = self._builds.size, self._problem.backend.traits
        adaptive = getattr(self._strategy, "adaptive", True)
        waiting = len(self._queue) - self._building + self._racing
        if traits.building.disturbs_timing:  # a whole batch is built, and then measured
            if self._queue or self._racing:
                room = 0
            elif adaptive or (traits.building.beside_checks and self._log.baseline is None):
                room = size
            else:
                room = max(4 * size, traits.sampling.batch)
        elif adaptive:  # run only a little ahead, since the strategy chooses better the more results it has seen
            # With a pick for each workload a batch takes long, and builders would idle meanwhile.
            slow_trials = self._log.goal.has_many_picks and not traits.building.instant
            may_wait = max(size if slow_trials else size // 2, len(self._problem.devices))
            room = size - self._building - max(0, waiting - may_wait)
        else:
            ahead = 2 * size if self._closes else 8 * size  # with no hurry, the builders can choose their order
            room = ahead - self._building if waiting < _MOST_WAITING else 0
        if self._in_order and adaptive and self._log.baseline is None:
            room = min(room, 2 - len(self._queue))
        return int(min(room, self._budget_left))

    @property
    def _budget_left(self) -> float:
        budget = self._problem.options.budget
        return math.inf if budget is None else budget - self.spent - self._log.unfinished

    @property
    def spent(self) -> int:
        """How many of the trials that have ended count towards the budget."""
        trials, free = self._log.trials, self._problem.backend.traits.building.screens_for_free
        return len(trials) - (sum(each.status is Status.SCREENED for each in trials.values()) if free else 0)

    @property
    def has_a_rate(self) -> bool:
        """Whether a trial besides the baseline's has ended, so that the time left can be guessed."""
        return self.spent > 1

    def _propose(self, count: int) -> list[Config]:
        assert self._strategy is not None
        if self._first:
            return [self._first.popleft()]
        if self._in_order and self._log.baseline is None and (following := list(islice(self._in_order, count))):
            return following
        if self._exhausted_at == len(self._log.measured):
            return []
        asked = [Config(config) for config in self._strategy.ask(count)[:count]]
        if not asked:
            self._exhausted_at = len(self._log.measured)
        for config in asked:
            if config not in self._problem.job.space:
                raise InputError(f"the strategy asked for {config.label}, which is not in the space.")
        return asked

    def admit(self, config: Config) -> None:
        """Put a config in the queue, and start its build."""
        self._log.expect(config)
        self._prepare(config, None)

    def _prepare(self, config: Config, candidate: Candidate | None) -> None:
        self._queue[config] = None
        self._building += 1
        self._scheduler.spawn(self._build(config, candidate))

    async def _build(self, config: Config, candidate: Candidate | None) -> None:
        candidate = candidate or await self._builds.candidate(config)
        if self._twins.are_due(candidate) and not self.expired:
            await self._twins.add_all(candidate)
        self._queue[config] = candidate
        self._building -= 1
        failures = (each for each in candidate.builds.values() if isinstance(each, Failure))
        refusals = [each for each in failures if each.status is Status.SCREENED]
        is_free = self._problem.backend.traits.building.screens_for_free and not self._may_be_awaited(config)
        if is_free and len(refusals) == len(candidate.builds):  # it need not wait for a device
            del self._queue[config]
            self._log.finish([candidate], refusals[0])
        self.fill()

    def _may_be_awaited(self, config: Config) -> bool:
        """Return whether `next_in_order` may be waiting for a config, to try it as the baseline."""
        default = self._problem.default
        return not self._log.baseline and (default in (None, config) or default in self._log.trials)

    def take(self) -> Candidate | None:
        """Hand a built candidate to a device, which calls `release` when its trial ends."""
        for config, candidate in self._queue.items():
            if candidate and self._twins.are_due(candidate):
                self._prepare(config, candidate)
        candidate = next(filter(None, self._queue.values()), None) if self.has_work else None
        if candidate:
            del self._queue[candidate.config]
            self._racing += 1
        return candidate

    def release(self, count: int) -> None:
        self._racing -= count

    def share(self) -> int:
        """Return how many candidates one race may hold, so that no device idles while another has a queue."""
        built = len(self._queue) - self._building + self._racing
        return min(self._problem.backend.traits.sampling.batch, math.ceil(built / len(self._problem.devices)))

    async def next_in_order(self) -> Candidate | None:
        """Return the candidate that was admitted first, once it is built; None if no config or no time is left."""
        self.fill()
        if not self._queue:
            return None
        config = next(iter(self._queue))
        await until(lambda: (self._queue[config] and self.has_work) or self.expired)
        if self.expired:
            return None
        self._tried_as_baseline += 1
        return self._queue.pop(config)

    def put_back(self, candidates: Iterable[Candidate]) -> None:
        self._queue = {**{candidate.config: candidate for candidate in candidates}, **self._queue}
