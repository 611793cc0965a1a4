"""The picks that `check` judges, each with the default and its nearest rivals, as the store has them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truetune.core.checked import Checked
from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.errors import InputError, suggest
from truetune.core.record import Pick, Record
from truetune.core.trial import Trial
from truetune.engine.explore.earlier import difference, has_changed
from truetune.engine.session.problem import Problem
from truetune.stats.insight import score_interval
from truetune.stats.score import loses_too_much, rank, scored_trials
from truetune.store import Store

_RIVALS = 3


@dataclass
class StoredPick:
    """The job's pick, or one workload's."""

    checked: Checked
    workload: str | None
    # The configs to race: the default, the pick and its rivals. Each has the most that it may have led the pick by when
    # it was tuned. Empty if the pick has left the space.
    leads: dict[Config, float]


def stored_picks(problem: Problem, record: Record, changed: bool) -> list[StoredPick]:
    assert record.pick
    picks: Mapping[Any, Pick] = record.pick.each or {None: record.pick}
    trials, checks = scored_trials(record), []
    workloads = {each.label: each for each in problem.job.workloads}
    for label, pick in picks.items():
        if pick.best is None or (label is not None and label not in workloads):
            continue
        checked = Checked(problem.job.name, problem.info.device, pick.best, "ok", "", changed, stored_times=pick.times)
        if problem.offers(pick.best) and not (label and problem.breaks_a_rule(pick.best, workloads[label])):
            own = trials if label is None else [_scored_on(each, label) for each in trials if label in each.speedups]
            checks.append(StoredPick(checked, label, _leads(problem, record, pick, own)))
        else:
            detail = "the job's space no longer holds it."
            checks.append(StoredPick(replace(checked, status="not_in_space", detail=detail), label, {}))
    if missing := [label for label in workloads if record.pick.each and label not in picks]:
        raise InputError(f"the store has no pick for {problem.job.name} on {missing[0]}. Tune it first.")
    if not checks:
        raise InputError(f"the store has no pick for any workload of {problem.job.name}. Tune it first.")
    return checks


def _scored_on(trial: Trial, workload: str) -> Trial:
    speedup = trial.speedups[workload]
    return replace(trial, score=speedup, partial=False, speedups={workload: speedup})


def last_tuning(problem: Problem, store: Store) -> tuple[Record, bool]:
    """Return the job's own record or else the latest of its name and device, and whether the job has changed."""
    info = problem.info
    if (own := store.find(problem.key)) and _has_pick(record := own.record()):
        return record, False
    picked = [record for each in store.jobs(info.name) if _has_pick(record := each.record())]
    here = [record for record in picked if record.info.device == info.device]
    if here:
        record = min(here, key=lambda each: difference(each.info, info))
        return record, has_changed(record.info, info)
    if picked:
        hint = f"It has one for {picked[0].info.device}."
    elif store.jobs(info.name):
        hint = "Its tuning was cut short, or no config passed."
    else:
        hint = suggest(info.name, {each.record().info.name for each in store.jobs()})
    raise InputError(f"the store has no pick for {info.name} on {info.device}. {hint} Tune it first, or give --db.")


def _has_pick(record: Record) -> bool:
    return record.pick is not None and bool(record.pick.configs)


def _leads(problem: Problem, record: Record, stored: Pick, trials: Sequence[Trial]) -> dict[Config, float]:
    """Return the default, the pick and the next best, each with the most that it may have led the pick by."""
    assert stored.best is not None
    pick, passed = stored.best, [trial for trial in sorted(trials, key=rank) if trial.score and not trial.partial]
    taken = {trial.variant for trial in passed if trial.config in (pick, problem.default)}
    rivals: list[Config] = []
    for trial in passed:
        is_eligible = trial.variant not in taken and not loses_too_much(trial.speedups, record.info.max_slowdown)
        if stored.objective == TIME and len(rivals) < _RIVALS and is_eligible and problem.offers(trial.config):
            taken.add(trial.variant)
            rivals.append(trial.config)
    failed_before = stored.verdict == "default_failed" and problem.default == record.info.default
    default = [] if problem.default is None or failed_before else [problem.default]
    field = [*default, pick, *rivals]
    own = replace(record, rounds=[each for each in record.rounds if each.workload in stored.times])
    scores = {trial.config: score_interval(own, trial) for trial in passed if trial.config in field}
    return {each: scores[each].high / scores[pick].low if scores.keys() >= {each, pick} else 1.0 for each in field}
