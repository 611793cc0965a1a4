"""One run of one job: find a baseline, search, select."""

import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from random import randrange
from typing import TypeVar

from truetune.core.calls import parameters_of
from truetune.core.config import Config
from truetune.core.energy import ENERGY
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice
from truetune.core.record import Pick, Record
from truetune.core.result import Progress, Result, with_notices
from truetune.core.trial import Status
from truetune.core.worker import Cluster, WorkerGone
from truetune.engine.decide.pick import PickStage
from truetune.engine.decide.refuted import fail_refuted_baseline, refute_again
from truetune.engine.explain import Explainer
from truetune.engine.explore.agreement import Splits, has_disputes
from truetune.engine.explore.baseline import BaselineStage
from truetune.engine.explore.earlier import picks_of_older_releases
from truetune.engine.explore.hints import Hints
from truetune.engine.explore.reuse import StalePick, checked_again, stored_key, why_not_reused
from truetune.engine.explore.search import Overruled, SearchStage
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.machine import machine_state
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import wait
from truetune.engine.sizes.between import BetweenStage, needs_untuned_sizes
from truetune.keys.digest import digest
from truetune.search import strategy_named
from truetune.search.strategy import SearchContext, Strategy
from truetune.stats.summary import summarize
from truetune.store import Store, StoredJob

T = TypeVar("T")

_PROGRESS_S = 0.1


def run_job(problem: Problem, store: Store, cluster: Cluster, started: float) -> Result:
    """Tune a job, going on from whatever the store holds for it. `started` is a `time.monotonic()`."""
    # If a run dies during a launch in a worker, the config is blamed only if the machine restarted or lacked memory.
    # A launch in this process can end the run by itself, so there the machine's state is not needed.
    machine = "" if problem.backend.traits.hosting.in_process else machine_state()
    notes = why_not_reused(problem, store)
    problem = _starting_with(problem, picks_of_older_releases(problem, store))
    with store.tuning(stored_key(problem, store), problem.info, machine) as stored:
        measured: set[Config] = set()
        if problem.options.retry_failed:
            problem = _starting_with(problem, _forget_failures(problem, stored))
        while True:
            log = TrialLog(problem, stored, started)
            with closing(Engine(problem, log, cluster, started)) as engine:
                run = Run(problem, engine, log, Hints(store, problem.info, stored.id), started)
                if run.must_start_over():
                    log.start_over()
                    continue
                try:
                    stored.set_pick(pick := _with_metrics(problem, run.execute(is_kept=store.is_file)))
                    return run.result(pick, measured, notes)
                except StalePick as stale:
                    notes.append(stale.notice)
                    stored.start_over([])
                except Overruled as overruled:
                    log.start_over(overruled.failure)
                    measured |= log.measured
                    problem = _starting_with(problem, [overruled.candidate.config])


def _with_metrics(problem: Problem, pick: Pick) -> Pick:
    metrics = {} if pick.best is None else problem.job.metrics.of(pick.best, pick.times, pick.joules)
    return replace(
        pick, metrics=metrics, each={label: _with_metrics(problem, each) for label, each in pick.each.items()}
    )


def _lacks_a_pick(pick: Pick) -> bool:
    return any(each.best is None for each in pick.each.values() or [pick])


def _starting_with(problem: Problem, configs: Sequence[Config]) -> Problem:
    """Return the problem with configs to try right after the default."""
    return replace(problem, options=replace(problem.options, first=[*configs, *problem.options.first]))


def _forget_failures(problem: Problem, stored: StoredJob) -> list[Config]:
    """Remove the failed trials from the store, and return those of their configs that the job still offers."""
    record = stored.record(with_stale=True)
    failed = [trial.config for trial in record.trials if trial.status is not Status.OK]
    stored.forget(failed)
    baseline = record.baseline
    if baseline and (
        problem.default in failed or baseline.config in failed or len(baseline.workloads) < len(problem.workloads)
    ):
        stored.start_over([])
    return [config for config in failed if problem.offers(config)]


