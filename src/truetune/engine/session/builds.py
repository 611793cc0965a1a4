"""Screening and building: from a config to a candidate."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from truetune.core.backend import NO_CODE, Artifact, Runnable
from truetune.core.config import Config
from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.units import duration
from truetune.core.worker import Shrinks, Worker
from truetune.core.workload import Workload
from truetune.engine.session.build_order import BuildOrder
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.problem import Problem
from truetune.engine.session.remote import Builder
from truetune.engine.session.tasks import Scheduler, until, wait
from truetune.keys.digest import digest
from truetune.toolchain.cache import BuildCache

T = TypeVar("T")
_Built = dict[str, Artifact | Failure]  # by build key

_KEPT = 256  # artifacts in memory; others come back from the build cache
_PATIENCE = 10  # a build may take this many times the slowest that succeeded


def _may_be_a_mishap(failure: Failure) -> bool:
    return failure.status is Status.TIMEOUT or failure.may_be_outside


class Builds:
    """Builds configs on a pool of workers, which `start` gives. Configs with the same build key share one build."""

    def __init__(self, problem: Problem, scheduler: Scheduler, start: Callable[[], Worker], cached: bool) -> None:
        self._cache = BuildCache() if cached else None  # a hit here saves starting a builder
        self._problem, self._scheduler, self._start = problem, scheduler, start
        self._worker = start()
        self._artifacts: OrderedDict[str, Future[_Built]] = OrderedDict()
        self._slowest_s: float | None = None
        self._running = 0
        self._has_begun = False  # see `_is_left_to_the_measurer`
        self.size = self._worker.size  # how many builds run at once
        enough = (problem.info.size or self.size) >= self.size  # configs to keep every builder busy
        self._whole_config = problem.backend.traits.building.whole_config and enough
        self._order = self._new_order()
        self.count = 0  # builds so far, cached ones included
        self.seconds = 0.0  # spent compiling, summed over the builders
        self.least_limit_s = problem.backend.build_limit_s(problem.options.trial_timeout)

    @property
    def use_the_device(self) -> bool:
        """Whether a build is under way that launches on the device, as one that fills a library's cache does."""
        return self._running > 0 and self._problem.backend.traits.building.gives == "a warm cache"

    def _new_order(self) -> BuildOrder:
        # Builds are not reordered if launches keep the caller's thread too busy to start the next, nor if checks run
        # beside them, since those take the candidates in order.
        traits = self._problem.backend.traits
        as_asked = traits.hosting.in_process or traits.building.beside_checks
        return BuildOrder(sys.maxsize if as_asked else self.size + self.size // 2 + 1)

    async def candidate(self, config: Config) -> Candidate:
        builds, identity = await self.runnables(config, self._problem.job.workloads)
        if identity and (untimed := self._problem.untimed_identity(config)):
            identity = digest(identity, untimed)[:16]
        return Candidate(config, self._problem.signature(config), identity, builds)

    async def runnables(
        self, config: Config, workloads: Sequence[Workload]
    ) -> tuple[dict[str, Runnable | Failure], str]:
        """Return a config's builds by workload label, and a hash of their binaries and launches."""
        problem = self._problem
        screened = {each.label: problem.screen(config, each) for each in workloads}
        keys = {each: problem.build_key(config, each) for each in workloads if not screened[each.label]}
        wanted: dict[str, Workload] = {}  # the first workload with each build key
        for workload, key in keys.items():
            wanted.setdefault(key, workload)
        started = self._started(config, wanted)
        builds: dict[str, Runnable | Failure] = {label: failure for label, failure in screened.items() if failure}
        identity = []
        for workload, key in keys.items():
            built = (await wait(started[key]))[key]
            if isinstance(built, Artifact):
                launch = problem.backend.launch(config, workload)
                set_up = [config[name] for name in problem.backend.set_up_by() if name in config]
                identity.append((workload.label, built.digest, digest(launch, set_up)))
                built = replace(built, usage=problem.backend.usage(built, launch, problem.devices[0]))
                builds[workload.label] = problem.screen(config, workload, built) or Runnable(config, built, launch)
            else:
                builds[workload.label] = built
        return builds, digest(sorted(identity))[:16] if identity else ""

    async def request(self, action: Callable[[Builder, Runnable], T], runnable: Runnable) -> T | None:
        """Have a builder do further work on a build. Return None if that crashes or takes too long."""
        with suppress(CandidateError):
            return await wait(self._worker.submit(action, runnable, limit_s=self._limit_s()))
        return None

    def _started(self, config: Config, wanted: Mapping[str, Workload]) -> dict[str, Future[_Built]]:
        """Start the builds that have not been started before, and return the futures of all, by build key."""
        new = {key: workload for key, workload in wanted.items() if key not in self._artifacts}
        groups = [new] if self._whole_config and new else [{key: workload} for key, workload in new.items()]
        for group in groups:
            self._artifacts.update(dict.fromkeys(group, self._scheduler.spawn(self._build(config, group))))
        started = {key: self._artifacts[key] for key in wanted}
        while len(self._artifacts) > _KEPT:
            self._artifacts.popitem(last=False)
        return started

    def _limit_s(self) -> float:
        return max(self.least_limit_s, _PATIENCE * (self._slowest_s or 0.0))

    async def _build(self, config: Config, wanted: Mapping[str, Workload]) -> _Built:
        """Take what the cache has, and build the rest. A build that timed out or was killed gets a second try."""
        gives = self._problem.backend.traits.building.gives
        if gives == "nothing" or (gives == "a warm cache" and self._problem.devices[0].exclusive):
            found: _Built = dict.fromkeys(wanted, NO_CODE)  # no builder could open such a device
        elif gives == "a warm cache" and self._is_left_to_the_measurer():
            found = dict.fromkeys(wanted, NO_CODE)
            self._help_the_measurer(config, wanted)
        else:
            found = {key: cached for key in wanted if self._cache and (cached := self._cache.get(key))}
        if found:
            self.count += len(found)
            self._slowest_s = self._slowest_s or 0.0
        missing = {key: workload for key, workload in wanted.items() if key not in found}
        if not missing:
            return found
        worker, limit_s = self._worker, self._limit_s()
        built = await self._attempt(config, missing, limit_s * len(missing))
        if gives != "code":
            return dict.fromkeys(wanted, NO_CODE)
        for key, outcome in built.items():
            if not (isinstance(outcome, Failure) and _may_be_a_mishap(outcome)):
                continue
            if outcome.status is Status.TIMEOUT:
                # The limit may have been set before any build had shown how long they take.
                await until(lambda: self._slowest_s is not None or not self._running)
                limit_s = max(limit_s, _PATIENCE * self.least_limit_s if self._slowest_s is None else self._limit_s())
            if worker is self._worker:  # else the builds were abandoned
                built |= await self._attempt(config, {key: wanted[key]}, limit_s)
        return found | built

    def _is_left_to_the_measurer(self) -> bool:
        """Return whether to skip a build that would run on the device, and only fill a library's cache.

        The first is skipped: the measuring worker would idle meanwhile, and compiling there also starts the library's
        compiler in it.
        """
        is_first, self._has_begun = not self._has_begun, True
        return is_first and self._problem.backend.traits.building.opens_gpu

    def _help_the_measurer(self, config: Config, wanted: Mapping[str, Workload]) -> None:
        """Build for its later workloads meanwhile, from the last, since each may need other kernels. Nothing waits."""
        for key in reversed(list(wanted)[1:]):
            if not (self._cache and self._cache.get(key)):
                self._scheduler.spawn(self._attempt(config, {key: wanted[key]}, self._limit_s()))

    async def _attempt(self, config: Config, wanted: Mapping[str, Workload], limit_s: float) -> _Built:
        self._running += 1
        order, seconds = self._order, 0.0
        await order.enter(config)
        try:
            built, seconds = await wait(self._worker.submit(Builder.build, config, wanted, limit_s=limit_s))
        except CandidateError as error:
            failure = Failure(Status.BUILD_FAILED, f"the compiler crashed: {error.failure.detail}", may_be_outside=True)
            if error.failure.status is Status.TIMEOUT:
                failure = Failure(Status.TIMEOUT, f"the compiler ran past its limit of {duration(limit_s)}.", limit_s)
            return dict.fromkeys(wanted, failure)
        finally:
            self._running -= 1
            if order is self._order:
                order.leave(config, seconds)
        self.count += len(built)
        self.seconds += seconds
        if any(isinstance(outcome, Artifact) for outcome in built.values()):
            self._slowest_s = max(self._slowest_s or 0.0, seconds)
        return built

    def wind_down(self) -> None:
        """Let idle builders end now, if that is slow. Call this once few builds are still to come."""
        if self._problem.backend.traits.building.opens_gpu and isinstance(self._worker, Shrinks):
            self._worker.shrink()

    def abandon(self) -> None:
        """Stop the builds under way, so that they cannot disturb the timing that follows."""
        if self._running:
            self._artifacts = OrderedDict(item for item in self._artifacts.items() if item[1].done())
            self._worker.close()
            self._worker, self._order = self._start(), self._new_order()

    def close(self) -> None:
        self._worker.close()
