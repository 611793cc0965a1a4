"""Where no reference gives the right output, and no default is trusted to, the configs' agreement must show it."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence

from truetune.core.config import Config
from truetune.core.record import Baseline
from truetune.core.trial import Failure, Status, Trial
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem

SPLIT = "The configs do not agree. Give a reference or a default that is right, or remove the wrong configs."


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


def _splits(problem: Problem, log: TrialLog, refuted: Container[str] = ()) -> Iterator[tuple[str, Failure]]:
    """Yield each workload on which too many configs differ from those that passed. `refuted` variants do not count."""
    if (baseline := log.baseline) is None:
        return
    doubted = [each for each in baseline.workloads if rests_on_agreement(problem, baseline, each)]
    for workload in doubted if problem.job.each else doubted[:1]:
        trials = [trial for trial in log.trials.values() if trial.variant not in refuted]
        if failure := _split(problem, [(trial, trial.failures.get(workload, trial)) for trial in trials]):
            yield workload, failure


def may_be_split(problem: Problem, log: TrialLog) -> bool:
    return any(_splits(problem, log))


async def fail_splits(problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
    """Fail the configs that passed, wherever too many others differ from them."""
    refuted = await _refuted(problem, engine, log, worker) if may_be_split(problem, log) else ()
    for workload, failure in list(_splits(problem, log, refuted)):
        for variant in {
            trial.variant for trial in log.trials.values() if not log.has_failed(trial.variant, [workload])
        }:
            if problem.job.each:
                log.fail_on(variant, workload, failure)
            else:
                log.disqualify(variant, failure)


async def _refuted(problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> set[str]:
    """Return the variants that are wrong whatever others give: by a reference for some outputs, or by their poison."""
    refuted: set[str] = set()
    if problem.backend.traits.checking.partial_writes:  # there is no reference, and old values may rightly show
        return refuted
    for trial in {trial.variant: trial for trial in log.trials.values()}.values():
        wrong_on = [label for label, failure in trial.failures.items() if failure.status is Status.WRONG]
        if workloads := log.standings.workloads if trial.status is Status.WRONG else wrong_on:
            candidate = await engine.build(trial.config)
            outcomes = [await engine.first_check(worker, candidate, each, adopt=True) for each in workloads]
            if any(isinstance(each, Failure) and each.status is Status.WRONG for each in outcomes):
                refuted.add(trial.variant)
    return refuted


def _split(problem: Problem, outcomes: Sequence[tuple[Trial, Trial | Failure]]) -> Failure | None:
    """Those that passed must outnumber the rest, of which only one may have other values. Others may write less."""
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
