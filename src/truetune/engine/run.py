"""One run of one job: baseline, heats, final."""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from random import randrange

from truetune.core.config import Config
from truetune.core.digest import digest
from truetune.core.errors import InputError
from truetune.core.keys import spelled
from truetune.core.record import Pick, Record
from truetune.core.result import Progress, Result
from truetune.core.trial import Status
from truetune.core.worker import Cluster, WorkerGone
from truetune.engine.baseline import Election
from truetune.engine.hints import Hints
from truetune.engine.machine import machine_state
from truetune.engine.problem import Problem
from truetune.engine.rig import Rig
from truetune.engine.search import Heats, is_hopeless
from truetune.engine.select import Final
from truetune.engine.tasks import wait
from truetune.engine.track import Overruled, Track
from truetune.engine.trials import Ledger
from truetune.search import strategy_named
from truetune.search.strategy import SearchContext, Strategy
from truetune.stats.summary import summarize
from truetune.store import Store, StoredJob

_PROGRESS_S = 0.1


def run_job(problem: Problem, store: Store, cluster: Cluster, started: float) -> Result:
    """Tune a job, going on from whatever the store holds for it. `started` is a `time.monotonic()`."""
    # A variant in a worker can end the run only by taking the machine down. One in this process needs no such help.
    machine = "" if problem.backend.traits.hosting.in_process else machine_state()
    with store.tuning(_stored_key(problem, store), problem.info, machine) as stored:
        measured: set[Config] = set()
        while True:
            with ExitStack() as workers:
                run = Run(problem, store, stored, cluster, workers, started)
                if run.doubts_the_baseline():
                    run.ledger.start_over()
                    continue
                try:
                    return run.result(run.execute(), measured)
                except Overruled as overruled:
                    run.ledger.start_over(overruled.failure)
                    measured |= run.ledger.measured
                    first = [overruled.entry.config, *problem.options.first]
                    problem = replace(problem, options=replace(problem.options, first=first))


def find_stored(problem: Problem, store: Store) -> StoredJob | None:
    return store.find(_stored_key(problem, store))


def _stored_key(problem: Problem, store: Store) -> str:
    """Return the job's key, passing over stored work whose stand-in baseline has since changed or left the space."""
    key = problem.key
    while (found := store.find(key)) and (baseline := found.baseline()):
        if problem.offers(baseline.config) and baseline.signature == problem.signature(baseline.config):
            break
        key = digest(key)
    return key


