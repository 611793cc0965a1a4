"""Finals that are decided by time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from truetune.core.record import Pick
from truetune.core.traits import Sampling
from truetune.engine.decide.confirm import Confirmation
from truetune.engine.decide.ranked import RankedFinal
from truetune.engine.explore.standings import NEAR_TIE, Standings
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine, Times
from truetune.measure.race import Stage, margin
from truetune.stats.score import Mean, geometric_mean, loses_too_much, score
from truetune.stats.verdict import Gain, Samples, blocks, gain

_BRIEF_S = 2e-5  # below this, a launch that starts a microsecond late can hide a large gain
# Samples of such a launch at each place in memory, by attempt. With only two, one late sample hid a gain of 0.5 µs.
_AT_EACH_PLACE = 4, 8, 8
# Where one side is this many times slower, it takes few samples to prove that. Twelve still give an interval that
# ignores two outliers at each end.
_CLEAR_GAP, _FEWEST_IF_CLEAR = 1.1, 12
_FEWEST_FINALISTS = 6
_FINAL_S = 2.0  # there are fewer finalists where one round of them all would take longer than this
_HURRIED_FINALISTS = 3  # where samples are costly and time is limited
_MOST_RACES = 3
_ALTERNATIVES = 4  # ties that get further checks
_QUICK_S = 0.02  # they get those only if a launch takes less than this


class Seconds:
    """The metric of time.

    Where code and data lie in memory can change a time by several percent, and more samples at one place do not average
    that out. So the samples of each place count as one observation.
    """

    def __init__(self, engine: Engine, worker: DeviceWorker, standings: Standings, sampling: Sampling) -> None:
        self._engine, self._worker, self._standings, self._sampling = engine, worker, standings, sampling
        self.resolution = sampling.resolution

    async def observe(self, pick: Candidate, base: Candidate, workloads: Sequence[str], attempt: int) -> Times:
        pair, sampling = (pick, base), self._sampling
        seconds = {label: max(self._engine.seconds(each, label) for each in pair) for label in workloads}
        depths = {label: Stage.CONFIRM.depth(sampling.counts, seconds[label]) for label in workloads}
        if sampling.placements > 1 and sum(seconds.values()) < _BRIEF_S:
            depths = dict.fromkeys(workloads, _AT_EACH_PLACE[attempt] * sampling.placements)
        elif not attempt and self._is_clear(pair, workloads):
            depths = {label: min(depth, _FEWEST_IF_CLEAR) for label, depth in depths.items()}
        plans = {label: dict.fromkeys(pair, depths[label]) for label in workloads}
        times = await self._engine.measure(self._worker, plans, base, confirms=True)
        return {each: {label: self._by_place(own[label]) for label in own} for each, own in times.items()}

    def _is_clear(self, pair: Sequence[Candidate], workloads: Sequence[str]) -> bool:
        """Return whether the two are far apart everywhere, and a few samples will give their times precisely."""
        for label in workloads:
            faster, slower = sorted(self._engine.seconds(each, label) for each in pair)
            is_steady = self._standings.noise(label) <= self.resolution * math.sqrt(_FEWEST_IF_CLEAR)
            if not (is_steady and slower > _CLEAR_GAP * faster):
                return False
        return True

    def _by_place(self, samples: list[float]) -> list[float]:
        places = min(self._sampling.placements, len(samples))
        return blocks(samples, places) if places > 1 else samples

    def gain(self, of: Samples, over: Samples, mean: Mean = score) -> Gain:
        standings, baseline = self._standings, self._standings.baseline
        return gain(of, over, standings.board.times[baseline.variant], standings.weights, self._worker.tick, mean)


class TimeFinal(RankedFinal):
    _most_finalists = 20
    _stages: Sequence[Stage] = Stage.FINAL, Stage.RUN_OFF

    @cached_property
    def _metric(self) -> Seconds:
        return Seconds(self._engine, self._worker, self._standings, self._traits.sampling)

    @property
    def _is_hurried(self) -> bool:
        return self._traits.sampling.costly and self._options.time_limit is not None

    def contenders(self) -> list[str]:
        """Return the variants whose scores are close enough to the best that they may really be the best."""
        ranking, standings, sampling = self.ranking(), self._standings, self._traits.sampling
        times, seconds = self._times(ranking[0]), self._seconds(ranking[0])
        count = _HURRIED_FINALISTS if self._is_hurried else _FEWEST_FINALISTS
        if not sampling.costly:
            affordable = int(_FINAL_S / Stage.FINAL.depth(sampling.counts, seconds) / seconds)
            count = max(count, min(self._most_finalists, affordable))
        slack = max(margin(standings.noise(label), self._baseline.tick, times[label]) for label in times)
        least = standings.scores[ranking[0]] / (1 + slack)
        close = [each for each in ranking if standings.undisturbed_score(each, slack) >= least]
        underrated = [each for each in standings.underrated() if each not in self._barred]
        return [*close[:count], *underrated[:_FEWEST_FINALISTS]]

    async def race(self) -> Mapping[str, float]:
        """Rank the equally good variants in space order, so that noise seldom decides among them."""
        if self._setbacks is not None and self._log.setbacks > self._setbacks:
            await self.pass_over_failures()
        self._setbacks = self._log.setbacks
        self._close = await self._race_the_contenders() if self.ranking() else []
        if not self._close:
            return {}
        equal = sorted(self._equal_to(self._close[0]), key=self._log.place)
        return {variant: place / len(equal) for place, variant in enumerate(equal)}

    async def _race_the_contenders(self) -> list[str]:
        """Return the best variant, then those that it does not beat by more than noise and one tick."""
        base, setbacks = await self._engine.baseline_on(self._worker), self._log.setbacks
        stages = [Stage.FINAL] if self._traits.sampling.costly else self._stages
        field = {base.variant: base}
        # A race gives new scores, which can leave a candidate that was not in it on top.
        for _ in range(1 if self._is_hurried else _MOST_RACES):
            for variant in self.contenders():
                field[variant] = field.get(variant) or await self._engine.recall(variant)
            times = await self._engine.race(self._worker, field.values(), base, self.workloads, stages)
            if self._log.setbacks > setbacks or not self.ranking():
                return []
            samples = {candidate.variant: own for candidate, own in times.items()}
            timed = [variant for variant in self.ranking() if variant in samples]
            if timed and self._is_settled(timed[0]):
                break
        least = 1 + self._metric.resolution
        return [each for each in timed if self._metric.gain(samples[timed[0]], samples[each]).low <= least]

    def _is_settled(self, leader: str) -> bool:
        """Return whether the final can stop, because the race's leader has the best score of all.

        If samples are costly, it also stops unless a candidate that was left out now leads by more than noise.
        """
        scores, best = self._standings.scores, self.ranking()[0]
        if best == leader:
            return True
        return self._traits.sampling.costly and scores[best] <= scores[leader] * (1 + margin(0, 0, 1))

    def _equal_to(self, leader: str) -> list[str]:
        return self._within(self._metric.resolution, leader, self._close)

    def _within(self, share: float, leader: str, variants: Iterable[str]) -> list[str]:
        """Return the variants that are at most this share, or one tick, behind the leader."""
        scores, slack = self._standings.scores, max(share, self._baseline.tick / self._seconds(leader))
        return [each for each in variants if scores[each] * (1 + slack) >= scores[leader]]

    def _seconds(self, variant: str) -> float:
        return sum(self._times(variant).values())

    def _is_too_slow(self, found: Confirmation) -> bool:
        speedups = {label: found.base_costs[label] / found.costs[label] for label in self.workloads}
        return len(speedups) == len(self._board.weights) and loses_too_much(speedups, self._options.max_slowdown)

    def _geometric_losers(self) -> list[str]:
        speedups, weights = self._board.speedups, self._standings.weights
        return [each for each in self.ranking() if geometric_mean(speedups[each], weights) < 1]

    def _with_costs(
        self, pick: Pick, winner: str, default: str | None, confirmed: Mapping[str, Mapping[str, float]]
    ) -> Pick:
        times = confirmed or {each: self._times(each) for each in (winner, default) if each}
        return replace(pick, times=dict(times[winner]), default_times=dict(times[default]) if default else {})


class JobFinal(TimeFinal):
    """The only final of a job. Its ties are reported, and a user may take one, so they get further checks too."""

    async def confirm(self, variant: str) -> None:
        await super().confirm(variant)
        if not (winner := self.winner):
            return
        self.pick = self._with_ties()
        tied = {self._log.trials[config].variant for config in self.pick.ties}
        ties = [each for each in self._close if each in tied and each != winner.variant]
        for each in ties:
            await self._validator.check_again(await self._engine.recall(each), self.workloads)
        for each in self._alternatives(winner.variant, ties):
            if not self._log.has_failed(each):
                await self._validator.check_alternative(await self._engine.recall(each), self.workloads[0])
        if self._log.setbacks != self._setbacks:  # others may have been scored against the one that failed
            self._winner = None

    def _alternatives(self, winner: str, ties: Sequence[str]) -> list[str]:
        """Return the variants to check beside the winner: the first few ties, or else the runner-up.

        Slow ones are left out, unless the baseline has won and needs another config to be compared with.
        """
        if not self._traits.checking.validates:
            return []
        base, first = self._baseline.variant, self.workloads[0]
        others = [each for each in ties if each != base][:_ALTERNATIVES]
        others = others or [each for each in self.ranking() if each not in (winner, base)][:1]
        # On derived cases, only another config can show that the baseline is wrong.
        needed = others[:1] if winner == base and self._baseline.verified != "default" else []
        return [each for each in others if each in needed or self._board.times[each][first] < _QUICK_S]


class WorkloadFinal(TimeFinal):
    """The final on one workload. There are many, so it is short. It accepts a near tie, to ship fewer configs."""

    _most_finalists = 10
    _stages = Stage.SECOND, Stage.FINAL  # where times are steady, the first of these settles it

    def _equal_to(self, leader: str) -> list[str]:
        resolution = self._metric.resolution  # 0 where times are exact
        return self._within(max(resolution, NEAR_TIE) if resolution else 0.0, leader, self.ranking())


class OverallFinal(TimeFinal):
    """Finds the best single config, where each workload has its own pick too. It reuses the samples of their races."""

    def contenders(self) -> list[str]:
        return []

    async def _race_the_contenders(self) -> list[str]:
        return self.ranking()[:1]
