"""Is a stored pick still right? Only it, the default and its nearest rivals are built, checked and timed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.core.record import Record
from truetune.core.trial import Failure, Status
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
        }


def check_each(job: Job, options: Options, store: Store) -> Iterator[Checked]:
    """Check a job's last pick on each model of device. The store is only read."""
    started, cluster = time.monotonic(), LocalCluster(spares=False)
    for problem in prepare(job, options, cluster):
        record, changed = _last_tuning(problem, store)
        assert record.pick and record.pick.best is not None
        pick = record.pick.best
        checked = Checked(job.name, problem.info.device, pick, "ok", "", changed, stored_times=record.pick.times)
        if not problem.offers(pick):
            checked = replace(checked, status="not_in_space", detail="the job's space no longer holds it.")
        else:
            leads = _leads(problem, record, pick)
            jobs = options.jobs or min(len(leads), usable_cores())
            narrowed = replace(problem, options=replace(options, budget=len(leads), jobs=jobs))
            with unstored_engine(narrowed, cluster) as (engine, log):
                checked = _Recheck(narrowed, engine, log, record, leads).run(checked)
        yield replace(checked, seconds=time.monotonic() - started)
        started = time.monotonic()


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
    return record.pick is not None and record.pick.best is not None


def _leads(problem: Problem, record: Record, pick: Config) -> dict[Config, float]:
    """Return the default, the pick and its nearest rivals, each with its greatest possible lead when tuned."""
    passed = [trial for trial in sorted(scored_trials(record), key=rank) if trial.score and not trial.partial]
    taken = {trial.variant for trial in passed if trial.config in (pick, problem.default)}
    rivals: list[Config] = []
    for trial in passed:
        eligible = trial.variant not in taken and not loses_too_much(trial.speedups, record.info.max_slowdown)
        if len(rivals) < _RIVALS and eligible and problem.offers(trial.config):
            taken.add(trial.variant)
            rivals.append(trial.config)
    failed_before = record.pick and record.pick.verdict == "default_failed" and problem.default == record.info.default
    default = [] if problem.default is None or failed_before else [problem.default]
    field = [*default, pick, *rivals]
    scores = {trial.config: score_interval(record, trial) for trial in passed if trial.config in field}
    return {each: scores[each].high / scores[pick].low if scores.keys() >= {each, pick} else 1.0 for each in field}


