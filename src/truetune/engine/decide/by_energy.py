"""A final that is decided by energy.

The search has timed every config. Only those that could win get a window: a spell of repeated launches, during which
the device's energy counter is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random

from truetune.core.notices import Kind, Notice
from truetune.core.record import Pick
from truetune.core.trial import JOULES, Failure, Round
from truetune.core.workload import spread_out
from truetune.engine.decide.by_time import TimeFinal
from truetune.engine.decide.ranked import RankedFinal
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.measure.race import Stage, interleave
from truetune.stats.score import Mean, score
from truetune.stats.verdict import Gain, Samples, gain

_SHORT_S = 0.1  # a window for screening and for confirming. NVML's counter steps about this often
_NEAR = 0.8  # the configs with at least this share of the best score show what power to expect
_LOWER = 0.9  # a config that has had no window may draw as little as this share of that power
_PROBES = 8  # slower configs that are measured even so, from all over their range
# For each of two rounds: the most finalists, the share by which they may be behind the best, and their window.
_FINAL, _FINAL_S = (6, 0.06), 0.2
_RUN_OFF, _RUN_OFF_S = (3, 0.02), 0.4
_PASSES = 2  # windows for each finalist in a round
_PAIRS = 6  # of windows in a confirmation. Six are the fewest that give a 95% interval


class Joules:
    """The metric of energy. Variants are scored as for time, with joules in place of seconds."""

    resolution = 0.01

    def __init__(self, engine: Engine, log: TrialLog, worker: DeviceWorker, random: Random) -> None:
        self._engine, self._log, self._worker, self._random = engine, log, worker, random
        self._standings, self._base = log.standings, log.standings.baseline.variant

    def is_measured(self, variant: str) -> bool:
        return self._log.joules.get(variant, {}).keys() >= set(self._standings.workloads)

    def score_of(self, joules: Mapping[str, float]) -> float:
        scale = self._scale()
        return score({label: scale[label] / each for label, each in joules.items()}, self._standings.weights)

    def gain(self, of: Samples, over: Samples, mean: Mean = score) -> Gain:
        return gain(of, over, self._scale(), self._standings.weights, 0.0, mean)

    def _scale(self) -> Mapping[str, float]:
        """Return what makes workloads comparable: the baseline's energy or, if it failed before a window, its time."""
        return (self._log.joules if self.is_measured(self._base) else self._standings.board.times)[self._base]

    async def observe(
        self, pick: Candidate, base: Candidate, workloads: Sequence[str], attempt: int
    ) -> dict[Candidate, Samples]:
        found = await self.measure([pick.variant, base.variant], _SHORT_S, _PAIRS, confirms=True)
        return {each: found[each.variant] for each in (pick, base) if each.variant in found}

    async def measure(
        self, variants: Sequence[str], span_s: float = _SHORT_S, passes: int = 1, confirms: bool = False
    ) -> Mapping[str, Samples]:
        """Measure and log a round on each workload, in shuffled passes. A variant that fails is left out."""
        engine, worker, workloads = self._engine, self._worker, self._standings.workloads
        field = {each: await engine.recall(each) for each in variants if not self._log.has_failed(each)}
        if not field:
            return {}
        found = {each: {label: list[float]() for label in workloads} for each in field}
        for label in workloads:
            for variant in interleave(dict.fromkeys(field, passes), self._random):
                if variant not in found:
                    continue
                limit_s = engine.hang_limit([field[variant]], label)
                joules = await worker.energy(field[variant], label, span_s, limit_s, moving=confirms)
                if isinstance(joules, Failure):
                    failure = engine.naming_the_case(engine.deadlines.explain(joules, label, limit_s), label)
                    detail = f"when run many times, {failure.detail}"
                    engine.fail(worker, field[variant], replace(failure, detail=detail))
                    del found[variant]
                else:
                    found[variant][label].append(joules)
        if found:
            rounds = {label: {each: own[label] for each, own in found.items()} for label in workloads}
            device = worker.device.label
            self._log.add_energy([Round(each, device, self._base, rounds[each], confirms, JOULES) for each in rounds])
        return found


