"""Finding the config that all others are scored against and, without a reference, compared with."""

from dataclasses import replace

from truetune.core.backend import Passed
from truetune.core.record import Baseline
from truetune.core.trial import Failure, Round, Status
from truetune.core.worker import WorkerGone
from truetune.engine.candidate import Candidate
from truetune.engine.device import DeviceWorker
from truetune.engine.engine import Engine
from truetune.engine.problem import Problem
from truetune.engine.trials import TrialLog
from truetune.measure.race import Stage
from truetune.stats.samples import center

_MOST_COMPARED = 8  # how many disagreeing configs a newcomer is compared with


class BaselineStage:
    """Takes configs in order: the default if it passes, else the first that passes or that another agrees with."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._traits = problem.backend.traits
        self._held: list[Candidate] = []  # sound by themselves, but no other config agrees yet
        self._disputes: dict[Candidate, str] = {}
        self._dropped: dict[str, Failure] = {}

    async def run(self) -> None:
        log, queue, candidate = self._log, self._engine.queue, None
        try:
            while log.baseline is None and (candidate := await queue.next_in_order()):
                await self._consider(candidate)
            if log.baseline is None:
                await self._settle_without_agreement()
        except WorkerGone as error:
            self._engine.lose(self._worker, error)
            self._held += [candidate] if candidate and candidate.config not in log.trials else []
        queue.put_back(self._held)

    async def _consider(self, candidate: Candidate) -> None:
        problem, checking = self._problem, self._traits.checking
        if self._log.has_failed(candidate.variant) and self._log.shares_a_trial(candidate):
            return
        trusted = not problem.adopts or (candidate.config == problem.default and not checking.partial_writes)
        for earlier in [each for each in self._distinct()[:_MOST_COMPARED] if each.variant != candidate.variant]:
            failure = await self._compare(candidate, earlier)
            if failure is None:
                self._held.append(candidate)
                await self._choose(earlier, "agreement")
                return
            if failure.covers_more:
                self._reject(earlier, failure)
            elif failure.status is not Status.WRONG:
                self._reject(candidate, failure)
                return
            else:
                self._disputes.setdefault(candidate, f"it disagrees with {earlier.config.label}: {failure.detail}")
                self._disputes.setdefault(earlier, f"{candidate.config.label} disagrees with it: {failure.detail}")
        if failure := await self._check_alone(candidate):
            self._reject(candidate, failure)
            return
        self._held.append(candidate)
        if trusted:
            await self._choose(candidate, "default" if problem.adopts else "reference" if checking.verifies else "none")

    def _distinct(self) -> list[Candidate]:
        """Return the first held candidate of each variant."""
        return list({each.variant: each for each in reversed(self._held)}.values())[::-1]

    async def _compare(self, candidate: Candidate, earlier: Candidate) -> Failure | None:
        self._worker.baseline = earlier
        for workload in self._workloads():
            if isinstance(outcome := await self._engine.first_check(self._worker, candidate, workload), Failure):
                return outcome
        return None

    async def _check_alone(self, candidate: Candidate) -> Failure | None:
        self._worker.baseline = None
        unrun: dict[str, Failure] = {}
        for workload in self._workloads():
            outcome = await self._engine.first_check(self._worker, candidate, workload, adopt=True)
            if isinstance(outcome, Passed):
                continue
            unrun[workload] = outcome
            droppable = candidate.config == self._problem.default and outcome.status.never_finished
            if not droppable or len(unrun) == len(self._problem.workloads):
                return outcome
        self._dropped |= unrun
        return None

    def _workloads(self) -> list[str]:
        return [workload for workload in self._problem.workloads if workload not in self._dropped]

    def _reject(self, candidate: Candidate, failure: Failure) -> None:
        if candidate in self._held:
            self._held.remove(candidate)
        self._log.finish([candidate], failure, self._worker.device.label)

    async def _settle_without_agreement(self) -> None:
        if len(distinct := self._distinct()) == 1:
            await self._choose(distinct[0], "none")
        if self._log.baseline is None:
            for candidate in list(self._held):
                dispute = self._disputes.get(candidate, "no other config gives the same output.")
                self._reject(candidate, Failure(Status.WRONG, dispute))

    async def _choose(self, candidate: Candidate, verified: str) -> None:
        engine, worker, rounds = self._engine, self._worker, []
        for workload in self._workloads():
            count = Stage.SECOND.depth(self._traits.sampling.counts, candidate.passed[workload].seconds)
            samples, failures = await engine.sample(worker, {candidate: count}, workload, engine.deadlines.longest_s)
            if failures:
                self._dropped.clear()
                self._reject(candidate, failures[candidate])
                return
            rounds.append(
                Round(workload, worker.device.label, candidate.variant, {candidate.variant: samples[candidate]})
            )
        rounds.sort(key=lambda round: center(round.samples[candidate.variant]))
        baseline = Baseline(
            candidate.config,
            candidate.variant,
            [round.workload for round in rounds],
            verified,
            worker.tick,
            {round.workload: candidate.passed[round.workload].first_s for round in rounds},
            candidate.signature,
            dropped_at_s=min((each.limit_s for each in self._dropped.values() if each.limit_s), default=None),
        )
        self._held.remove(candidate)
        candidate.setup_s = engine.deadlines.setup(0.0)
        worker.baseline = candidate
        warnings = [*self._warnings(baseline), *worker.warnings]
        self._log.set_baseline(replace(baseline, warnings=warnings), candidate, rounds, worker.device.label)

    def _warnings(self, baseline: Baseline) -> list[str]:
        problem, label = self._problem, baseline.config.label
        said = [
            f"A workload was dropped, as the default cannot run it: {each.detail}" for each in self._dropped.values()
        ]
        if baseline.config != problem.default and self._traits.checking.verifies:
            cause = "The space has no default" if problem.default is None else "The default failed"
            said.append(f"{cause}, so scores are speedups over {label}.")
        if baseline.verified == "agreement" and not self._traits.checking.partial_writes:
            said.append(
                f"With no reference, outputs were compared with those of {label}, which a second config matched."
            )
        if baseline.verified == "none" and problem.adopts:
            said.append("Only one config ran, and there is no reference, so its values were compared with nothing.")
        if baseline.verified == "default" and problem.job.reference:
            said.append("The reference does not give every output, so the others were compared with the default's.")
        return said
