"""Is a stored pick still right? Only it, the default and its nearest rivals are built, checked and timed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.errors import InputError, suggest
from truetune.core.record import Pick, Record
from truetune.core.trial import Failure, Status, Trial
from truetune.core.units import duration
from truetune.core.worker import WorkerGone
from truetune.engine.api import prepare
from truetune.engine.baseline import BaselineStage
from truetune.engine.candidate import Candidate
from truetune.engine.engine import Engine, unstored_engine
from truetune.engine.options import Options
from truetune.engine.problem import Problem
from truetune.engine.trials import TrialLog
from truetune.engine.validate import ValidateStage, Validation
from truetune.inputs.job import Job
from truetune.measure.race import Stage
from truetune.stats.insight import score_interval
from truetune.stats.samples import center, noise
from truetune.stats.score import loses_too_much, rank, scored_trials
from truetune.stats.verdict import Gain, gain
from truetune.store import Store
from truetune.workers.local import LocalCluster, usable_cores

_RIVALS = 3
_LOSSES = 3  # in a row, each in a fresh worker, since where code and data land in memory changes times
_SLOWER = 1.25  # than when it was tuned. That is worth a warning only: it was not measured side by side


@dataclass(frozen=True)
class Checked:
    """`status` is ok, lost, not_in_space, or the pick's failure. Times are in seconds, by workload label."""

    job: str
    device: str
    pick: Config
    status: str
    detail: str
    changed: bool  # the source, compiler, driver or inputs differ from those it was tuned with
    verified: str = "none"
    times: Mapping[str, float] = field(default_factory=dict)
    stored_times: Mapping[str, float] = field(default_factory=dict)
    compared: Sequence[Config] = ()
    warnings: Sequence[str] = ()
    seconds: float = 0.0
    picks: Mapping[str, "Checked"] = field(default_factory=dict)  # by workload, where each has its pick

    def to_dict(self) -> dict[str, Any]:
        """Return it as `--json` prints it."""
        return {
            "ok": self.status == "ok",
            "job": self.job,
            "device": self.device,
            "pick": self.pick,
            "status": self.status,
            "detail": self.detail,
            "changed": self.changed,
            "verified": self.verified,
            "times": self.times,
            "stored_times": self.stored_times,
            "compared": self.compared,
            "warnings": self.warnings,
            "seconds": self.seconds,
        } | (
            {"picks": [{"workload": label, **each.to_dict()} for label, each in self.picks.items()]}
            if self.picks
            else {}
        )


@dataclass
class _Check:
    """One pick to check: the job's, or one workload's."""

    checked: Checked
    workload: str | None
    leads: dict[Config, float]  # the default, the pick and its rivals, each with its greatest possible lead when tuned


def check_each(job: Job, options: Options, store: Store) -> Iterator[Checked]:
    """Check a job's last pick on each model of device. The store is only read."""
    started, cluster = time.monotonic(), LocalCluster(spares=False)
    for problem in prepare(job, options, cluster):
        record, changed = _last_tuning(problem, store)
        assert record.pick
        if record.info.each and not problem.job.each:  # it was tuned with --each
            own = prepare(job, replace(options, each=True), cluster)
            problem = next(each for each in own if each.devices == problem.devices)
            record, changed = _last_tuning(problem, store)
        checks = _checks(problem, record, changed)
        configs = list(dict.fromkeys(config for each in checks for config in each.leads))
        if configs:
            jobs = options.jobs or min(len(configs), usable_cores())
            narrowed = replace(problem, options=replace(options, budget=len(configs), jobs=jobs))
            with unstored_engine(narrowed, cluster) as (engine, log):
                found = _Recheck(narrowed, engine, log, record).run(checks, configs)
        else:
            found = [each.checked for each in checks]
        checked = _together(checks, found) if record.info.each else found[0]
        yield replace(checked, seconds=time.monotonic() - started)
        started = time.monotonic()


def _checks(problem: Problem, record: Record, changed: bool) -> list[_Check]:
    assert record.pick
    picks: Mapping[Any, Pick] = record.pick.each or {None: record.pick}
    trials, checks = scored_trials(record), []
    workloads = {each.label: each for each in problem.job.workloads}
    for label, pick in picks.items():
        if pick.best is None or (label is not None and label not in workloads):
            continue
        checked = Checked(problem.job.name, problem.info.device, pick.best, "ok", "", changed, stored_times=pick.times)
        if problem.offers(pick.best) and not (label and problem.breaks_a_rule(pick.best, workloads[label])):
            own = trials if label is None else [_alone(each, label) for each in trials if label in each.speedups]
            checks.append(_Check(checked, label, _leads(problem, record, pick, own)))
        else:
            detail = "the job's space no longer holds it."
            checks.append(_Check(replace(checked, status="not_in_space", detail=detail), label, {}))
    if missing := [label for label in workloads if record.pick.each and label not in picks]:
        raise InputError(f"the store has no pick for {problem.job.name} on {missing[0]}. Tune it first.")
    if not checks:
        raise InputError(f"the store has no pick for any workload of {problem.job.name}. Tune it first.")
    return checks


