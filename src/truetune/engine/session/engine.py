"""The one object that builds, checks and measures. Tuning, `check`, the dry run and the audit are its clients."""

import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from random import Random
from typing import Any, TypeVar

from truetune.core.backend import Device, Passed
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.faults import faults_explained
from truetune.core.notices import Kind, Notice
from truetune.core.trial import Failure, Round, Status
from truetune.core.worker import Cluster, WorkerGone
from truetune.engine.explore.queue import CandidateQueue
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.builds import Builds
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.deadlines import Deadlines
from truetune.engine.session.device import DeviceWorker, no_longer_runs
from truetune.engine.session.problem import Problem
from truetune.engine.session.remote import Builder
from truetune.engine.session.retries import Retries
from truetune.engine.session.tasks import Scheduler, wait
from truetune.engine.session.turns import Turn
from truetune.engine.session.twins import Twins
from truetune.measure.race import Race, Stage, grouped, interleave
from truetune.stats.verdict import pass_scores
from truetune.store import Store
from truetune.workers.local import usable_cores

T = TypeVar("T")
Times = dict[Candidate, dict[str, list[float]]]  # samples, by candidate and then by workload

_DEATHS_TO_BLAME = 2  # runs in a row that must die in a config's launch. One death may be a power cut
_ROUND_ATTEMPTS = 5
_RECALLED = 128  # candidates kept in memory
_SLOWED_BY_BUILDS = 2  # how many times too slow a check may read, where builds run beside it


