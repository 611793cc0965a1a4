"""Judging configs by their agreement, where neither a reference nor a trusted default gives the right output."""

import math
from collections.abc import Container, Iterable, Sequence

from truetune.core.config import Config
from truetune.core.record import Baseline
from truetune.core.trial import Failure, Status, Trial
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem


def family(config: Config, launch_options: Container[str]) -> Config:
    """Return a config without its launch options. Configs of one family share their faults, so they count once.

    >>> family(Config({"BLOCK": 64, "num_warps": 4}), ["num_warps"]).label
    'BLOCK=64'
    """
    return Config({name: value for name, value in config.items() if name not in launch_options})


def witnesses(pick: Config, configs: Sequence[Config], launch_options: Container[str]) -> list[Config]:
    """Return the one or two configs that a pick is compared with on a new case.

    They are the first of another family, and the one with the smallest numbers, which is least likely to drop a tail.

    >>> configs = [Config({"BLOCK": size}) for size in (128, 256, 64, 16)]
    >>> [each["BLOCK"] for each in witnesses(configs[1], configs, ())]
    [128, 16]
    """

    def size(config: Config) -> int:
        return math.prod(each for each in family(config, launch_options).values() if type(each) is int and each > 0)

    others = [each for each in configs if each != pick]
    unlike = [each for each in others if family(each, launch_options) != family(pick, launch_options)]
    return list(dict.fromkeys([unlike[0], min(unlike, key=size)])) if unlike else others[:1]


def rests_on_agreement(problem: Problem, baseline: Baseline, workload: str) -> bool:
    """Return whether only other configs vouch for the baseline's output on a workload."""
    if baseline.verified == "reference":
        return False
    trusts_the_default = not problem.backend.traits.checking.partial_writes
    return problem.adopts and not (trusts_the_default and baseline.config_on(workload) == problem.default)


def has_disputes(problem: Problem, log: TrialLog) -> bool:
    """Return whether some configs are wrong in a job that has only their agreement to go by."""
    if log.baseline and not any(rests_on_agreement(problem, log.baseline, each) for each in log.baseline.workloads):
        return False
    statuses = {trial.status for trial in log.trials.values()}
    statuses |= {failure.status for trial in log.trials.values() for failure in trial.failures.values()}
    return problem.adopts and Status.WRONG in statuses


class Splits:
    """Finds where the configs are split on the right output. There, even those that passed cannot be trusted."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog) -> None:
        self._problem, self._engine, self._log = problem, engine, log
        self._tested: set[tuple[str, str]] = set()  # variants, each with a workload, that `_refute` has checked
        self._refuted: set[str] = set()  # variants that are wrong by themselves, and so have no vote

    async def fail(self, worker: DeviceWorker) -> bool:
        """Fail the configs that passed wherever there is a split, and return whether any was failed."""
        log, setbacks = self._log, self._log.setbacks
        if not self._find():
            return False
        await self._refute(worker)
        for workload, failure in self._find().items():
            for variant in {trial.variant for trial in log.trials.values()}:
                log.fail_on(variant, workload, failure)
        return log.setbacks > setbacks

    def _find(self) -> dict[str, Failure]:
        """Return the split of each group of workloads that has one, by its first workload."""
        problem, log = self._problem, self._log
        if (baseline := log.baseline) is None:
            return {}
        trials = [trial for trial in log.trials.values() if trial.variant not in self._refuted]
        doubted = [label for label in baseline.workloads if rests_on_agreement(problem, baseline, label)]
        return {
            label: failure
            for label, *_ in log.goal.groups_among(doubted)
            if (failure := _split(problem, [(trial, trial.failures.get(label, trial)) for trial in trials]))
        }

    async def _refute(self, worker: DeviceWorker) -> None:
        """Find the variants that are wrong whatever others give, as a partial reference or their poison shows."""
        if self._problem.backend.traits.checking.partial_writes:  # there is no reference, and old values may show
            return
        for workload, _ in worker.baseline.refuted if worker.baseline else ():
            if trial := self._log.baseline_trial(workload):
                self._refuted.add(trial.variant)
        for variant, trial in {trial.variant: trial for trial in self._log.trials.values()}.items():
            wrong_on = [label for label, failure in trial.failures.items() if failure.status is Status.WRONG]
            for label in self._log.standings.workloads if trial.status is Status.WRONG else wrong_on:
                if variant in self._refuted or (variant, label) in self._tested:
                    continue
                candidate = await self._engine.build(trial.config)
                outcome = await self._engine.first_check(worker, candidate, label, adopt=True)
                self._tested.add((variant, label))
                if isinstance(outcome, Failure) and outcome.status is Status.WRONG:
                    self._refuted.add(variant)


def _split(problem: Problem, outcomes: Sequence[tuple[Trial, Trial | Failure]]) -> Failure | None:
    """Return the failure for all configs if they are split, else None. Each family has one vote.

    They are not split if those that passed outnumber the rest, and at most one of the rest gives other values. Any
    number may write less of the outputs.
    """
    checking = problem.backend.traits.checking

    def votes(trials: Iterable[Trial]) -> int:
        by_variant = {trial.variant: trial.config for trial in trials}
        return len({family(config, checking.launch_options) for config in by_variant.values()})

    passed = [trial for trial, outcome in outcomes if outcome.status is Status.OK]
    differing = (Status.WRONG, Status.UNWRITTEN) if checking.partial_writes else (Status.WRONG,)
    dissent = [(trial, outcome) for trial, outcome in outcomes if outcome.status in differing]
    other_values = [trial for trial, outcome in dissent if outcome.status is Status.WRONG]
    if not passed or (votes(other_values) <= 1 and votes(passed) > votes(trial for trial, _ in dissent)):
        return None
    first, outcome = dissent[0]
    split = f"the configs are split, {len(passed):,} against {len(dissent):,}, and nothing shows which are right."
    return Failure(Status.WRONG, f"{split} For {first.config.label}, {outcome.detail}")
