"""Is a job's second config right, and is it faster or slower than its default?"""

from collections.abc import Sequence
from dataclasses import replace

from truetune.core.errors import InputError
from truetune.core.record import Pick, Record
from truetune.core.result import Result, WorkloadPick
from truetune.core.trial import Failure, Status
from truetune.core.worker import Cluster
from truetune.engine.decide.confirm import Confirmation, confirm
from truetune.engine.decide.validate import ValidateStage, Validation
from truetune.engine.decide.validator import with_validation
from truetune.engine.explore.baseline import BaselineStage
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.engine import Engine, unstored_engine
from truetune.engine.session.problem import Problem
from truetune.measure.race import Stage
from truetune.stats.summary import summarize
from truetune.stats.verdict import Gain


def compare_configs(problem: Problem, cluster: Cluster) -> Result:
    """The job has two configs, and the default's outputs are the right ones."""
    with unstored_engine(problem, cluster) as (engine, log):
        return engine.run(_Comparison(problem, engine, log).run())


class _Comparison:
    def __init__(self, problem: Problem, engine: Engine, log: TrialLog) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, engine.live_workers(1)[0]
        self._old, self._new = problem.job.space
        self._sampling = problem.backend.traits.sampling
        self._failures: dict[str, Failure] = {}  # by workload

    async def run(self) -> Result:
        engine, log, worker = self._engine, self._log, self._worker
        await BaselineStage(self._problem, engine, log, worker).run_among([self._old])
        self._require_old()
        log.expect(self._new)
        self._candidate = new = await engine.build(self._new)
        for workload in log.standings.baseline.workloads:
            if isinstance(outcome := await engine.check(worker, new, workload, engine.deadlines.longest_s), Failure):
                self._failures[workload] = outcome
        confirmed = await self._time()
        validation = await self._validate()
        if self._failures and not log.has_failed(new.variant):
            engine.fail(worker, new, next(iter(self._failures.values())))
        elif not self._failures:
            log.finish([new], device=worker.device.label)
        return self._result(confirmed, validation)

    def _passed(self) -> list[str]:
        return [each for each in self._log.standings.baseline.workloads if each not in self._failures]

    def _fail(self, workloads: Sequence[str], failure: Failure) -> None:
        self._failures |= dict.fromkeys(workloads, failure)

    def _require_old(self) -> None:
        if (trial := self._log.trials[self._old]).status is not Status.OK:
            raise InputError(f"old cannot serve as the reference ({trial.status}): {trial.detail}")

    async def _time(self) -> Confirmation | None:
        engine, worker, new = self._engine, self._worker, self._candidate
        if not (workloads := self._passed()):
            return None
        old, confirmed = await engine.baseline_on(worker), None
        if len(await engine.race(worker, [new], old, workloads, [Stage.SECOND])) == 2:
            confirmed = await confirm(engine, worker, self._log.standings, self._sampling, new, old, workloads, True)
        self._require_old()
        if trial := self._log.trials.get(self._new):  # it failed while it was timed
            self._fail(workloads, Failure(trial.status, trial.detail))
        return confirmed

    async def _validate(self) -> Validation | None:
        while workloads := self._passed():
            stage = ValidateStage(self._problem, self._engine, self._worker, self._candidate)
            if not isinstance(outcome := await stage.run(workloads), Failure):
                return outcome
            self._fail(workloads if stage.workload is None else [stage.workload], outcome)
        return None

    def _judged(self, found: Gain | None, failure: Failure | None) -> WorkloadPick:
        if failure or found is None:
            return WorkloadPick({}, self._old, "wrong", detail=failure.detail if failure else "")
        least = 1 + self._sampling.resolution
        verdict = "faster" if found.low > least else "slower" if found.high < 1 / least else "indistinguishable"
        best = self._new if verdict == "faster" else self._old
        return WorkloadPick({}, best, verdict, found.value, (found.low, found.high))

    def _result(self, confirmed: Confirmation | None, validation: Validation | None) -> Result:
        log, gains = self._log, confirmed.gains if confirmed else {}
        picks = [
            replace(self._judged(gains.get(each.label), self._failures.get(each.label)), workload=each.values)
            for each in self._problem.job.workloads
            if each.label in log.standings.baseline.workloads
        ]
        overall = self._judged(confirmed.gain if confirmed else None, next(iter(self._failures.values()), None))
        pick = Pick(overall.best, overall.verdict, overall.speedup, overall.interval, warnings=[*self._worker.warnings])
        if confirmed and not self._failures:
            pick = replace(pick, times=confirmed.times, default_times=confirmed.base_times)
        pick = with_validation(pick, validation) if validation else pick
        result = summarize(Record(self._problem.info, log.baseline, pick=pick), log.in_order())
        verified = "none" if result.verified == "none" else "reference"
        return replace(result, picks=picks, verified=verified, measured=2, seconds=dict(self._worker.seconds))
