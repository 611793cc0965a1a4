"""The end of the race: the finalists, the pick, and a fresh proof of its gain."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from truetune.core.config import Config
from truetune.core.record import Pick
from truetune.core.trial import Failure, Status
from truetune.engine.candidate import Entry
from truetune.engine.track import Track
from truetune.measure import race
from truetune.stats.samples import center
from truetune.stats.score import loses_too_much
from truetune.stats.verdict import Gain, Samples, gain

_FINALISTS = 20
_FINAL_S = 2.0  # fewer finalists, where one round of them all would take longer
_RUN_OFF, _RUN_OFF_DEPTH, _RUN_OFF_S = 5, 3, 0.25  # the closest few get three times the samples, if cheap and needed
_RECHECKS, _RECHECK_S = 4, 0.02
_FINALS = _PROOFS = 3  # at most
_NOISY = 0.1

_Times = dict[str, dict[str, list[float]]]  # by variant, then workload


class Final:
    def __init__(self, track: Track) -> None:
        self._track, self._ledger, self._problem = track, track.ledger, track.problem
        self._workloads, self._traits = track.baseline.workloads, track.problem.backend.traits
        self._barred: set[str] = set()
        self._error = 0.0

    async def run(self) -> Pick:
        """Decide. Whenever a finalist fails, decide again without it."""
        self._base = await self._track.join()
        while self._ranking():
            failed = self._ledger.failed
            pick = await self._decide()
            if pick and self._ledger.failed == failed:
                return replace(pick, error=self._error, warnings=self._noise_warnings())
        return Pick(None, "none")

    def _ranking(self) -> list[str]:
        scores = self._ledger.candidates
        return sorted(scores.keys() - self._barred, key=lambda variant: (-scores[variant], variant))

    def _seconds(self, variant: str) -> float:
        return sum(self._ledger.board.times[variant].values())

    def _contenders(self) -> list[str]:
        """Return the variants whose scores are close enough to the best that they may really be the best."""
        ranking, board, ledger = self._ranking(), self._ledger.board, self._ledger
        times = board.times[ranking[0]]
        margin = max(race.margin(ledger.noise(each), self._track.baseline.tick, times[each]) for each in times)
        samples = race.depth(race.FINAL, self._traits.sampling.counts, self._seconds(ranking[0]))
        most = (
            6
            if self._traits.sampling.costly
            else max(6, min(_FINALISTS, int(_FINAL_S / samples / self._seconds(ranking[0]))))
        )
        least = ledger.candidates[ranking[0]] / (1 + margin)
        return list(islice((each for each in ranking if ledger.undisturbed_score(each, margin) >= least), most))

    async def _decide(self) -> Pick | None:
        field = {self._base.variant: self._base}
        times = await self._race_the_contenders(field)
        close = self._close_to_the_top(times) if times else []
        if self._run_off_pays(close):
            times = await self._time([field[each] for each in close[:_RUN_OFF]], race.FINAL, _RUN_OFF_DEPTH)
            close = self._close_to_the_top(times) + close[_RUN_OFF:] if times else []
        timed = [variant for variant in close if variant in (times or ())]
        if not timed:
            return None
        return await self._conclude(field[self._break_tie(timed)], [field[each] for each in dict.fromkeys(close)])

    async def _race_the_contenders(self, field: dict[str, Entry]) -> _Times | None:
        """Time the contenders, adding them to `field`. That rescores them, and can leave an outsider on top."""
        times = None
        for _ in range(_FINALS):
            for variant in self._contenders():
                field[variant] = field.get(variant) or await self._track.recall(variant)
            times = await self._time([entry for entry in field.values() if entry is not self._base], race.FINAL)
            if times is None or not self._ranking() or self._is_settled(times):
                break
        return times

    def _is_settled(self, times: _Times) -> bool:
        """Where samples are dear, an outsider earns another final only by a lead that luck does not explain."""
        scores, top = self._ledger.candidates, self._ranking()[0]
        timed = max((scores[variant] for variant in self._ranking() if variant in times), default=0.0)
        return top in times or (self._traits.sampling.costly and scores[top] <= timed * (1 + race.margin(0, 0, 1)))

    def _run_off_pays(self, close: Sequence[str]) -> bool:
        samples = _RUN_OFF_DEPTH * self._traits.sampling.counts[race.FINAL]
        cost = samples * sum(map(self._seconds, close[:_RUN_OFF]))
        doubt = max(map(self._ledger.noise, self._workloads)) / math.sqrt(self._traits.sampling.counts[race.FINAL])
        return (
            len(close) > 1
            and not self._traits.sampling.costly
            and cost < _RUN_OFF_S
            and doubt > self._traits.sampling.resolution
        )

    async def _time(self, entries: Sequence[Entry], stage: int, factor: int = 1) -> _Times | None:
        """Time entries beside the baseline on every workload. Return None if one of them failed."""
        track, field = self._track, self._track.standing([self._base, *entries])
        times: _Times = {entry.variant: {} for entry in field}
        for workload in self._workloads:
            counts = {entry: track.depth(stage, entry, workload) for entry in field}
            if stage == race.PROOF:  # in pairs
                counts = dict.fromkeys(counts, min(counts.values()))
            counts = {entry: count * (factor if entry in entries else 1) for entry, count in counts.items()}
            samples = await track.round(counts, workload, self._base.variant, confirms=stage == race.PROOF)
            if len(samples) < len(field):
                return None
            for variant, each in samples.items():
                times[variant][workload] = each
        return times

    def _gain(self, of: Samples, over: Samples) -> Gain:
        board = self._ledger.board
        return gain(of, over, board.times[self._base.variant], board.weights, self._track.baseline.tick)

    def _close_to_the_top(self, times: _Times) -> list[str]:
        """Return the best variant, then those that it does not beat by more than noise and one tick."""
        ranking = [variant for variant in self._ranking() if variant in times]
        least = 1 + self._traits.sampling.resolution
        return [each for each in ranking if self._gain(times[ranking[0]], times[each]).low <= least]

    def _break_tie(self, close: Sequence[str]) -> str:
        """Among variants that read the same to within the timer's resolution, take the first in space order."""
        top, tick = close[0], self._track.baseline.tick
        scores = self._ledger.candidates
        slack = 1 + max(self._traits.sampling.resolution, tick / self._seconds(top))
        equal = [variant for variant in close if scores[variant] * slack >= scores[top]]
        return min(equal, key=lambda variant: self._order(self._configs([variant])[0]))

    def _order(self, config: Config) -> tuple[int, ...]:
        return (-1,) if config == self._track.baseline.config else self._problem.job.space.position(config)

    def _configs(self, variants: Sequence[str]) -> list[Config]:
        return sorted((config for variant in variants for config in self._ledger.configs_of(variant)), key=self._order)

    async def _conclude(self, chosen: Entry, close: list[Entry]) -> Pick | None:
        base, default = self._base, self._problem.default
        comparable = base.variant in self._ledger.candidates and default in (None, self._track.baseline.config)
        pick = Pick(None, "keep_default", 1.0, (1.0, 1.0)) if comparable else Pick(None, "default_failed")
        times = {variant: self._ledger.board.times[variant] for variant in (chosen.variant, base.variant)}
        if comparable and chosen.variant != base.variant:
            if (proof := await self._prove(chosen)) is None:
                return None
            found, times = proof
            speedups = {each: times[base.variant][each] / times[chosen.variant][each] for each in self._workloads}
            if loses_too_much(speedups, self._problem.options.max_slowdown):
                self._barred.add(chosen.variant)
                return None
            if found.low > 1 + self._traits.sampling.resolution:
                pick = Pick(None, "faster", found.value, (found.low, found.high))
                close = [entry for entry in close if entry.variant != base.variant]
            else:
                chosen = base
        for entry in self._track.standing([*close, chosen]):
            await self._recheck(entry, thoroughly=entry.variant == chosen.variant)
        best, *_ = self._configs([chosen.variant])
        ties = [each for each in self._configs(list({e.variant for e in (chosen, *close)})) if each != best]
        default_times = dict(times[base.variant]) if comparable else {}
        return replace(pick, best=best, ties=ties, times=dict(times[chosen.variant]), default_times=default_times)

    async def _prove(self, chosen: Entry) -> tuple[Gain, dict[str, dict[str, float]]] | None:
        """Time the pick against the default afresh, since the winner of a race was also lucky."""
        least, base = 1 + self._traits.sampling.resolution, self._base.variant
        pooled: _Times = {variant: {each: [] for each in self._workloads} for variant in (chosen.variant, base)}
        for _ in range(_PROOFS):
            if (times := await self._time([chosen], race.PROOF)) is None:
                return None
            for variant, by_workload in times.items():
                for workload, samples in by_workload.items():
                    pooled[variant][workload] += samples
            found = self._gain(pooled[chosen.variant], pooled[base])
            if found.low > least or found.value <= least:
                break
        return found, {variant: {name: center(each) for name, each in pooled[variant].items()} for variant in pooled}

    async def _recheck(self, entry: Entry, thoroughly: bool) -> None:
        """Check a finalist again after its timing. A race may show only now and then."""
        track, seconds = self._track, self._seconds(entry.variant)
        if self._traits.sampling.costly and not self._traits.checking.verifies:
            return
        repeats = _RECHECKS if thoroughly and seconds < _RECHECK_S and not self._traits.sampling.costly else 1
        errors = []
        for workload in list(self._workloads) * repeats:
            outcome = await track.lane.check(entry, workload, track.deadlines.later_launch(workload, seconds))
            if isinstance(outcome, Failure):
                status = Status.UNSTABLE if outcome.status is Status.WRONG else outcome.status
                detail = f"it passed its first check, but not a later one: {outcome.detail}"
                track.fail(entry, track.placed(replace(outcome, status=status, detail=detail), workload))
                return
            errors.append(outcome.error)
        if thoroughly:
            self._error = max(errors)

    def _noise_warnings(self) -> list[str]:
        spread = max(map(self._ledger.noise, self._workloads))
        if spread < _NOISY:
            return []
        return [
            f"Samples of one config vary by {spread:.0%}, so close configs cannot be told apart. Is the device busy?"
        ]