def _alone(trial: Trial, workload: str) -> Trial:
    speedup = trial.speedups[workload]
    return replace(trial, score=speedup, partial=False, speedups={workload: speedup})


def _together(checks: Sequence[_Check], found: Sequence[Checked]) -> Checked:
    """Return the outcomes of all workloads as one, which is that of the first to fail."""
    picks = {str(check.workload): each for check, each in zip(checks, found, strict=True)}
    label, first = min(picks.items(), key=lambda each: each[1].status == "ok")
    return replace(
        first,
        detail=first.detail if first.status == "ok" or label in first.detail else f"on {label}, {first.detail}",
        verified="none" if any(each.verified == "none" for each in found) else first.verified,
        times={name: time for each in found for name, time in each.times.items()},
        stored_times={name: time for each in found for name, time in each.stored_times.items()},
        compared=list(dict.fromkeys(config for each in found for config in each.compared)),
        warnings=list(dict.fromkeys(warning for each in found for warning in each.warnings)),
        picks=picks,
    )


def _last_tuning(problem: Problem, store: Store) -> tuple[Record, bool]:
    """Return the job's own record or else the latest of its name and device, and whether the job has changed."""
    info = problem.info
    if (own := store.find(problem.key)) and _has_pick(record := own.record()):
        return record, False
    picked = [record for each in store.jobs(info.name) if _has_pick(record := each.record())]
    here = [record for record in picked if record.info.device == info.device]
    if here:
        return min(here, key=lambda record: record.info.workloads.keys() != info.workloads.keys()), True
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
    assert stored.best is not None
    pick, passed = stored.best, [trial for trial in sorted(trials, key=rank) if trial.score and not trial.partial]
    taken = {trial.variant for trial in passed if trial.config in (pick, problem.default)}
    rivals: list[Config] = []
    for trial in passed if stored.objective == TIME else ():
        eligible = trial.variant not in taken and not loses_too_much(trial.speedups, record.info.max_slowdown)
        if len(rivals) < _RIVALS and eligible and problem.offers(trial.config):
            taken.add(trial.variant)
            rivals.append(trial.config)
    failed_before = stored.verdict == "default_failed" and problem.default == record.info.default
    default = [] if problem.default is None or failed_before else [problem.default]
    field = [*default, pick, *rivals]
    own = replace(record, rounds=[each for each in record.rounds if each.workload in stored.times])
    scores = {trial.config: score_interval(own, trial) for trial in passed if trial.config in field}
    return {each: scores[each].high / scores[pick].low if scores.keys() >= {each, pick} else 1.0 for each in field}


