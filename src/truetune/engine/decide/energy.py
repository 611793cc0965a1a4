"""The end of a run whose objective is energy. The search has timed every config; few get windows on the counter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random

from truetune.core.energy import ENERGY
from truetune.core.record import Pick
from truetune.core.trial import JOULES, Failure, Round
from truetune.core.workload import spread_out
from truetune.engine.decide.final import Final
from truetune.engine.decide.select import concluded
from truetune.engine.decide.validator import Validator
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.measure.race import Stage, interleave
from truetune.stats.samples import center
from truetune.stats.score import score
from truetune.stats.verdict import Gain, gain

_Joules = dict[str, dict[str, list[float]]]  # samples, by variant and then workload

_RESOLUTION = 0.01  # a saving below this share is none
_SHORT_S = 0.1  # the window that screens a config, and each of the confirmation's
_NEAR, _LOWER = 0.8, 0.9  # configs within this share of the best show what power to expect, and one may draw this of it
_PROBES = 8  # slower configs that are measured even so, from all over their range
_FINAL, _RUN_OFF = (6, 0.06, 0.2), (3, 0.02, 0.4)  # the most finalists, how far behind they may be, and their window
_PASSES, _PAIRS, _ATTEMPTS = 2, 6, 3  # six pairs are the fewest that give a 95% interval


class EnergyStage:
    """Runs on a worker that has its baseline. Variants are scored as for time, with joules in place of seconds."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._standings, self._times = log.standings, log.standings.board.times
        self._workloads, self._base = log.standings.workloads, log.standings.baseline.variant
        self._final = Final(problem, engine, log, worker, log.standings)
        self._validator = Validator(problem, engine, log, worker)
        self._random = Random(problem.options.seed)

    async def run(self) -> Pick:
        """Decide. Whenever a finalist fails or turns out too slow, decide again without it."""
        while self._final.ranking():
            if self._problem.options.max_slowdown is not None:  # the limit must not rest on a config that cheats
                await self._final.race()
                await self._final.pass_over_failures(self._validator)
            setbacks = self._log.setbacks
            if self._final.ranking() and (pick := await self._decide()) and self._log.setbacks == setbacks:
                return pick
        return Pick(None, "none", objective=ENERGY)

    async def _decide(self) -> Pick | None:
        left_out = await self._screen()
        if not (close := await self._race()) or not (pick := await self._confirmed(close[0])):
            return None
        assert pick.best is not None
        chosen = self._log.trials[pick.best].variant
        if not await self._validator.passes(await self._engine.recall(chosen), self._workloads):
            return None
        ties = [each for each in {chosen, *close} if each != self._base or pick.verdict == "keep_default"]
        notes = [*pick.warnings, *left_out]
        pick = concluded(pick, self._validator.found[chosen], self._problem, self._log)
        return replace(
            pick,
            ties=[each for each in self._final.configs(ties) if each != pick.best],
            validated=[pick.configs[0]],
            warnings=[*notes, *pick.warnings],
        )

    def _allowed(self) -> list[str]:
        """Return the variants that give up no more time than they may, fastest first."""
        ranking, limit = self._final.ranking(), self._problem.options.max_slowdown
        if limit is None or not ranking:
            return ranking
        speedups = self._standings.board.speedups
        fastest = speedups[ranking[0]].items()
        return [each for each in ranking if all(speedups[each][name] * (1 + limit) >= top for name, top in fastest)]

    def _is_measured(self, variant: str) -> bool:
        return self._log.joules.get(variant, {}).keys() >= set(self._workloads)

    def _score(self, joules: Mapping[str, float]) -> float:
        scale = self._scale()
        return score({name: scale[name] / each for name, each in joules.items()}, self._standings.weights)

    def _scale(self) -> Mapping[str, float]:
        """Return what makes workloads comparable: the baseline's energy or, if it failed before a window, its time."""
        return self._log.joules[self._base] if self._is_measured(self._base) else self._times[self._base]

    def _scores(self) -> dict[str, float]:
        """Return the score of each allowed variant that has one, best first."""
        scores = {each: self._score(self._log.joules[each]) for each in self._allowed() if self._is_measured(each)}
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    async def _screen(self) -> list[str]:
        """Give a short window to each variant that could win, fastest first. Return a warning of any that got none.

        Energy is power times time, so one that would lose even at the idle device's power is out for certain.
        """
        await self._measure([each for each in (self._base, *self._allowed()[:1]) if not self._is_measured(each)])
        if all(map(self._is_measured, self._allowed())):
            return []
        idle, probes = await self._worker.idle_watts(), list[str]()
        while (scores := self._scores()) and (possible := self._could_win(dict.fromkeys(self._workloads, idle))):
            near = [each for each, value in scores.items() if value >= _NEAR * max(scores.values())]
            usual = {
                name: min(self._log.joules[e][name] / self._times[e][name] for e in near) for name in self._workloads
            }
            likely = self._could_win({name: _LOWER * watts for name, watts in usual.items()})
            if not likely and not probes:
                probes = spread_out(possible)[:_PROBES]
            following = likely or [each for each in probes if each in possible]
            if not following or (self._engine.queue.expired and len(scores) >= _PROBES):
                needed = (
                    f"under {_LOWER * min(usual.values()):.0f} W, and the best draw {min(usual.values()):.0f} W or more"
                )
                why = "the time limit was reached" if following else f"each would have to draw {needed}"
                return [f"The energy of {len(possible):,} slower configs was not measured, as {why}."]
            await self._measure(following[:1])
        return []

    def _could_win(self, watts: Mapping[str, float]) -> list[str]:
        """Return the variants without a window that would have the best score at this power, fastest first."""
        best = max(self._scores().values())
        return [
            each
            for each in self._allowed()
            if not self._is_measured(each)
            and self._score({name: max(watts[name], 1e-9) * self._times[each][name] for name in watts}) > best
        ]

    async def _race(self) -> list[str]:
        """Return the variant to pick, then those that it does not beat. Return none if the field has changed."""
        field, found = list(self._scores()), _Joules()
        for is_run_off, (most, behind, span_s) in ((False, _FINAL), (True, _RUN_OFF)):
            scores = self._scores()
            field = [each for each in scores if each in field][:most]
            field = [each for each in field if scores[each] * (1 + behind) >= scores[field[0]]]
            if not is_run_off:
                await self._time_carefully(field)
            if len(field) > 1 and (not is_run_off or scores[field[-1]] * (1 + _RESOLUTION) < scores[field[0]]):
                found = await self._measure(field, span_s, _PASSES)
        if not field or not (scores := self._scores()).keys() >= set(field):
            return []
        top = max(field, key=scores.__getitem__)
        if self._base in field and scores[self._base] * (1 + _RESOLUTION) >= scores[top]:
            top = self._base
        return [top, *(e for e in field if e != top and self._gain(found, top, e).low <= 1 + _RESOLUTION)]

    async def _time_carefully(self, field: Sequence[str]) -> None:
        """The search may have given a slower config only one sample, which is too few for the limit and the result."""
        base, *others = [await self._engine.recall(each) for each in (self._base, *self._allowed()[:1], *field)]
        await self._engine.race(self._worker, others, base, self._workloads, [Stage.FINAL])

    async def _confirmed(self, chosen: str) -> Pick | None:
        """Measure the winner afresh against the default, which stays unless a saving is proved. None if one fails."""
        base, problem = self._base, self._problem
        has_rival = base in self._final.ranking() and problem.default in (None, self._standings.baseline.config)
        pick, joules = Pick(None, "keep_default", 1.0, (1.0, 1.0)), self._log.joules
        if not has_rival:
            pick = Pick(None, "default_failed")
        elif chosen != base:
            seen = {each: {name: list[float]() for name in self._workloads} for each in (chosen, base)}
            for _ in range(_ATTEMPTS):
                if len(more := await self._measure([chosen, base], _SHORT_S, _PAIRS, confirms=True)) < len(seen):
                    return None
                seen = {e: {name: old + more[e][name] for name, old in own.items()} for e, own in seen.items()}
                if not (found := self._gain(seen, chosen, base)).is_unproved(1 + _RESOLUTION):
                    break
            joules = {each: {name: center(samples) for name, samples in own.items()} for each, own in seen.items()}
            if found.low > 1 + _RESOLUTION:
                pick = Pick(None, "faster", found.value, (found.low, found.high))
            elif base in self._allowed():
                chosen = base
            else:
                said = "No saving over the default was proved, but the default is slower than max_slowdown allows."
                pick = Pick(None, "default_failed", warnings=[said])
        return replace(
            pick,
            best=self._final.configs([chosen])[0],
            objective=ENERGY,
            times=dict(self._times[chosen]),
            default_times=dict(self._times[base]) if has_rival else {},
            joules=dict(joules[chosen]),
            default_joules=dict(joules[base]) if has_rival else {},
        )

    def _gain(self, found: _Joules, of: str, over: str) -> Gain:
        return gain(found[of], found[over], self._scale(), self._standings.weights, 0.0)

    async def _measure(
        self, variants: Sequence[str], span_s: float = _SHORT_S, passes: int = 1, confirms: bool = False
    ) -> _Joules:
        """Measure and log a round on each workload, in shuffled passes. A variant that fails is left out."""
        engine, worker = self._engine, self._worker
        field = {each: await engine.recall(each) for each in variants if not self._log.has_failed(each)}
        found: _Joules = {each: {name: [] for name in self._workloads} for each in field}
        for name in self._workloads if field else ():
            for variant in (each for each in interleave(dict.fromkeys(field, passes), self._random) if each in found):
                limit_s = engine.hang_limit([field[variant]], name)
                joules = await worker.energy(field[variant], name, span_s, limit_s, moving=confirms)
                if isinstance(joules, Failure):
                    failure = engine.placed(engine.deadlines.explain(joules, name, limit_s), name)
                    engine.fail(
                        worker, field[variant], replace(failure, detail=f"when run many times, {failure.detail}")
                    )
                    del found[variant]
                else:
                    found[variant][name].append(joules)
        samples = {name: {each: own[name] for each, own in found.items()} for name in self._workloads if found}
        self._log.add_energy(
            [Round(name, worker.device.label, self._base, each, confirms, JOULES) for name, each in samples.items()]
        )
        return found
