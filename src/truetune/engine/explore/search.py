"""The search on one device: check candidates as they arrive, and race them beside the leader."""

import time
from collections import defaultdict
from collections.abc import Sequence

from truetune.core.trial import Failure, Status
from truetune.core.worker import WorkerGone
from truetune.core.workload import spread_out
from truetune.engine.explore.standings import Standings
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import until
from truetune.measure.race import Stage

_GATHERING_S = 0.25  # a batch takes no more candidates after this, so that trials end and are stored steadily
_MOST_DEATHS = 8  # a candidate that crashes or hangs on so many workloads, from all over their range, is tried no more
_PRUNINGS = 64  # about the most times that one batch is searched for hopeless candidates, however many the workloads


class Overruled(Exception):
    """A config writes all that the baseline does and more, so the baseline's output was no fit reference."""

    def __init__(self, candidate: Candidate, failure: Failure) -> None:
        self.candidate, self.failure = candidate, failure


def _has_run(candidate: Candidate, workload: str) -> bool:
    """Return whether a run on another workload has measured this one too, so that pruning would save nothing."""
    return any(workload in passed.also_ran for passed in candidate.passed.values())


class SearchStage:
    """Runs for as long as the queue has candidates."""

    def __init__(
        self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, leader: Candidate | None = None
    ) -> None:
        self._engine, self._queue, self._log, self._worker = engine, engine.queue, log, worker
        self._traits, self._each = problem.backend.traits, log.goal.has_many_picks
        # Whom newcomers are timed beside, in each ranking. None until one has been timed on this device.
        self._leaders: dict[Standings, Candidate | None] = defaultdict(lambda: leader)
        self._taken: list[Candidate] = []
        self._suspect: Candidate | None = None  # has lost one worker, and now runs alone on one that was seen alive

    async def run(self) -> None:
        while not self._queue.is_over and not self._worker.gone:
            await until(lambda: self._queue.has_work or self._queue.is_over)
            try:
                if self._queue.has_work:
                    await (self._try_batch_on_each() if self._each else self._try_batch())
            except WorkerGone as error:
                self._hand_over(error)
            finally:
                self._queue.release(len(self._taken))
                self._taken, self._suspect = [], None
            self._queue.fill()

    def _hand_over(self, error: WorkerGone) -> None:
        """Give this device's unfinished trials to the others. A config is blamed only when it loses a second worker."""
        self._engine.lose(self._worker, error)
        for candidate in self._taken:
            if candidate.config not in self._log.trials and not self._log.is_waiting(candidate):
                candidate.workers_lost += 1
                if candidate is self._suspect:
                    self._log.finish([candidate], Failure(Status.CRASHED, "two workers were lost while running it."))
                else:
                    self._queue.put_back([candidate])

    async def _update_leader(self, standings: Standings) -> Candidate:
        """Time a new best beside the baseline afresh, so that its luck is not passed on to those scored against it."""
        engine, sampling, workloads = self._engine, self._traits.sampling, standings.workloads
        base, best, scores = await engine.baseline_on(self._worker), standings.best, standings.scores
        leader, rivals = self._leaders[standings], []
        leading = scores.get((leader or base).variant, 0.0)
        if best and sampling.beside_leader and scores[best] > leading * (1 + sampling.resolution):
            rivals = engine.not_failed([leader, await engine.recall(best)], workloads)
        if leader is None or rivals:
            await engine.race(self._worker, rivals, base, workloads, [Stage.SECOND])
            field = engine.not_failed([base, *rivals], workloads)
            leader = max(field, key=lambda each: scores.get(each.variant, 0.0), default=base)
            self._leaders[standings] = leader
        return leader

    async def _try_batch_on_each(self) -> None:
        """Take a batch through every workload. Only a candidate that never finishes anywhere is left behind."""
        workloads = spread_out(self._log.standings.baseline.workloads)
        await self._engine.baseline_on(self._worker)
        batch = await self._gather(None)
        await self._queue.quiet()
        for index, workload in enumerate(workloads):
            field = [each for each in self._engine.not_failed(batch, [workload]) if await self._passes(each, workload)]
            if field:
                await self._race(field, await self._update_leader(self._log.standings_on([workload])), workload)
            if index + 1 == _MOST_DEATHS:
                batch = [each for each in batch if not self._ended_for_dying(each, workloads[: index + 1])]
        self._log.finish(batch, device=self._worker.device.label)

    def _ended_for_dying(self, candidate: Candidate, workloads: Sequence[str]) -> bool:
        """End a candidate's trial if it crashed or hung on all these workloads, and return whether it did."""
        failures = [self._log.failure(candidate.variant, [each]) for each in workloads]
        if not all(each and each.status in (Status.CRASHED, Status.TIMEOUT) for each in failures):
            return False
        self._log.finish([candidate], failures[0], self._worker.device.label)
        return True

    async def _try_batch(self) -> None:
        """Take a batch through the workloads, cheapest first, leaving behind those that can no longer win."""
        standings, device = self._log.standings, self._worker.device.label
        first, *others = standings.baseline.workloads
        await self._engine.baseline_on(self._worker)
        field = await self._gather(first)
        await self._queue.quiet()
        leader = await self._update_leader(standings)
        field = await self._race(field, leader, first)
        for index, workload in enumerate(others):
            if index % (1 + len(others) // _PRUNINGS) == 0:
                hopeless = [
                    each for each in field if not _has_run(each, workload) and standings.is_hopeless(each.variant)
                ]
                self._log.finish(hopeless, device=device)
                field = [each for each in field if each not in hopeless]
            field = await self._race([each for each in field if await self._passes(each, workload)], leader, workload)
        self._log.finish(field, device=device)

    async def _gather(self, workload: str | None) -> list[Candidate]:
        """Return the candidates that are ready. With a `workload`, they have passed their check on it."""
        field: list[Candidate] = []
        closes = time.monotonic() + _GATHERING_S
        while True:
            if self._queue.is_disturbing:  # nothing can be timed yet, so check whatever is built meanwhile
                await until(lambda: self._queue.has_work or not self._queue.is_disturbing or self._queue.expired)
                closes = time.monotonic() + _GATHERING_S
            if len(field) >= self._queue.share() or not (candidate := self._queue.take()):
                break
            if candidate.workers_lost and field:  # it must run alone, so that a second loss can be blamed on it
                self._queue.release(1)
                self._queue.put_back([candidate])
                break
            self._taken.append(candidate)
            if candidate.workers_lost:  # this worker may have gone with the last, if they shared a machine
                await self._worker.ping()
                self._suspect = candidate
            is_to_be_measured = self._is_built(candidate) and not self._log.shares_a_trial(candidate)
            if is_to_be_measured and (workload is None or await self._passes(candidate, workload)):
                field.append(candidate)
            if candidate.workers_lost or (time.monotonic() > closes and not self._can_linger()):
                break
        return field

    def _is_built(self, candidate: Candidate) -> bool:
        """Fail a candidate wherever it has no build, and return whether its trial goes on."""
        for workload in self._log.standings.baseline.workloads:
            if isinstance(built := candidate.builds[workload], Failure):
                self._engine.fail(self._worker, candidate, self._engine.naming_the_case(built, workload), workload)
                if candidate.config in self._log.trials:
                    return False
        return True

    def _can_linger(self) -> bool:
        """Return whether a batch may go on taking candidates after `_GATHERING_S`."""
        return self._traits.building.instant or self._queue.is_disturbing

    async def _passes(self, candidate: Candidate, workload: str) -> bool:
        outcome = await self._engine.first_check(self._worker, candidate, workload)
        if not isinstance(outcome, Failure):
            return True
        if outcome.covers_more:
            raise Overruled(candidate, outcome)
        self._engine.fail(self._worker, candidate, outcome, workload)
        return False

    async def _race(self, field: list[Candidate], leader: Candidate, workload: str) -> list[Candidate]:
        """Race candidates on one workload, and return those that have not failed by the end."""
        if field:
            # With a pick for each workload, every round is paid on all of them. Their finals settle the rest.
            stages = [Stage.GLANCE, Stage.FIRST] if self._each else [Stage.FIRST, Stage.SECOND]
            beside = self._traits.sampling.beside_leader
            await self._engine.race(self._worker, field, leader, [workload], stages, time_anchor=beside)
        return self._engine.not_failed(field)