class Run:
    def __init__(
        self, problem: Problem, store: Store, stored: StoredJob, cluster: Cluster, workers: ExitStack, started: float
    ) -> None:
        self._problem, self._store = problem, store
        self._started, self._prepared, self._reported = started, time.monotonic(), 0.0
        record = stored.record()
        self._stored_pick = record.pick
        self.ledger = Ledger(problem, stored, record, started)
        rig = self._rig = Rig(problem, self.ledger, cluster, workers, started)
        self._scheduler, self._intake = rig.scheduler, rig.intake
        self._builds, self._deadlines = rig.builds, rig.deadlines
        self._deaths = stored.unfinished_launches()
        self._tracks: list[Track] = []
        self._stage = ""

    def execute(self) -> Pick:
        if (answer := self._stored_answer()) and not self._nothing_built():
            return answer
        pick = self._scheduler.run(self._tune(), self._report)
        self.ledger.stored.set_pick(pick)
        return pick

    def _stored_answer(self) -> Pick | None:
        stored = self._stored_pick
        return stored if stored and stored.request == self._request() and stored.basis == self._basis() else None

    def _nothing_built(self) -> bool:
        """Return whether a whole run compiled nothing. The cause may be one that no hash covers: a missing library."""
        statuses = {trial.status for trial in self.ledger.trials.values()} - {Status.SCREENED}
        return bool(self._stored_pick and self._stored_pick.request) and statuses == {Status.BUILD_FAILED}

    def doubts_the_baseline(self) -> bool:
        """Return whether the stored baseline was a makeshift, which more time or more configs may now improve on."""
        problem, baseline, longest_s = self._problem, self.ledger.baseline, self._deadlines.longest_s
        if baseline is None:
            return False
        default = None if problem.default in (None, baseline.config) else self.ledger.trials.get(problem.default)
        if default and default.status is Status.TIMEOUT:
            least_s = longest_s if default.variant else self._builds.least_limit_s
            if (default.limit_s or least_s) < least_s:
                return True
        unwitnessed = problem.adopts and baseline.verified == "none"
        return (baseline.dropped_at_s or longest_s) < longest_s or (unwitnessed and not self._stored_answer())

    def _request(self) -> str:
        options = self._problem.options
        strategy = options.strategy
        name = strategy if isinstance(strategy, str) else getattr(strategy, "__name__", type(strategy).__name__)
        settings = name, options.budget, options.trial_timeout, options.time_limit is None
        return digest(self._problem.job.space.fingerprint(), settings)

    def _basis(self) -> str:
        trials = sorted((each.config.key, each.variant, each.status.value) for each in self.ledger.trials.values())
        return digest(spelled(trials), self._problem.info.weights, self._problem.options.max_slowdown)

    @cached_property
    def _strategy(self) -> Strategy:
        problem, options = self._problem, self._problem.options
        chosen = strategy_named(options.strategy) if isinstance(options.strategy, str) else options.strategy
        if not isinstance(chosen, type) and hasattr(chosen, "ask"):
            return chosen  # type: ignore[return-value]
        if not callable(chosen):
            raise InputError(f"strategy must be a name, or a class with ask and tell methods, not {chosen!r}.")
        seed = randrange(2**31) if options.seed is None else int(options.seed)
        hints = Hints(self._store, problem.info, self.ledger.stored.id)
        costs = self._intake.capacity, self._intake.trial_cost
        return chosen(SearchContext(problem.job.space, seed, options.budget, options.time_limit, hints, *costs))

    async def _tune(self) -> Pick:
        problem, ledger, intake = self._problem, self.ledger, self._intake
        again = [*self._forget_the_disputed(), *self._forget_the_unfairly_stopped()]
        ledger.inform(self._strategy)
        first = [*([] if problem.default is None else [problem.default]), *problem.options.first, *again]
        walkable = problem.info.size is not None  # in a vast, tight space the first config may be out of reach
        intake.open(self._strategy, first, in_order=problem.adopts and problem.default is None and walkable)
        if not intake.is_over:
            await self._search()
            await self._give_second_chances()
        cut_short = intake.expired
        self._builds.abandon()
        pick = self._stored_pick
        if pick is None or pick.basis != self._basis():
            failed, pick = ledger.failed, await self._final()
            # A finalist that fails may be the one that others were dropped for.
            while ledger.failed > failed and await self._give_second_chances():
                self._builds.abandon()
                failed, pick = ledger.failed, await self._final()
            cut_short |= ledger.failed > failed and intake.expired
        search = getattr(self._strategy, "reason", type(self._strategy).__name__)
        return replace(pick, search=search, basis=self._basis(), request="" if cut_short else self._request())

    async def _give_second_chances(self) -> bool:
        again = [] if self._intake.expired else self._forget_the_unfairly_stopped()
        for config in again:
            self._intake.admit(config)
        if again:
            await self._search()
        return bool(again)

    def _forget_the_disputed(self) -> list[Config]:
        """Return the configs that failed for want of another that agreed with them, or of any build that worked."""
        ledger, undecided = self.ledger, self._problem.adopts and self.ledger.baseline is None
        doubtful = Status.BUILD_FAILED if self._nothing_built() else Status.WRONG if undecided else None
        again = [trial.config for trial in ledger.trials.values() if trial.status is doubtful]
        ledger.forget(again)
        return again

    def _forget_the_unfairly_stopped(self) -> list[Config]:
        """Return the configs that a limit or a cheap workload ruled out, and would not rule out now."""
        ledger, again = self.ledger, []
        for trial in ledger.trials.values():
            partial = trial.status is Status.OK and not ledger.board.is_complete(trial.variant)
            if self._deadlines.was_too_tight(trial) or (partial and not is_hopeless(ledger, trial.variant)):
                again.append(trial.config)
        ledger.forget(again)
        return again

    def _live_tracks(self) -> list[Track]:
        for device in self._problem.devices[len(self._tracks) :]:
            self._tracks.append(self._rig.track(device, self._deaths))
        if live := [track for track in self._tracks if not track.lane.gone]:
            return live
        raise InputError("every device's worker was lost. Finished trials are in the store: run again to resume.")

    async def _search(self) -> None:
        first_workload = (self.ledger.baseline.workloads if self.ledger.baseline else list(self._problem.cases))[0]
        for track in self._live_tracks():
            track.lane.begin_opening(first_workload)
        while self.ledger.baseline is None and not self._intake.is_over:
            await Election(self._live_tracks()[0], self._intake).run()
        self._intake.fill()
        while not self._intake.is_over:
            for heats in [self._scheduler.spawn(Heats(track, self._intake).run()) for track in self._live_tracks()]:
                await wait(heats)

    async def _final(self) -> Pick:
        self._stage = "confirming"
        while self.ledger.candidates:
            track = self._live_tracks()[0]
            try:
                pick = await Final(track).run()
            except WorkerGone as error:
                track.lose(error)
                continue
            noticed = [warning for each in self._tracks for warning in each.lane.warnings]
            return replace(pick, warnings=[*pick.warnings, *noticed, *self.ledger.warnings])
        return Pick(None, "none")

    def _report(self) -> None:
        ledger, now, listener = self.ledger, time.monotonic(), self._problem.options.progress
        if listener is None or now < self._reported + _PROGRESS_S:
            return
        self._reported, best, done = now, ledger.best, len(ledger.trials)
        total = min((each for each in (self._problem.info.size, self._intake.capacity()) if each), default=None)
        rate = len(ledger.measured) / (now - self._prepared)
        progress = Progress(
            job=self._problem.job.name,
            done=done,
            total=total and max(total, done),
            failed=ledger.failed,
            best=ledger.configs_of(best)[0] if best else None,
            score=ledger.candidates[best] if best else None,
            elapsed_s=now - self._started,
            remaining_s=max(0, total - done) / rate if total and rate else None,
            status=self._stage or getattr(self._strategy, "status", ""),
            devices={device.label: ledger.by_device[device.label] for device in self._problem.devices},
        )
        listener(progress)

    def result(self, pick: Pick, measured_before: set[Config]) -> Result:
        ledger = self.ledger
        result = summarize(Record(self._problem.info, ledger.baseline, pick=pick), ledger.in_order())
        measured = len((ledger.measured | measured_before) & ledger.trials.keys())
        on_devices: Counter[str] = Counter()
        for track in self._tracks:
            on_devices.update(track.lane.seconds)
        seconds = {"prepare": self._prepared - self._started, "build": self._builds.seconds, **on_devices}
        return replace(
            result,
            measured=measured,
            reused=len(ledger.trials) - measured,
            warnings=[*self._problem.backend.warnings, *result.warnings],
            seconds=seconds | {"total": time.monotonic() - self._started},
        )