class _Recheck:
    def __init__(
        self, problem: Problem, engine: Engine, log: TrialLog, old: Record, leads: Mapping[Config, float]
    ) -> None:
        assert old.pick and old.pick.best is not None
        self._problem, self._engine, self._log, self._worker = problem, engine, log, engine.live_workers(1)[0]
        self._old, self._pick, self._leads = old, old.pick.best, leads
        self._candidates: dict[Config, Candidate] = {}
        self._times: dict[str, dict[str, list[float]]] = {}  # of the latest rounds, by variant and then workload
        self._validation = Validation()

    def run(self, checked: Checked) -> Checked:
        try:
            status, detail = self._engine.run(self._judge())
        except WorkerGone:
            raise InputError("the device's worker was lost. Run the check again.") from None
        pick, baseline = self._candidates.get(self._pick), self._log.baseline
        times = {name: center(each) for name, each in self._times.get(pick.variant if pick else "", {}).items()}
        warnings = [*(baseline.warnings if baseline else ()), *self._worker.warnings, *self._validation.warnings]
        warnings += [
            f"{config.label} now fails ({failure.status}): {failure.detail}"
            for config in self._leads
            if config != self._pick and (failure := self._failure(config))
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
            verified=baseline.verified if baseline and not self._validation.is_blind else "none",
            times=times,
            compared=[config for config in self._leads if config != self._pick],
            warnings=list(dict.fromkeys(warnings)),
        )

    def _failure(self, config: Config) -> Failure | None:
        trial = self._log.trials.get(config)
        return Failure(trial.status, trial.detail) if trial and trial.status is not Status.OK else None

    async def _judge(self) -> tuple[str, str]:
        await self._check_all()
        loss = None if self._failure(self._pick) else await self._lasting_loss()
        if not self._failure(self._pick):
            stage = ValidateStage(self._problem, self._engine, self._worker, pick := self._candidates[self._pick])
            if isinstance(outcome := await stage.run(self._log.standings.baseline.workloads, fresh=False), Failure):
                self._engine.fail(self._worker, pick, outcome)
            else:
                self._validation = outcome
        if failure := self._failure(self._pick) or self._dissent():
            return failure.status.value, failure.detail
        if loss is None:
            return "ok", "it passes, and no rival beats it by more than noise and one tick."
        config, found = loss
        who = f"the default ({config.label})" if config == self._problem.default else config.label
        return "lost", f"{who} is now {found.value:.3f}x as fast (interval {found.low:.3f} to {found.high:.3f})."

    async def _check_all(self) -> None:
        engine, worker = self._engine, self._worker
        worker.begin_opening(self._problem.workloads[0])
        for config in self._leads:
            engine.queue.admit(config)
        await BaselineStage(self._problem, engine, self._log, worker).run()
        if worker.gone:
            raise WorkerGone
        if self._log.baseline is None:
            return
        base = await engine.baseline_on(worker)
        self._candidates[base.config] = base
        while candidate := await engine.queue.next_in_order():
            self._candidates[candidate.config] = candidate
            limit_s = (
                engine.deadlines.longest_s if candidate.config == self._pick else None
            )  # a slow pick must be timed
            candidate.setup_s = engine.deadlines.setup(0.0)
            for workload in self._log.baseline.workloads:
                if isinstance(outcome := await engine.check(worker, candidate, workload, limit_s), Failure):
                    engine.fail(worker, candidate, outcome)
                    break
            else:
                self._log.finish([candidate])

    def _dissent(self) -> Failure | None:
        """Without a reference, the others may be compared with the pick. It is wrong if they all now differ."""
        failures = [self._failure(config) for config in self._leads if config != self._pick]
        alone = bool(failures) and all(failure and failure.status is Status.WRONG for failure in failures)
        if alone and failures[0] and self._problem.adopts and self._log.standings.baseline.config == self._pick:
            return Failure(Status.WRONG, f"no config that once matched its output does now: {failures[0].detail}")
        return None

    async def _lasting_loss(self) -> tuple[Config, Gain] | None:
        """Return a config that beats the pick in every one of several fresh processes."""
        suspects = [config for config in self._candidates if config != self._pick]
        for attempt in range(_LOSSES):
            if attempt:
                await self._worker.restart()
            field = [self._candidates[config] for config in suspects]
            workloads, pick = self._log.standings.baseline.workloads, self._candidates[self._pick]
            times = await self._engine.race(self._worker, field, pick, workloads, [Stage.FINAL])
            self._times = {candidate.variant: samples for candidate, samples in times.items()}
            if self._failure(self._pick):
                return None
            wins = {config: found for config in suspects if (found := self._win(config))}
            if not (suspects := list(wins)):
                return None
        return max(wins.items(), key=lambda each: each[1].value)

    def _win(self, config: Config) -> Gain | None:
        """Return a config's gain over the pick, if beyond noise, a tick and any lead that the tuning left open."""
        board, old = self._log.standings.board, self._old
        rival, pick = (self._times.get(self._candidates[each].variant, {}) for each in (config, self._pick))
        if self._failure(config) or not rival:
            return None
        found = gain(rival, pick, board.times[board.baseline], board.weights, self._worker.tick)
        then = noise(samples for round in old.rounds[-4 * len(pick) :] for samples in round.samples.values())
        spread = max(then or 0.0, noise([*rival.values(), *pick.values()]) or 0.0)
        least = max(1.0, self._leads[config]) * (1 + self._problem.backend.traits.sampling.resolution + spread)
        return found if found.low > least else None