class Engine:
    """Owns a job's builders, device workers and queue. What it measures goes into the log.

    The devices' workers start when first needed, and all workers end with `close`.
    """

    def __init__(
        self,
        problem: Problem,
        log: TrialLog,
        cluster: Cluster,
        started: float,
        cached: bool = True,
        scheduler: Scheduler | None = None,
        turn: Turn | None = None,
    ) -> None:
        """Engines that run at the same time share one `scheduler`, and each has its own `turn` on its one device."""
        self._problem, self._log, self._cluster, self._turn = problem, log, cluster, turn
        self._closing = ExitStack()
        self._sampling, self._random = problem.backend.traits.sampling, Random(problem.options.seed)
        backend, device, jobs = problem.backend, problem.devices[0], problem.options.jobs
        if (most := backend.traits.building.most) and not jobs:
            jobs = min(most, usable_cores())
        cached &= backend.traits.building.cached
        builder = Builder(backend, device, cached)
        self.scheduler = scheduler or Scheduler()
        self.builds = Builds(problem, self.scheduler, lambda: cluster.builders(backend, builder, device, jobs), cached)
        self._closing.callback(self.builds.close)
        self.deadlines = Deadlines(problem, log, self.builds)
        twins = Twins(backend, log, self.builds)
        self.queue = CandidateQueue(problem, self.scheduler, log, self.builds, twins, started)
        self.workers: list[DeviceWorker] = []
        self.notices: list[Notice] = []
        self._recalled: OrderedDict[str, Candidate] = OrderedDict()  # by variant
        self._retries = Retries(problem, twins, self.deadlines, self.queue)

    def run(self, work: Coroutine[Any, Any, T], idle: Callable[[], None] = lambda: None) -> T:
        with faults_explained():
            return self.scheduler.run(work, idle)

    def close(self) -> None:
        self._closing.close()

    def hand_over_closing(self) -> Callable[[], None]:
        """Return what ends the workers, for another thread to call. `close` then does nothing."""
        return self._closing.pop_all().close

    def live_workers(self, count: int | None = None) -> list[DeviceWorker]:
        """Return a worker for each device, or for the first `count`, leaving out those that were lost."""
        for device in self._problem.devices[len(self.workers) : count]:
            self.workers.append(self._start(device))
        if live := [worker for worker in self.workers if not worker.gone]:
            return live
        raise InputError("every device's worker was lost. Finished trials are in the store: run again to resume.")

    def lose(self, worker: DeviceWorker, error: Exception) -> None:
        worker.gone = True
        self.notices.append(Notice(Kind.DEVICE_LOST, device=worker.device.label, error=str(error)))

    async def build(self, config: Config) -> Candidate:
        return await self.builds.candidate(config)

    async def recall(self, variant: str) -> Candidate:
        """Return the candidate of a variant whose trial has ended."""
        baseline = self._log.standings.baseline
        for worker in self.workers:
            if worker.baseline and worker.baseline.variant == variant:
                return worker.baseline
        if variant in self._recalled:
            self._recalled.move_to_end(variant)
            return self._recalled[variant]
        if variant != baseline.variant:
            candidate = await self.build(self._log.configs_of(variant)[0])
        else:
            built = {config: await self.build(config) for config in baseline.configs}
            candidate = built[baseline.config]
            candidate.builds |= {label: built[config].builds[label] for label, config in baseline.stand_ins.items()}
        candidate.variant = variant  # a compiler may not give the same bytes twice
        candidate.setup_s = self.deadlines.setup(0.0)
        self._recalled[variant] = candidate
        if len(self._recalled) > _RECALLED:
            self._recalled.popitem(last=False)
        return candidate

    async def recall_all(self, variants: Iterable[str]) -> None:
        """Build on all cores now, so that no build runs beside the timing that follows."""
        for task in [self.scheduler.spawn(self.recall(each)) for each in dict.fromkeys(variants)]:
            await wait(task)

    async def baseline_on(self, worker: DeviceWorker) -> Candidate:
        """Have a worker compare with the baseline, and return that."""
        worker.baseline = worker.baseline or await self.recall(self._log.standings.baseline.variant)
        return worker.baseline

    async def first_check(
        self, worker: DeviceWorker, candidate: Candidate, workload: str, adopt: bool = False
    ) -> Passed | Failure:
        """Check a candidate that has never run on this workload. The store notes the launch, in case the run dies."""
        deaths = self._log.deaths(candidate.config)
        allowed = _DEATHS_TO_BLAME + 1 if candidate.config == self._problem.default else _DEATHS_TO_BLAME
        if deaths >= allowed:
            return Failure(
                Status.CRASHED, f"{deaths} runs in a row died while launching it, so it was not tried again."
            )
        if failure := await worker.open(workload):
            return failure
        with self._log.launching(candidate.config):
            start, is_new = time.monotonic(), not candidate.passed
            outcome = await self.check(worker, candidate, workload, self.deadlines.first_launch(workload), adopt)
        self.queue.runs += is_new
        self.queue.runs_s += time.monotonic() - start
        return outcome

    async def check(
        self, worker: DeviceWorker, candidate: Candidate, case: str, limit_s: float | None = None, adopt: bool = False
    ) -> Passed | Failure:
        """Check a candidate on a case. Without `limit_s`, it must have run before, and only a hang is stopped."""
        limit = limit_s or self.hang_limit([candidate], case)
        return await self.with_retry(
            worker, candidate, case, limit, lambda: worker.check(candidate, case, limit, adopt)
        )

    async def with_retry(
        self,
        worker: DeviceWorker,
        candidate: Candidate,
        case: str,
        limit_s: float,
        check: Callable[[], Coroutine[Any, Any, T]],
    ) -> T | Failure:
        """Make a check, a second time if its failure may not be the candidate's fault. A failure names its case."""
        outcome = await self._retries.attempt(worker, candidate, case, limit_s, check)
        if not isinstance(outcome, Failure):
            return outcome
        label = self._problem.cases.workload(case).label
        self._keep_stored_trial(candidate, outcome, label)
        if outcome is candidate.builds[label]:  # a build's timeout has a limit of its own
            return self.naming_the_case(outcome, case)
        return self.naming_the_case(self.deadlines.explain(outcome, label, limit_s), case)

    def _keep_stored_trial(self, candidate: Candidate, failure: Failure, workload: str) -> None:
        """Raise if a config that passed in an earlier run now fails, and the machine may be to blame.

        Ending the run keeps the stored trial, which recording the failure would replace.
        """
        log = self._log
        is_stored = log.baseline and candidate.config in log.trials and candidate.config not in log.measured
        if failure.may_be_outside and is_stored and workload in log.standings.board.times.get(candidate.variant, ()):
            raise no_longer_runs(candidate, failure)

    def hang_limit(self, candidates: Iterable[Candidate], case: str) -> float:
        """Return a limit for one launch of any of these candidates, which only a hang should reach."""
        label = self._problem.cases.workload(case).label
        return self.deadlines.later_launch(label, max((self.seconds(each, label) for each in candidates), default=0.0))

    def naming_the_case(self, failure: Failure, case: str) -> Failure:
        """Name the case in a failure, unless it is the job's only one."""
        return failure if self._problem.workloads == [case] else replace(failure, detail=f"on {case}, {failure.detail}")

    def fail(self, worker: DeviceWorker, candidate: Candidate, failure: Failure, workload: str | None = None) -> None:
        """Fail a candidate. Where each workload has its pick, a failure on one leaves it in the running elsewhere."""
        if self._log.goal.has_many_picks and workload is not None and candidate.variant:
            self._log.fail_on(candidate.variant, workload, failure)
        elif candidate.config in self._log.trials:
            self._log.disqualify(candidate.variant, failure)
        else:
            self._log.finish([candidate], failure, worker.device.label)

    def not_failed(self, candidates: Iterable[Candidate | None], workloads: Sequence[str] = ()) -> list[Candidate]:
        """Return the candidates that have failed neither as a whole nor on these workloads, one for each variant."""
        by_variant = {each.variant: each for each in candidates if each}
        return [each for variant, each in by_variant.items() if not self._log.has_failed(variant, workloads)]

    def seconds(self, candidate: Candidate, workload: str) -> float:
        """Return a candidate's time, or a rough one if it has only been checked."""
        known = self._log.baseline and self._log.standings.board.times.get(candidate.variant, {}).get(workload)
        return known or (candidate.passed[workload].seconds if workload in candidate.passed else 0.0)

    async def race(
        self,
        worker: DeviceWorker,
        candidates: Iterable[Candidate],
        anchor: Candidate,
        workloads: Sequence[str],
        stages: Sequence[Stage],
        time_anchor: bool = True,
    ) -> Times:
        """Race candidates beside the `anchor` that they are scored against, and return the last round's samples."""
        standings, sampling = self._log.standings_on(workloads), self._sampling
        timed = anchor if time_anchor and not self._log.has_failed(anchor.variant, workloads) else None
        field = self.not_failed((each for each in candidates if not timed or each.variant != timed.variant), workloads)
        noise = max(map(standings.noise, workloads))
        race = Race(field, stages, sampling.counts, worker.tick, sampling.resolution, anchor=timed, known_noise=noise)
        # Without the anchor in the race, the best time so far shows who is too slow.
        outside_s = standings.best_seconds(workloads[0]) if timed is None and len(workloads) == 1 else float("inf")
        slack = _SLOWED_BY_BUILDS if self._problem.backend.traits.building.beside_checks else 1

        def plan(workload: str) -> dict[Candidate, int]:
            return race.plan(lambda each: self.seconds(each, workload), slack * standings.best_seconds(workload))

        times: Times = {}
        while race.running:
            times = await self.measure(worker, {each: plan(each) for each in workloads}, anchor)
            race.record({candidate: self._overall(samples) for candidate, samples in times.items()}, outside_s)
        return times

    async def measure(
        self,
        worker: DeviceWorker,
        plans: Mapping[str, Mapping[Candidate, int]],
        anchor: Candidate,
        confirms: bool = False,
    ) -> Times:
        """Time and log one round on each workload. A candidate that fails is failed in the log, and left out."""
        times: Times = {each: {} for plan in plans.values() for each in plan}
        rounds = []
        for workload, plan in plans.items():
            counts = {each: count for each, count in plan.items() if each in times}
            samples, failures = await self.sample(worker, counts, workload, self.hang_limit(counts, workload), confirms)
            for candidate, each in samples.items():
                times[candidate][workload] = each
            if samples:
                by_variant = {candidate.variant: each for candidate, each in samples.items()}
                rounds.append(Round(workload, worker.device.label, anchor.variant, by_variant, confirms))
            for candidate, failure in failures.items():
                del times[candidate]
                self.fail(worker, candidate, failure, workload)
        self._log.add_rounds(rounds)
        return times

    async def sample(
        self, worker: DeviceWorker, counts: Mapping[Candidate, int], workload: str, limit_s: float, moving: bool = False
    ) -> tuple[dict[Candidate, list[float]], dict[Candidate, Failure]]:
        """Time one round. If it fails, time each candidate alone to find the culprits, and repeat it without them.

        With `moving`, the samples are spread evenly over several places in memory.
        """

        async def round(counts: Mapping[Candidate, int]) -> dict[Candidate, list[float]] | Failure:
            places = min(self._sampling.placements, *counts.values()) if moving else 1
            shares = {each: count // places for each, count in counts.items()}
            orders = [interleave(shares, self._random) for _ in range(places)]
            times = await worker.time(orders, workload, limit_s)
            if isinstance(times, Failure):
                return self.deadlines.explain(times, workload, limit_s)
            return grouped((each for order in orders for each in order), times)

        failures = {each: built for each in counts if isinstance(built := each.builds[workload], Failure)}
        for attempt in range(_ROUND_ATTEMPTS):
            field = {each: count for each, count in counts.items() if each not in failures}
            outcome = await round(field) if field else {}
            if not isinstance(outcome, Failure):
                for each, failure in failures.items():
                    self._keep_stored_trial(each, failure, workload)
                return outcome, {each: self.naming_the_case(failure, workload) for each, failure in failures.items()}
            for candidate, count in field.items():
                alone = await round({candidate: count * 2**attempt})  # a rare fault takes more launches to show
                if isinstance(alone, Failure):
                    failures[candidate] = alone
        raise InputError(
            f"timing keeps failing on {worker.device.name}, though no variant fails alone: {outcome.detail} "  # type: ignore[union-attr]
            "One variant may be damaging another's memory."
        )

    def _overall(self, samples: Mapping[str, list[float]]) -> list[float]:
        """Return one time for each pass over the workloads: the baseline's total, divided by the pass's score."""
        if len(samples) == 1:
            return next(iter(samples.values()))
        board = self._log.standings.board
        base, passes = board.times[board.baseline], min(map(len, samples.values()))
        total = sum(base.values())
        return [total / each for each in pass_scores(samples, base, board.weights, passes)]

    def _start(self, device: Device) -> DeviceWorker:
        turn = self._turn or Turn()
        worker = DeviceWorker(self._problem, device, self._cluster, self.deadlines.longest_s, self.builds, turn)
        return self._closing.enter_context(closing(worker))


@contextmanager
def unstored_engine(
    problem: Problem,
    cluster: Cluster,
    cached: bool = True,
    scheduler: Scheduler | None = None,
    turn: Turn | None = None,
) -> Iterator[tuple[Engine, TrialLog]]:
    """Give an engine whose trials are kept in memory alone."""
    with Store() as store, store.tuning("", problem.info) as stored:
        log = TrialLog(problem, stored, started := time.monotonic())
        with closing(Engine(problem, log, cluster, started, cached, scheduler, turn)) as engine:
            try:
                yield engine, log
            except WorkerGone:
                raise InputError("the device's worker was lost. Run this again.") from None