class EnergyFinal(RankedFinal):
    _left_out: Sequence[Notice] = ()  # says why, if some configs got no window

    @cached_property
    def _metric(self) -> Joules:
        return Joules(self._engine, self._log, self._worker, Random(self._options.seed))

    def ranking(self) -> list[str]:
        """Return the variants within `max_slowdown` of the fastest on every workload, fastest first."""
        ranking, limit, speedups = super().ranking(), self._options.max_slowdown, self._board.speedups
        if limit is None or not ranking:
            return ranking
        fastest = speedups[ranking[0]].items()
        return [each for each in ranking if all(speedups[each][label] * (1 + limit) >= top for label, top in fastest)]

    async def race(self) -> Mapping[str, float]:
        if self._options.max_slowdown is not None:  # it refers to the fastest config, so that must be validated first
            parts = self._problem, self._engine, self._log, self._worker, self._validator
            await TimeFinal(*parts, self.workloads).race()
            await self.pass_over_failures()
        if not self.ranking():
            return {}
        self._setbacks = self._log.setbacks
        self._left_out = await self._screen()
        self._close = await self._race_the_leaders()
        return {self._close[0]: 0.0} if self._close and self._log.setbacks == self._setbacks else {}

    async def confirm(self, variant: str) -> None:
        await super().confirm(variant)
        if self.winner:
            self.pick = replace(self._with_ties(), notices=[*self.pick.notices, *self._left_out])

    def _with_costs(
        self, pick: Pick, winner: str, default: str | None, confirmed: Mapping[str, Mapping[str, float]]
    ) -> Pick:
        joules = confirmed or self._log.joules
        pick = replace(pick, times=self._times(winner), joules=dict(joules[winner]))
        if default:
            return replace(pick, default_times=self._times(default), default_joules=dict(joules[default]))
        return pick

    def _scores(self) -> dict[str, float]:
        """Return the score of each allowed variant that has one, best first."""
        measured = filter(self._metric.is_measured, self.ranking())
        scores = {each: self._metric.score_of(self._log.joules[each]) for each in measured}
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    async def _screen(self) -> list[Notice]:
        """Give a short window to each variant that could win, fastest first. Return a notice of any that got none.

        Energy is power times time, so one that would lose even at the idle device's power is out for certain.
        """
        metric, joules, times = self._metric, self._log.joules, self._board.times
        first = self._baseline.variant, *self.ranking()[:1]
        await metric.measure([each for each in first if not metric.is_measured(each)])
        if all(map(metric.is_measured, self.ranking())):
            return []
        idle, probes = await self._worker.idle_watts(), list[str]()
        while (scores := self._scores()) and (possible := self._could_win(dict.fromkeys(self.workloads, idle))):
            near = [each for each, value in scores.items() if value >= _NEAR * max(scores.values())]
            usual = {label: min(joules[each][label] / times[each][label] for each in near) for label in self.workloads}
            likely = self._could_win({label: _LOWER * watts for label, watts in usual.items()})
            if not likely and not probes:
                probes = spread_out(possible)[:_PROBES]
            least = min(usual.values())
            following = likely or [each for each in probes if each in possible]
            if not following:
                return [Notice(Kind.ENERGY_HOPELESS, count=len(possible), needed=_LOWER * least, least=least)]
            if self._engine.queue.expired and len(scores) >= _PROBES:
                return [Notice(Kind.ENERGY_OUT_OF_TIME, count=len(possible))]
            await metric.measure(following[:1])
        return []

    def _could_win(self, watts: Mapping[str, float]) -> list[str]:
        """Return the variants without a window that would have the best score at this power, fastest first."""
        metric, times, best = self._metric, self._board.times, max(self._scores().values())
        return [
            each
            for each in self.ranking()
            if not metric.is_measured(each)
            and metric.score_of({label: max(watts[label], 1e-9) * times[each][label] for label in watts}) > best
        ]

    async def _race_the_leaders(self) -> list[str]:
        """Return the variant to pick, then those that it does not beat. Return none if the field has changed."""
        metric, base, least = self._metric, self._baseline.variant, 1 + self._metric.resolution
        field = self._leaders(list(self._scores()), *_FINAL)
        await self._time_carefully(field)
        found = await metric.measure(field, _FINAL_S, _PASSES) if len(field) > 1 else {}
        field, scores = self._leaders(field, *_RUN_OFF), self._scores()
        if field and scores[field[-1]] * least < scores[field[0]]:
            found = await metric.measure(field, _RUN_OFF_S, _PASSES)
        if not field or not (scores := self._scores()).keys() >= set(field):
            return []
        top = max(field, key=scores.__getitem__)
        if base in field and scores[base] * least >= scores[top]:
            top = base
        return [top, *(each for each in field if each != top and metric.gain(found[top], found[each]).low <= least)]

    def _leaders(self, variants: Sequence[str], most: int, behind: float) -> list[str]:
        scores = self._scores()
        best = [each for each in scores if each in variants][:most]
        return [each for each in best if scores[each] * (1 + behind) >= scores[best[0]]]

    async def _time_carefully(self, field: Sequence[str]) -> None:
        """Time the finalists again. The search may have given some one sample, too few to limit or report a time."""
        variants = self._baseline.variant, *self.ranking()[:1], *field
        base, *others = [await self._engine.recall(each) for each in variants]
        await self._engine.race(self._worker, others, base, self.workloads, [Stage.FINAL])
