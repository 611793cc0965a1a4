"""The search on one device: check candidates as they arrive, and race them beside the leader."""

import time

from truetune.core.trial import Failure, Status
from truetune.core.worker import WorkerGone
from truetune.engine.candidate import Candidate
from truetune.engine.device import DeviceWorker
from truetune.engine.engine import Engine
from truetune.engine.problem import Problem
from truetune.engine.tasks import until
from truetune.engine.trials import TrialLog
from truetune.measure.race import Stage

_GATHERING_S = 0.25  # a batch takes no more candidates after this, so that trials end and are stored steadily
_PRUNINGS = 64  # with more workloads than this, hopeless candidates are not looked for before every one


class Overruled(Exception):
    """A config writes all that the baseline does and more, so the baseline's output was no fit reference."""

    def __init__(self, candidate: Candidate, failure: Failure) -> None:
        self.candidate, self.failure = candidate, failure


class SearchStage:
    """Runs for as long as the queue has candidates."""

    def __init__(
        self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, leader: Candidate | None = None
    ) -> None:
        self._engine, self._queue, self._log, self._worker = engine, engine.queue, log, worker
        self._traits = problem.backend.traits
        self._leader = leader  # whom newcomers are timed beside. None until one has been timed on this device
        self._taken: list[Candidate] = []
        self._suspect: Candidate | None = None  # has lost one worker, and now runs alone on one that was seen alive

    async def run(self) -> None:
        while not self._queue.is_over and not self._worker.gone:
            await until(lambda: self._queue.has_work or self._queue.is_over)
            try:
                if self._queue.has_work:
                    await self._try_batch()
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

    async def _update_leader(self) -> Candidate:
        """Time a new best beside the baseline afresh, so that its luck is not passed on to those scored against it."""
        engine, standings, sampling = self._engine, self._log.standings, self._traits.sampling
        base, best, scores = await engine.baseline_on(self._worker), standings.best, standings.scores
        rivals = []
        leading = scores.get((self._leader or base).variant, 0.0)
        if best and sampling.beside_leader and scores[best] > leading * (1 + sampling.resolution):
            rivals = engine.sound([self._leader, await engine.recall(best)])
        if self._leader is None or rivals:
            await engine.race(self._worker, rivals, base, standings.baseline.workloads, [Stage.SECOND])
            self._leader = max(
                engine.sound([base, *rivals]), key=lambda each: scores.get(each.variant, 0.0), default=base
            )
        return self._leader

    async def _try_batch(self) -> None:
        """Take a batch through the workloads, cheapest first, leaving behind those that can no longer win."""
        standings, device = self._log.standings, self._worker.device.label
        first, *others = standings.baseline.workloads
        await self._engine.baseline_on(self._worker)
        field = await self._gather(first)
        await self._queue.quiet()
        leader = await self._update_leader()
        field = await self._race(field, leader, first)
        for index, workload in enumerate(others):
            if index % (1 + len(others) // _PRUNINGS) == 0:
                unpaid = [each for each in field if all(workload not in one.also_ran for one in each.passed.values())]
                hopeless = [each for each in unpaid if standings.is_hopeless(each.variant)]
                self._log.finish(hopeless, device=device)
                field = [each for each in field if each not in hopeless]
            field = await self._race([each for each in field if await self._passes(each, workload)], leader, workload)
        self._log.finish(field, device=device)

    async def _gather(self, workload: str) -> list[Candidate]:
        field: list[Candidate] = []
        closes = time.monotonic() + _GATHERING_S
        while True:
            if self._queue.is_disturbing:  # nothing can be timed yet, so check whatever is built meanwhile
                await until(lambda: self._queue.has_work or not self._queue.is_disturbing or self._queue.expired)
                closes = time.monotonic() + _GATHERING_S
            if len(field) >= self._queue.share() or not (candidate := self._queue.take()):
                break
            if candidate.workers_lost and field:
                self._queue.release(1)
                self._queue.put_back([candidate])
                break
            self._taken.append(candidate)
            if candidate.workers_lost:  # this worker may have gone with the last, if they shared a machine
                await self._worker.ping()
                self._suspect = candidate
            unbuilt = [
                each for each in self._log.standings.baseline.workloads if isinstance(candidate.builds[each], Failure)
            ]
            if unbuilt:
                await self._passes(candidate, unbuilt[0])
            elif not self._log.shares_a_trial(candidate) and await self._passes(candidate, workload):
                field.append(candidate)
            if candidate.workers_lost or (time.monotonic() > closes and not self._can_linger()):
                break
        return field

    def _can_linger(self) -> bool:
        return self._traits.building.instant or self._queue.is_disturbing

    async def _passes(self, candidate: Candidate, workload: str) -> bool:
        outcome = await self._engine.first_check(self._worker, candidate, workload)
        if not isinstance(outcome, Failure):
            return True
        if outcome.covers_more:
            raise Overruled(candidate, outcome)
        self._engine.fail(self._worker, candidate, outcome)
        return False

    async def _race(self, field: list[Candidate], leader: Candidate, workload: str) -> list[Candidate]:
        """Return the candidates that have not failed by the end of it."""
        if field:
            stages, beside = [Stage.FIRST, Stage.SECOND], self._traits.sampling.beside_leader
            await self._engine.race(self._worker, field, leader, [workload], stages, time_anchor=beside)
        return self._engine.sound(field)
