"""Checking and timing stored picks beside their rivals, and saying whether each still holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.record import Record
from truetune.core.trial import Failure, Status
from truetune.core.units import duration
from truetune.engine.decide.validate import ValidateStage, Validation
from truetune.engine.explore.agreement import fail_splits
from truetune.engine.explore.baseline import BaselineStage
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.measure.race import Stage
from truetune.stats.samples import center, noise
from truetune.stats.verdict import Gain, gain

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
class PickCheck:
    """One pick to check: the job's, or one workload's."""

    checked: Checked
    workload: str | None
    leads: dict[Config, float]  # the default, the pick and its rivals, each with its greatest possible lead when tuned


class Recheck:
    """`old` is the record of the tuning."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, old: Record) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, engine.live_workers(1)[0]
        self._old, self._is_by_time = old, bool(old.pick and old.pick.objective == TIME)
        self._candidates: dict[Config, Candidate] = {}
        self._times: dict[str, dict[str, list[float]]] = {}  # of the latest rounds, by variant and then workload

    async def run(self, checks: Sequence[PickCheck], configs: Sequence[Config]) -> list[Checked]:
        await self._check_all(checks, configs)
        return [await self._judged(each) if each.leads else each.checked for each in checks]

    def _workloads(self, check: PickCheck) -> Sequence[str]:
        every = self._log.baseline.workloads if self._log.baseline else []
        return every if check.workload is None else [check.workload]

    def _failure(self, check: PickCheck, config: Config) -> Failure | None:
        if trial := self._log.trials.get(config):
            failure = trial.failures.get(str(check.workload), trial)
            return None if failure.status is Status.OK else Failure(failure.status, failure.detail)
        return None

    async def _judged(self, check: PickCheck) -> Checked:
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

    def _verdict(self, check: PickCheck, loss: tuple[Config, Gain] | None) -> tuple[str, str]:
        if failure := self._failure(check, check.checked.pick) or self._dissent(check):
            return failure.status.value, failure.detail
        if not self._is_by_time:
            return "ok", "it passes. It was picked by energy, which is not measured again."
        if loss is None:
            return "ok", "it passes, and no rival beats it by more than noise and one tick."
        config, found = loss
        who = f"the default ({config.label})" if config == self._problem.default else config.label
        return "lost", f"{who} is now {found.value:.3f}x as fast (interval {found.low:.3f} to {found.high:.3f})."

    async def _check_all(self, checks: Sequence[PickCheck], configs: Sequence[Config]) -> None:
        engine, worker, log = self._engine, self._worker, self._log
        tuned = self._old.baseline.workloads if self._old.baseline else ()
        await BaselineStage(self._problem, engine, log, worker, required=tuned).run_among(configs)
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
        await fail_splits(self._problem, engine, log, worker)

    def _dissent(self, check: PickCheck) -> Failure | None:
        """Without a reference, the others may be compared with the pick. It is wrong if they all now differ."""
        pick = check.checked.pick
        failures = [self._failure(check, config) for config in check.leads if config != pick]
        alone = bool(failures) and all(failure and failure.status is Status.WRONG for failure in failures)
        is_model = self._problem.adopts and self._log.standings.baseline.config_on(str(check.workload)) == pick
        if alone and failures[0] and is_model:
            return Failure(Status.WRONG, f"no config that once matched its output does now: {failures[0].detail}")
        return None

    async def _lasting_loss(self, check: PickCheck) -> tuple[Config, Gain] | None:
        """Return a config that beats the pick in every one of several fresh processes."""
        pick = check.checked.pick
        suspects = [config for config in check.leads if config != pick and config in self._candidates]
        if not self._is_by_time:  # a pick by energy may well be the slower
            suspects = []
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

    def _win(self, check: PickCheck, config: Config) -> Gain | None:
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
