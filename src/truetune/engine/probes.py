"""Checks on sizes that were not tuned."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from truetune.core.config import Config
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.engine.candidate import Candidate
from truetune.engine.device import DeviceWorker, OutOfMemory
from truetune.engine.engine import Engine
from truetune.engine.problem import Problem
from truetune.engine.tasks import until, wait
from truetune.engine.trials import TrialLog
from truetune.engine.validate import ValidateStage

_FEWEST_SIZES = 32  # that may be made; with more tuned workloads, as many as those
_TRIED = 3  # of the sizes that a config may be checked on
_DOUBTS = 2  # once so many sizes of a kind could not be served, no more of that kind are tried


class Probes:
    """Remembers each size that it has made, and how each config did on it."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._most = max(_FEWEST_SIZES, len(problem.workloads)) * problem.backend.traits.checking.verifies
        self._made: dict[Workload, Workload] = {}  # each with its case's shapes
        self._useless: set[Workload] = set()
        self._doubts: Counter[object] = Counter()
        self._compares: dict[Workload, bool] = {}  # whether right outputs are known there
        self._outcomes: dict[tuple[Config, Workload], Failure | None] = {}
        self._passed: set[Config] = set()
        self.unserved: list[str] = []
        self.warnings: list[str] = []

    async def prepare(self, likely: Iterable[tuple[Config, Sequence[Workload], str]]) -> None:
        """Make the cases that are likely to be wanted, while all cores build for them."""
        engine, builds = self._engine, []
        for config, sizes, near in likely:
            for size in filter(None, [self._size_for(config, sizes)]):
                for each in (config, self._log.standings.baseline.config_on(near)):
                    builds.append(engine.scheduler.spawn(engine.builds.runnables(each, [size])))
                await until(lambda: True)  # lets those builds start before the next case is made
        for build in builds:
            await wait(build)

    async def failure(self, config: Config, groups: Sequence[Sequence[Workload]], near: str) -> Workload | None:
        """Check a config on a size of each group, and return one that it fails on.

        If that leaves it with no check on any untuned size, it gets one on a size that was made for others.
        """
        sizes = [size for group in groups if (size := self._size_for(config, group))]
        if not sizes and config not in self._passed:
            alike = sorted(self._made, key=lambda each: -len(set(each.label.split()) & set(near.split())))
            sizes = [size for size in [self._size_for(config, alike)] if size]
        for size in sizes:
            if (config, size) not in self._outcomes:
                self._outcomes[config, size] = await self._check(config, size, near)
            if self._outcomes[config, size]:
                return size
            self._passed.add(config)
        return None

    def give_up_on(self, size: Workload) -> None:
        """Take it that the op does not support a size, as no config is right on it."""
        self._drop(size)
        self.unserved.append(size.label)

    def _drop(self, size: Workload) -> None:
        self._useless.add(size)
        self._doubts[self._kind(size)] += 1

    def _kind(self, size: Workload) -> object:
        """Return which axes have a value that was not tuned, and whether that is odd."""
        tuned = self._problem.info.workloads.values()
        new = [(name, value) for name, value in size.values.items() if all(each[name] != value for each in tuned)]
        return tuple((name, isinstance(value, int) and value % 2) for name, value in new)

    def _size_for(self, config: Config, sizes: Iterable[Workload]) -> Workload | None:
        allowed = (
            each for each in sizes if each not in self._useless and not self._problem.breaks_a_rule(config, each)
        )
        for size in islice(allowed, _TRIED):
            if size not in self._made and len(self._made) < self._most and self._doubts[self._kind(size)] < _DOUBTS:
                if made := self._problem.cases.add(size):
                    self._made[size] = made
                else:
                    self._useless.add(size)
            if size in self._made:
                return self._made[size]
        return None

    async def _check(self, config: Config, size: Workload, near: str) -> Failure | None:
        engine, worker = self._engine, self._worker
        candidate = await engine.recall(self._log.trials[config].variant)
        if candidate.config != config:  # they are alike on the tuned sizes, but need not be on this one
            builds = {label: candidate.builds[label] for label in self._problem.workloads}
            candidate = replace(candidate, config=config, builds=builds, passed=dict(candidate.passed))
        await self._build(candidate, config, size)
        try:
            if size not in self._compares:
                self._compares[size] = await self._has_right_outputs(size, near)
            return await ValidateStage(self._problem, engine, worker, candidate).run_untuned(
                size.label, self._compares[size]
            )
        except OutOfMemory:
            self._drop(size)
            return None

    async def _has_right_outputs(self, size: Workload, near: str) -> bool:
        base = await self._engine.baseline_on(self._worker)
        await self._build(base, self._log.standings.baseline.config_on(near), size)
        if not self._problem.adopts:
            return True
        outcome = await self._engine.check(self._worker, base, size.label, adopt=True)
        if isinstance(outcome, Failure):
            cause = "cannot run" if outcome.status is Status.SCREENED else "fails"
            self.warnings[:] = [
                f"On some sizes that were not tuned, such as {size.label}, no values were compared: "
                f"the baseline {cause} there, and there is no reference."
            ]
        return not isinstance(outcome, Failure)

    async def _build(self, candidate: Candidate, config: Config, size: Workload) -> None:
        if size.label not in candidate.builds:
            candidate.builds |= (await self._engine.builds.runnables(config, [size]))[0]