class _Recheck:
    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, old: Record) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, engine.live_workers(1)[0]
        self._old, self._is_by_time = old, bool(old.pick and old.pick.objective == TIME)
        self._candidates: dict[Config, Candidate] = {}
        self._times: dict[str, dict[str, list[float]]] = {}  # of the latest rounds, by variant and then workload

    def run(self, checks: Sequence[_Check], configs: Sequence[Config]) -> list[Checked]:
        async def judge_all() -> list[Checked]:
            await self._check_all(checks, configs)
            return [await self._judged(each) if each.leads else each.checked for each in checks]

        try:
            return self._engine.run(judge_all())
        except WorkerGone:
            raise InputError("the device's worker was lost. Run the check again.") from None

    def _workloads(self, check: _Check) -> Sequence[str]:
        every = self._log.baseline.workloads if self._log.baseline else []
        return every if check.workload is None else [check.workload]

    def _failure(self, check: _Check, config: Config) -> Failure | None:
        if trial := self._log.trials.get(config):
            failure = trial.failures.get(str(check.workload), trial)
            return None if failure.status is Status.OK else Failure(failure.status, failure.detail)
        return None

    async def _judged(self, check: _Check) -> Checked:
        checked, pick, baseline = check.checked, check.checked.pick, self._log.baseline
        self._times, validation = {}, Validation()
        loss = None if self._failure(check, pick) else await self._lasting_loss(check)
        if not self._failure(check, pick):
            stage = ValidateStage(self._problem, self._engine, self._worker, self._candidates[pick], validation)
            if isinstance(outcome := await stage.run(self._workloads(check), fresh=False), Failure):
                self._engine.fail(self._worker, self._candidates[pick], outcome, stage.workload)
        status, detail = self._verdict(check, loss)
        own = self._times.get(self._candidates[pick].variant, {}) if pick in self._candidates else {}
        times, others = {name: center(each) for name, each in own.items()}, [e for e in check.leads if e != pick]
        warnings = [*(baseline.warnings if baseline else ()), *self._worker.warnings, *validation.warnings]
        warnings += [
            f"{config.label} now fails ({failure.status}): {failure.detail}"
            for config in others
            if (failure := self._failure(check, config))
        ]
        warnings += [
            f"The pick takes {duration(now)}{name and ' on '}{name}, and took {duration(then)} when it was tuned."
            for name, now in times.items()
            if now > _SLOWER * (then := checked.stored_times.get(name, now)) + self._worker.tick
        ]
        return replace(
            checked,
            status=status,
            detail=detail,
            verified=baseline.verified if baseline and not validation.is_blind else "none",
            times=times,
            compared=others,
            warnings=list(dict.fromkeys(warnings)),
        )

    def _verdict(self, check: _Check, loss: tuple[Config, Gain] | None) -> tuple[str, str]:
        if failure := self._failure(check, check.checked.pick) or self._dissent(check):
            return failure.status.value, failure.detail
        if not self._is_by_time:
            return "ok", "it passes. It was picked by energy, which is not measured again."
        if loss is None:
            return "ok", "it passes, and no rival beats it by more than noise and one tick."
        config, found = loss
        who = f"the default ({config.label})" if config == self._problem.default else config.label
        return "lost", f"{who} is now {found.value:.3f}x as fast (interval {found.low:.3f} to {found.high:.3f})."

    async def _check_all(self, checks: Sequence[_Check], configs: Sequence[Config]) -> None:
        engine, worker, log = self._engine, self._worker, self._log
        worker.begin_opening(self._problem.workloads[0])
        for config in configs:
            engine.queue.admit(config)
        await BaselineStage(self._problem, engine, log, worker).run()
        if worker.gone:
            raise WorkerGone
        if log.baseline is None:
            return
        base = await engine.baseline_on(worker)
        self._candidates[base.config] = base
        while candidate := await engine.queue.next_in_order():
            self._candidates[candidate.config] = candidate
            candidate.setup_s = engine.deadlines.setup(0.0)
            for check in (each for each in checks if candidate.config in each.leads):
                is_pick = candidate.config == check.checked.pick  # a slow pick must be timed
                for workload in self._workloads(check):
                    if candidate.config in log.trials or log.has_failed(candidate.variant, [workload]):
                        continue
                    limit_s = engine.deadlines.longest_s if is_pick else None
                    if isinstance(outcome := await engine.check(worker, candidate, workload, limit_s), Failure):
                        engine.fail(worker, candidate, outcome, workload)
            if candidate.config not in log.trials:
                log.finish([candidate])

    def _dissent(self, check: _Check) -> Failure | None:
        """Without a reference, the others may be compared with the pick. It is wrong if they all now differ."""
        pick = check.checked.pick
        failures = [self._failure(check, config) for config in check.leads if config != pick]
        alone = bool(failures) and all(failure and failure.status is Status.WRONG for failure in failures)
        is_model = self._problem.adopts and self._log.standings.baseline.config_on(str(check.workload)) == pick
        if alone and failures[0] and is_model:
            return Failure(Status.WRONG, f"no config that once matched its output does now: {failures[0].detail}")
        return None

    async def _lasting_loss(self, check: _Check) -> tuple[Config, Gain] | None:
        """Return a config that beats the pick in every one of several fresh processes."""
        pick = check.checked.pick
        suspects = [config for config in check.leads if config != pick and config in self._candidates]
        suspects *= self._is_by_time  # a pick by energy may well be the slower
        for attempt in range(_LOSSES):
            if attempt:
                await self._worker.restart()
            field, anchor = [self._candidates[config] for config in suspects], self._candidates[pick]
            times = await self._engine.race(self._worker, field, anchor, self._workloads(check), [Stage.FINAL])
            self._times = {candidate.variant: samples for candidate, samples in times.items()}
            if self._failure(check, pick):
                return None
            wins = {config: found for config in suspects if (found := self._win(check, config))}
            if not (suspects := list(wins)):
                return None
        return max(wins.items(), key=lambda each: each[1].value)

    def _win(self, check: _Check, config: Config) -> Gain | None:
        """Return a config's gain over the pick, if beyond noise, a tick and any lead that the tuning left open."""
        board = self._log.standings.board
        rival, pick = (self._times.get(self._candidates[each].variant, {}) for each in (config, check.checked.pick))
        if self._failure(check, config) or not rival:
            return None
        found = gain(rival, pick, board.times[board.baseline], board.weights, self._worker.tick)
        rounds = [each for each in self._old.rounds if each.workload in pick][-4 * len(pick) :]
        then = noise(samples for round in rounds for samples in round.samples.values())
        spread = max(then or 0.0, noise([*rival.values(), *pick.values()]) or 0.0)
        least = max(1.0, check.leads[config]) * (1 + self._problem.backend.traits.sampling.resolution + spread)
        return found if found.low > least else None
