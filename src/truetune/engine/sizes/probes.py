"""Checks on sizes that were not tuned."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.engine.decide.validate import ValidateStage
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import until, wait

_MOST_FAILURES = 32  # after so many on one size, no other config is tried on it


def is_fault(failure: Failure) -> bool:
    """Return whether a failure shows a config to be broken, and not just slow or too large for the device."""
    return failure.status not in (Status.SCREENED, Status.TIMEOUT)


@contextmanager
def _job_may_refuse() -> Iterator[None]:
    """Ignore an error of the job's own functions. A fault of the machine says nothing of a size, and ends the run."""
    try:
        yield
    except InputError as error:
        stop_if_raised(error)


class Probes:
    """Remembers each size that it has made, and how each config did on it. `near` is always a tuned workload.

    A job need not expect sizes that it does not name. Where one of its functions raises, nothing is known of the size.
    """

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._made: dict[Workload, Workload | None] = {}  # each with its case's shapes; None if it is of no use
        self._adopted: set[Workload] = set()
        self._failed: Counter[Workload] = Counter()
        self.passed: set[tuple[Config, Workload]] = set()
        self.failures: dict[tuple[Config, Workload], tuple[Failure, Workload]] = {}  # each with its `near`

    def allowed(self, config: Config, sizes: Iterable[Workload]) -> Iterator[Workload]:
        """Yield the sizes on which a config keeps the rules."""
        for size in sizes:
            is_allowed = False
            with _job_may_refuse():
                is_allowed = not self._problem.breaks_a_rule(config, size)
            if is_allowed:
                yield size

    def baseline_for(self, size: Workload, near: Workload) -> Config:
        """Return the config that stands for the op on a size: the baseline's or, if a rule bars that, a stand-in."""
        baseline = self._log.standings.baseline
        own = baseline.config_on(near.label)
        return next((each for each in (own, *baseline.configs) if any(self.allowed(each, [size]))), own)

    @property
    def unserved(self) -> list[str]:
        """The sizes on which every config that was tried is broken."""
        right = {size for _, size in self.passed}
        broken = (size for (_, size), (failure, _) in self.failures.items() if is_fault(failure))
        return list(dict.fromkeys(size.label for size in broken if size not in right))

    async def prepare(self, likely: Iterable[tuple[Config, Workload, Workload]]) -> None:
        """Make the cases that are likely to be wanted, while all cores build for them."""
        builds = []
        for config, size, near in likely:
            if made := self._make(size):
                for each in (config, self.baseline_for(size, near)):
                    builds.append(self._engine.scheduler.spawn(self._build_ahead(each, made)))
                await until(lambda: True)  # lets those builds start before the next case is made
        for build in builds:
            await wait(build)

    async def passes(self, config: Config, size: Workload, near: Workload) -> bool:
        """Return whether a config is right on a size. If not, `failures` says why, unless it could not be checked."""
        if (config, size) not in self.passed and (config, size) not in self.failures and (made := self._make(size)):
            try:
                await self._check(config, made, near)
            except InputError as error:  # which may also mean that the case is too large for the device
                stop_if_raised(error)
                self._made[size] = None
        return (config, size) in self.passed

    def is_hopeless(self, config: Config, size: Workload) -> bool:
        """Return whether so many configs have failed on a size that this one is not worth trying."""
        return self._failed[size] >= _MOST_FAILURES and (config, size) not in self.passed

    def _make(self, size: Workload) -> Workload | None:
        if size not in self._made:
            self._made[size] = self._problem.cases.add(size)
        return self._made[size]

    async def _build_ahead(self, config: Config, size: Workload) -> None:
        with _job_may_refuse():
            await self._engine.builds.runnables(config, [size])

    async def _check(self, config: Config, size: Workload, near: Workload) -> None:
        engine = self._engine
        candidate, base = await engine.recall(self._log.trials[config].variant), await engine.baseline_on(self._worker)
        if candidate.config != config:  # they are alike on the tuned sizes, but need not be on this one
            builds = {label: candidate.builds[label] for label in self._problem.workloads}
            candidate = replace(candidate, config=config, builds=builds, passed=dict(candidate.passed))
        limit_s = engine.hang_limit([candidate, base], near.label)
        await self._build(candidate, config, size)
        await self._build(base, baseline := self.baseline_for(size, near), size)
        if self._problem.adopts and size not in self._adopted:
            outcome = await engine.check(self._worker, base, size.label, limit_s, adopt=True)
            if isinstance(outcome, Failure):
                self._note(baseline, size, near, outcome)
                self._made[size] = None  # no right outputs are known there
                return
            self._adopted.add(size)
        stage = ValidateStage(self._problem, engine, self._worker, candidate)
        self._note(config, size, near, await stage.run_untuned(size.label, compares=True, limit_s=limit_s))

    def _note(self, config: Config, size: Workload, near: Workload, failure: Failure | None) -> None:
        if failure:
            self.failures[config, size] = failure, near
            self._failed[size] += 1
        else:
            self.passed.add((config, size))

    async def _build(self, candidate: Candidate, config: Config, size: Workload) -> None:
        if size.label not in candidate.builds:
            candidate.builds |= (await self._engine.builds.runnables(config, [size]))[0]
