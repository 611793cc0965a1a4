"""`compare`: is a job's second config right, and is it faster or slower than its default?"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from truetune.core.errors import InputError
from truetune.core.notices import Kind
from truetune.core.record import Pick, Record
from truetune.core.result import Result, WorkloadPick
from truetune.core.trial import Failure, Status
from truetune.core.workload import Workload
from truetune.engine.decide.by_time import Seconds
from truetune.engine.decide.confirm import Confirmation, confirm
from truetune.engine.decide.decide import Final, decide
from truetune.engine.decide.validate import ValidateStage, Validation
from truetune.engine.decide.validate_once import Validator, with_validation
from truetune.engine.explain import Explainer
from truetune.engine.explore.baseline import BaselineStage
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.measure.race import Stage
from truetune.stats.summary import summarize
from truetune.stats.verdict import Gain

# If old takes more than this share of the trial timeout, new may run out of time only because it shares the device.
_SLOW = 0.01
_NO_ROOM = Kind.NO_ROOM_FOR_CASE, Kind.NO_ROOM_FOR_CHECK


class OldFails(InputError):
    """The old side or the cases cannot be used, so no candidate can be judged."""


@contextmanager
def blaming_old() -> Iterator[None]:
    """Turn a plain `InputError` into `OldFails`."""
    try:
        yield
    except InputError as error:
        if type(error) is not InputError:  # it already says whose fault it is
            raise
        raise OldFails(*error.args) from None


class ComparisonFinal(Final):
    """The final of `new` against `old`. Where `new` is wrong on some workloads, it is still judged on the rest."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, engine.live_workers(1)[0]
        self._old, self._new = problem.job.space
        self._sampling = problem.backend.traits.sampling
        self._failures: dict[str, Failure] = {}  # by workload
        self._figures: dict[str, Mapping[str, float]] = {}  # by workload, from its first check
        self._is_raced = False
        self._confirmed: Confirmation | None = None
        self.may_have_lacked_room = False  # if so, the verdict might differ with no other process on the device

    async def run(self) -> Result:
        engine, log, worker = self._engine, self._log, self._worker
        with blaming_old():
            await BaselineStage(self._problem, engine, log, worker).run_among([self._old])
        self._require_old()
        log.expect(self._new)
        self._candidate = new = await engine.build(self._new)
        self.workloads = log.standings.workloads
        await worker.turn.share()
        await self._check_first(new)
        validator = Validator(self._problem, engine, log, worker, fresh=False, fail=self._fail)
        await decide([self], engine, validator)
        explained = await self._explained()
        await worker.turn.share()  # no timing follows
        validation = validator.found.get(new.variant)
        if validation and self.workloads:
            stage = ValidateStage(self._problem, engine, worker, new, validation)
            if failure := await stage.run_in_fresh_process(self.workloads[0]):
                self._fail(new, failure, None)
                validation = None
        if self._new not in log.trials:
            log.finish([new], next(iter(self._failures.values()), None), worker.device.label)
        result = self._result(validation, explained)
        self.may_have_lacked_room |= any(each.kind in _NO_ROOM for each in result.notices)
        return result

    async def _check_first(self, new: Candidate) -> None:
        """Give new its first check on each workload. A hang ends that, as each could cost the whole limit again."""
        limit_s = self._engine.deadlines.longest_s
        for label in self.workloads:
            outcome = await self._engine.check(self._worker, new, label, limit_s)
            self._figures[label] = outcome.figures
            if not isinstance(outcome, Failure):
                continue
            hangs = outcome.status is Status.TIMEOUT
            self._fail(new, outcome, None if hangs else label)
            if hangs:
                self.may_have_lacked_room |= self._log.standings.best_seconds(label) > _SLOW * limit_s
                return

    async def _explained(self) -> Pick | None:
        """Return the explanation, if one is asked for. It takes timings, so the device must still be ours alone."""
        if not (self._problem.options.explain and self._confirmed) or self._failures:
            return None
        timed = Pick(self._new, "", times=self._confirmed.costs, default_times=self._confirmed.base_costs)
        explainer = Explainer(self._problem, self._engine, self._worker)
        return await explainer.explained(timed, dict.fromkeys(timed.times, self._candidate))

    @property
    def winner(self) -> Candidate | None:
        return self._candidate if self._is_raced and self.workloads else None

    @property
    def is_open(self) -> bool:
        return not self._is_raced and bool(self.workloads)

    async def race(self) -> Mapping[str, float]:
        old = await self._engine.baseline_on(self._worker)
        await self._engine.race(self._worker, [self._candidate], old, self.workloads, [Stage.SECOND])
        self._is_raced = True
        self._note_failures_in_timing()
        return {self._candidate.variant: 0.0} if self.workloads else {}

    async def confirm(self, variant: str) -> None:
        metric = Seconds(self._engine, self._worker, self._log.standings, self._sampling)
        old = await self._engine.baseline_on(self._worker)
        self._confirmed = await confirm(metric, self._candidate, old, self.workloads, both_ways=True)
        self._note_failures_in_timing()

    def _fail(self, candidate: Candidate, failure: Failure, workload: str | None) -> None:
        """Record that new fails on a workload or, without one, on all that are left."""
        is_late_hang = failure.status is Status.TIMEOUT and self._is_raced  # later limits are tight
        self.may_have_lacked_room |= failure.may_be_outside or is_late_hang
        self._failures |= dict.fromkeys(self.workloads if workload is None else [workload], failure)
        self.workloads = [label for label in self.workloads if label not in self._failures]

    def _note_failures_in_timing(self) -> None:
        self._require_old()
        if trial := self._log.trials.get(self._new):
            self._fail(self._candidate, Failure(trial.status, trial.detail), None)

    def _require_old(self) -> None:
        if (trial := self._log.trials[self._old]).status is Status.OK:
            return
        if self._problem.job.reference:
            raise OldFails(f"old fails against the reference ({trial.status}), so new was not judged: {trial.detail}")
        raise OldFails(f"old cannot serve as the reference ({trial.status}): {trial.detail}")

    def _judged(self, found: Gain | None, failure: Failure | None) -> WorkloadPick:
        if failure or found is None:
            return WorkloadPick({}, self._old, "wrong", detail=failure.detail if failure else "")
        least, interval = 1 + self._sampling.resolution, (found.low, found.high)
        if found.low > least:
            return WorkloadPick({}, self._new, "faster", found.value, interval)
        verdict = "slower" if found.high < 1 / least else "indistinguishable"
        return WorkloadPick({}, self._old, verdict, found.value, interval)

    def _judged_on(self, workload: Workload) -> WorkloadPick:
        label, confirmed, failure = workload.label, self._confirmed, self._failures.get(workload.label)
        pick = self._judged(confirmed.gains.get(label) if confirmed else None, failure)
        if confirmed and pick.speedup:
            pick = replace(pick, time=confirmed.costs[label], default_time=confirmed.base_costs[label])
        figures = (failure and failure.figures) or self._figures.get(label, {})
        return replace(pick, workload=workload.values, failure=failure, figures=figures)

    def _result(self, validation: Validation | None, explained: Pick | None) -> Result:
        log, confirmed = self._log, self._confirmed
        picks = [self._judged_on(each) for each in self._problem.job.workloads if each.label in log.standings.workloads]
        overall = self._judged(confirmed.gain if confirmed else None, next(iter(self._failures.values()), None))
        pick = Pick(overall.best, overall.verdict, overall.speedup, overall.interval, notices=[*self._worker.notices])
        if confirmed and not self._failures:
            pick = replace(pick, times=confirmed.costs, default_times=confirmed.base_costs, timer=self._worker.timer)
            if explained:
                notices = [*pick.notices, *explained.notices]
                pick = replace(pick, kernels=explained.kernels, roofline=explained.roofline, notices=notices)
        if validation:
            pick = with_validation(pick, validation)
        if self._failures:
            pick = replace(pick, accuracy=next(iter(self._failures.values())).accuracy)
        result = summarize(Record(self._problem.info, log.baseline, pick=pick), log.in_order())
        verified = "none" if result.verified == "none" else "reference"
        return replace(result, picks=picks, verified=verified, measured=2, seconds=dict(self._worker.seconds))
