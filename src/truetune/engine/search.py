"""The race as variants arrive: check them, time them beside the leader, and drop the clear losers."""

import time

from truetune.core.trial import Failure, Status
from truetune.core.worker import WorkerGone
from truetune.engine.candidate import Entry
from truetune.engine.queue import Intake
from truetune.engine.tasks import until
from truetune.engine.track import Overruled, Track
from truetune.engine.trials import Ledger
from truetune.measure import race
from truetune.stats.samples import center
from truetune.stats.score import loses_too_much

_GATHERING_S = 0.25  # a heat takes no more entries after this, so that trials end and are stored steadily
_FAR_BEHIND = 2  # a variant this many times slower than the leader gets one sample


def is_hopeless(ledger: Ledger, variant: str) -> bool:
    """Return whether the workloads run so far already rule a variant out."""
    board = ledger.board
    doubt = 1 + max(race.margin(ledger.noise(each), 0, 1) for each in board.weights)
    if loses_too_much({name: each * doubt for name, each in board.speedups[variant].items()}, ledger.max_slowdown):
        return True
    return ledger.best is not None and board.hope(variant) < ledger.candidates[ledger.best]


class Heats:
    """Runs on one device for as long as the intake has entries."""

    def __init__(self, track: Track, intake: Intake) -> None:
        self._track, self._intake = track, intake
        self._ledger, self._lane, self._traits = track.ledger, track.lane, track.problem.backend.traits
        self._taken: list[Entry] = []
        self._suspect: Entry | None = None  # has lost one worker, and now runs alone on one that was seen alive

    async def run(self) -> None:
        while not self._intake.is_over and not self._lane.gone:
            await until(lambda: self._intake.has_work or self._intake.is_over)
            try:
                if self._intake.has_work:
                    await self._follow_the_leader()
                    await self._heat()
            except WorkerGone as error:
                self._hand_over(error)
            finally:
                count, self._taken, self._suspect = len(self._taken), [], None
                self._intake.racing -= count
            self._intake.fill()

    def _hand_over(self, error: WorkerGone) -> None:
        """Give this device's unfinished trials to the others. A config is blamed only when it loses a second."""
        self._track.lose(error)
        for entry in self._taken:
            if entry.config not in self._ledger.trials and not self._ledger.is_waiting(entry):
                entry.workers_lost += 1
                if entry is self._suspect:
                    self._ledger.finish([entry], Failure(Status.CRASHED, "two workers were lost while running it."))
                else:
                    self._intake.put_back([entry])

    async def _follow_the_leader(self) -> None:
        """Time a new best beside the baseline afresh, so that its luck is not passed on to those scored by it."""
        track, lane, scores = self._track, self._lane, self._ledger.candidates
        base, best = await track.join(), self._ledger.best
        rivals = []
        if best and self._traits.sampling.beside_leader:
            leading = scores.get((lane.leader or base).variant, 0.0)
            if scores[best] > leading * (1 + self._traits.sampling.resolution):
                rivals = [lane.leader, await track.recall(best)]
        if lane.leader is None or rivals:
            for workload in track.baseline.workloads:
                field = track.standing([base, *rivals])
                await track.round({e: track.depth(race.SECOND, e, workload) for e in field}, workload, base.variant)
            lane.leader = max(track.standing([base, *rivals]), key=lambda e: scores.get(e.variant, 0.0), default=base)

    async def _heat(self) -> None:
        first, *others = self._track.baseline.workloads
        field = await self._race(await self._gather(first), first)
        for workload in others:
            unpaid = [entry for entry in field if all(workload not in each.also_ran for each in entry.passed.values())]
            hopeless = [entry for entry in unpaid if is_hopeless(self._ledger, entry.variant)]
            self._ledger.finish(hopeless, device=self._lane.device.label)
            field = [entry for entry in field if entry not in hopeless and await self._passes(entry, workload)]
            field = await self._race(field, workload)
        self._ledger.finish(field, device=self._lane.device.label)

    async def _gather(self, workload: str) -> list[Entry]:
        field: list[Entry] = []
        closes = time.monotonic() + _GATHERING_S
        while len(field) < self._intake.share() and (entry := self._intake.take()):
            if entry.workers_lost and field:
                self._intake.racing -= 1
                self._intake.put_back([entry])
                break
            self._taken.append(entry)
            if entry.workers_lost:  # this worker may have gone with the last, if they shared a machine
                await self._lane.ping()
                self._suspect = entry
            unbuilt = [each for each in self._track.baseline.workloads if isinstance(entry.builds[each], Failure)]
            if unbuilt:
                await self._passes(entry, unbuilt[0])
            elif not self._ledger.shares_a_trial(entry) and await self._passes(entry, workload):
                field.append(entry)
            if entry.workers_lost or (time.monotonic() > closes and not self._traits.building.instant):
                break
        return field

    async def _passes(self, entry: Entry, workload: str) -> bool:
        outcome = await self._track.first_check(entry, workload)
        if not isinstance(outcome, Failure):
            return True
        if outcome.covers_more:
            raise Overruled(entry, outcome)
        self._track.fail(entry, self._track.placed(outcome, workload))
        return False

    async def _race(self, field: list[Entry], workload: str) -> list[Entry]:
        """Time the field briefly, and again at more length those that might win. Return those that survived."""
        track, ledger, leader = self._track, self._ledger, self._lane.leader
        if not field:
            return []
        assert leader is not None
        best_s = ledger.board.times[ledger.best or leader.variant][workload]
        counts = {
            entry: 1
            if track.seconds(entry, workload) > _FAR_BEHIND * best_s + 1e-4
            else track.depth(race.HEAT, entry, workload)
            for entry in field
        }
        samples = await track.round(self._with_leader(counts, race.HEAT, workload), workload, leader.variant)
        field = [entry for entry in field if entry.variant in samples]
        best_s = min([*map(center, samples.values()), *([] if leader.variant in samples else [best_s])])
        close = {
            entry: track.depth(race.SECOND, entry, workload)
            for entry in field
            if not race.clearly_slower(samples[entry.variant], best_s, ledger.noise(workload), self._lane.tick)
            and track.depth(race.SECOND, entry, workload) > counts[entry]
        }
        if close:
            samples = await track.round(self._with_leader(close, race.SECOND, workload), workload, leader.variant)
        return [entry for entry in field if entry not in close or entry.variant in samples]

    def _with_leader(self, counts: dict[Entry, int], stage: int, workload: str) -> dict[Entry, int]:
        present = self._track.standing([self._lane.leader]) if self._traits.sampling.beside_leader else []
        return counts | {entry: self._track.depth(stage, entry, workload) for entry in present}