class Run:
    """One attempt at a tuning. `run_job` makes another if the baseline or the stored pick turns out to be unfit."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, hints: Hints, started: float) -> None:
        self._problem, self._engine, self._log, self._hints = problem, engine, log, hints
        self._queue, self._builds, self._deadlines = engine.queue, engine.builds, engine.deadlines
        self._started, self._prepared, self._reported = started, time.monotonic(), 0.0
        self._stored_pick = log.stored_pick
        self._searches: dict[DeviceWorker, SearchStage] = {}
        self._stage = ""
        self._by_energy = problem.options.objective == ENERGY
        self._splits = Splits(problem, engine, log)

    def execute(self, is_kept: bool) -> Pick:
        """Tune, and return the pick. `is_kept` says that the store is a file, from which the pick can be exported."""
        try:
            return self._engine.run(self._tune_and_explain(is_kept), self._report)
        finally:  # so that an interrupted run stores its metrics too
            self._log.work_out_metrics()

    def _stored_answer(self) -> Pick | None:
        """Return the stored pick, if it answers this same request and no trial has changed since."""
        stored = self._stored_pick
        return stored if stored and stored.request == self._request() and stored.basis == self._basis() else None

    def _nothing_built(self) -> bool:
        """Return whether a whole run compiled nothing. The cause may be one that no hash covers: a missing library."""
        statuses = {trial.status for trial in self._log.trials.values()} - {Status.SCREENED}
        return bool(self._stored_pick and self._stored_pick.request) and statuses == {Status.BUILD_FAILED}

    def must_start_over(self) -> bool:
        """Return whether the stored baseline is in doubt, so that the job must be tuned again from the start.

        That is so if the default timed out and would now get longer. It is also so if the job had one config, whose
        output was compared with nothing, and may now have a second; or if its configs were split, and have changed.
        """
        problem, baseline, longest_s = self._problem, self._log.baseline, self._deadlines.longest_s
        if baseline is None:
            return False
        default = None if problem.default in (None, baseline.config) else self._log.trials.get(problem.default)
        if default and default.status is Status.TIMEOUT:
            least_s = longest_s if default.variant else self._builds.least_limit_s
            if (default.limit_s or least_s) < least_s:
                return True
        lacks_a_pick = self._stored_pick is not None and _lacks_a_pick(self._stored_pick)
        is_unsettled = problem.adopts and (
            baseline.verified == "none" or (lacks_a_pick and has_disputes(problem, self._log))
        )
        dropped_too_soon = (baseline.dropped_at_s or longest_s) < longest_s  # a workload on which the default timed out
        return dropped_too_soon or (is_unsettled and not self._stored_answer())

    def _request(self) -> str:
        """Return a hash of the space and of the options that decide which configs are tried."""
        options = self._problem.options
        strategy = options.strategy
        name = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", type(strategy).__name__)
        settings = name, options.budget, options.trial_timeout, options.time_limit is None, options.objective
        return digest(self._problem.job.space.fingerprint(), settings)

    def _basis(self) -> str:
        """Return a hash of all that a pick rests on: the trials' outcomes, and the way that they are scored."""
        trials = sorted(
            (each.config.key, each.variant, each.status.value, *sorted(each.failures))
            for each in self._log.trials.values()
        )
        return digest(trials, self._problem.info.weights, self._problem.options.max_slowdown, self._log.goal.metric)

    @cached_property
    def _strategy(self) -> Strategy:
        problem, options = self._problem, self._problem.options
        chosen = strategy_named(options.strategy) if isinstance(options.strategy, str) else options.strategy
        if not isinstance(chosen, type) and hasattr(chosen, "ask"):
            return chosen  # type: ignore[return-value]
        if not callable(chosen):
            raise InputError(f"strategy must be a name, or a class with ask and tell methods, not {chosen!r}.")
        seed = randrange(2**31) if options.seed is None else int(options.seed)
        costs = self._queue.capacity, self._queue.trial_cost
        context = SearchContext(
            problem.job.space, seed, options.budget, options.time_limit, self._hints, *costs, problem.job.each
        )
        if not parameters_of(chosen) or not hasattr(strategy := chosen(context), "ask"):
            raise InputError(
                f"strategy must take a SearchContext and give an object with ask and tell, unlike {chosen!r}."
            )
        return strategy

    async def _tune_and_explain(self, is_kept: bool) -> Pick:
        pick = await self._tune_for_export(is_kept)
        if not self._problem.options.explain:
            return pick
        self._stage, log = "explaining", self._log
        picks = {label: pick.each.get(label, pick) for label in self._problem.workloads}
        chosen = {
            label: await self._engine.recall(log.trials[each.best].variant)
            for label, each in picks.items()
            if each.best is not None and label in each.times
        }
        if not chosen:
            return pick
        return await self._on_a_device(
            lambda worker: Explainer(self._problem, self._engine, worker).explained(pick, chosen)
        )

    async def _tune_for_export(self, is_kept: bool) -> Pick:
        """Tune, and then check the untuned sizes that an export of the pick would serve."""
        pick = await self._tune()
        while needs_untuned_sizes(self._problem, pick, is_kept):
            refutations = self._refutations()
            pick = await self._with_untuned_sizes(pick)
            if self._refutations() > refutations:
                pick = replace(await self._final(), search=pick.search)
            pick = replace(pick, basis=self._basis())
        return pick

    async def _with_untuned_sizes(self, pick: Pick) -> Pick:
        return await self._on_a_device(
            lambda worker: BetweenStage(self._problem, self._engine, self._log, worker, pick).run()
        )

    async def _tune(self) -> Pick:
        problem, log, queue = self._problem, self._log, self._queue
        if self._stored_pick and log.baseline:
            stored = self._stored_pick
            self._stored_pick = await self._on_a_device(
                lambda worker: checked_again(problem, self._engine, log, worker, stored)
            )
        if (answer := self._stored_answer()) and not self._nothing_built():
            return answer
        if (earlier := self._stored_pick) and log.baseline:
            await self._on_a_device(lambda worker: refute_again(problem, self._engine, log, worker, earlier))
        self._open_queue()
        if self._by_energy:
            await self._on_a_device(DeviceWorker.require_meter)
        if not queue.is_over:
            await self._search()
            await self._give_second_chances()
        cut_short = queue.expired
        self._builds.abandon()
        pick = self._stored_pick
        if pick is None or pick.basis != self._basis():
            setbacks, pick = log.setbacks, await self._final()
            # If a finalist failed, retry the configs that were pruned against it.
            while log.setbacks > setbacks and await self._give_second_chances():
                self._builds.abandon()
                setbacks, pick = log.setbacks, await self._final()
            cut_short |= log.setbacks > setbacks and queue.expired
        search = getattr(self._strategy, "reason", type(self._strategy).__name__)
        return replace(pick, search=search, basis=self._basis(), request="" if cut_short else self._request())

    def _open_queue(self) -> None:
        """Tell the strategy of the stored trials, and queue the configs that go before its own."""
        problem, log = self._problem, self._log
        again = [*self._forget_the_disputed(), *self._forget_the_unfairly_stopped()]
        log.inform(self._strategy)
        default = [] if problem.default is None else [problem.default]
        first = [*default, *problem.options.first, *again]
        if problem.job.each:
            baselines = log.baseline.configs if log.baseline else []
            first = [*baselines, *first, *filter(problem.offers, self._hints.picks())]
        walkable = problem.info.size is not None  # in a vast, tight space the first config may take too long to find
        self._queue.open(self._strategy, first, in_order=problem.adopts and problem.default is None and walkable)

    async def _give_second_chances(self) -> bool:
        """Search again among the configs that would no longer be ruled out. Return whether there were any."""
        again = [] if self._queue.expired else self._forget_the_unfairly_stopped()
        for config in again:
            self._queue.admit(config)
        if again:
            await self._search()
        return bool(again)

    def _forget_the_disputed(self) -> list[Config]:
        """Return the configs to try again because no build at all worked, or because no two configs agreed."""
        if self._nothing_built():
            status = Status.BUILD_FAILED
        elif self._problem.adopts and self._log.baseline is None:
            status = Status.WRONG
        else:
            return []
        again = [trial.config for trial in self._log.trials.values() if trial.status is status]
        self._log.forget(again)
        return again

    def _forget_the_unfairly_stopped(self) -> list[Config]:
        """Return the configs that timed out or were pruned after a few workloads, and would not be now."""
        log, again = self._log, []
        for trial in log.trials.values():
            partial = trial.status is Status.OK and not log.standings.board.is_complete(trial.variant)
            pruned = partial and not log.goal.has_many_picks
            if self._deadlines.was_too_tight(trial) or (pruned and not log.standings.is_hopeless(trial.variant)):
                again.append(trial.config)
        log.forget(again)
        return again

    async def _search(self) -> None:
        """Find a baseline if there is none, and then search on every device until the queue is over."""
        problem, engine, log = self._problem, self._engine, self._log
        # In the caller's process, opening would hold up the builds. Nor can it overlap them, since loading their code
        # stalls the new timer's gate. So there it waits for the first check.
        if not problem.backend.traits.hosting.in_process:
            for worker in engine.live_workers():
                worker.begin_opening((log.baseline.workloads if log.baseline else problem.workloads)[0])
        while log.baseline is None and not self._queue.is_over:
            worker = engine.live_workers()[0]
            await BaselineStage(problem, engine, log, worker).run()
            self._searches[worker] = SearchStage(problem, engine, log, worker, leader=worker.baseline)
        self._queue.fill()
        while not self._queue.is_over:
            stages = [
                self._searches.setdefault(each, SearchStage(problem, engine, log, each))
                for each in engine.live_workers()
            ]
            for search in [engine.scheduler.spawn(stage.run()) for stage in stages]:
                await wait(search)

    async def _final(self) -> Pick:
        """Decide on the pick, and decide again for as long as that uncovers faults in it."""
        self._stage = "measuring energy" if self._by_energy else "confirming"
        problem, log = self._problem, self._log
        await self._on_a_device(self._splits.fail)
        while True:
            fail_refuted_baseline(self._engine, log)
            refutations = self._refutations()
            pick = await self._decided()
            is_split = await self._on_a_device(self._splits.fail)  # validation may have found more configs that differ
            if not is_split and self._refutations() == refutations:
                break
        if _lacks_a_pick(pick) and has_disputes(problem, log):
            return replace(pick, notices=[*pick.notices, Notice(Kind.SPLIT)])
        return pick

    def _refutations(self) -> int:
        """Count the derived cases on which the reference has found the baseline wrong.

        A new one voids the validations before it, in which agreeing with the baseline was enough to pass.
        """
        return sum(len(worker.baseline.refuted) for worker in self._engine.workers if worker.baseline)

    async def _decided(self) -> Pick:
        if (self._log.baseline if self._problem.job.each else self._log.best) is None:
            return Pick(None, "none", objective=self._problem.options.objective)
        pick = await self._on_a_device(lambda worker: PickStage(self._problem, self._engine, self._log, worker).run())
        noticed = [notice for worker in self._engine.workers for notice in worker.notices]
        return replace(pick, notices=[*pick.notices, *noticed, *self._engine.notices])

    async def _on_a_device(self, work: Callable[[DeviceWorker], Awaitable[T]]) -> T:
        """Do work on the first device, or on the next if that is lost."""
        while True:
            worker = self._engine.live_workers()[0]
            try:
                return await work(worker)
            except WorkerGone as error:
                self._engine.lose(worker, error)

    def _report(self) -> None:
        log, now, listener = self._log, time.monotonic(), self._problem.options.progress
        if listener is None or now < self._reported + _PROGRESS_S:
            return
        self._reported, best, done = now, log.best, len(log.trials)
        total = min(filter(None, (self._problem.info.size, self._queue.capacity())), default=None)
        progress = Progress(
            job=self._problem.job.name,
            done=done,
            total=total and max(total, done),
            failed=log.failed,
            best=log.configs_of(best)[0] if best else None,
            score=log.standings.scores[best] if best else None,
            elapsed_s=now - self._started,
            remaining_s=self._remaining_s(total, now),
            status=self._stage or getattr(self._strategy, "status", ""),
            devices={device.label: log.by_device[device.label] for device in self._problem.devices},
            workloads=log.leading_speedups(),
        )
        listener(progress)

    def _remaining_s(self, total: int | None, now: float) -> float | None:
        """Guess how long the rest of `total` trials will take at the rate so far, within the time limit."""
        rate = len(self._log.measured) / (now - self._prepared)
        if not (total and rate and self._queue.has_a_rate):
            return None
        allowed_s = (self._problem.options.time_limit or math.inf) - (now - self._started)
        return max(0.0, min((total - self._queue.spent) / rate, allowed_s))

    def result(self, pick: Pick, measured_before: set[Config], notes: Sequence[Notice]) -> Result:
        log = self._log
        if not self._problem.options.explain:  # a stored pick keeps its explanation, for the report
            pick = replace(pick, kernels={}, roofline={})
        result = summarize(Record(self._problem.info, log.baseline, pick=pick), log.in_order())
        measured = len((log.measured | measured_before) & log.trials.keys())
        on_devices: Counter[str] = Counter()
        for worker in self._engine.workers:
            on_devices.update(worker.seconds)
        seconds = {"prepare": self._prepared - self._started, "build": self._builds.seconds, **on_devices}
        metrics = self._problem.job.metrics.notices.values()
        return replace(
            with_notices(result, [*notes, *self._problem.backend.notices, *result.notices, *metrics]),
            measured=measured,
            reused=len(log.trials) - measured,
            seconds=seconds | {"total": time.monotonic() - self._started},
        )
