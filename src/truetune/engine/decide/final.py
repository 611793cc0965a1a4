"""The final of one ranking: race those that may be the best, then confirm the chosen one against the baseline."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from truetune.core.config import Config
from truetune.core.record import Pick
from truetune.engine.decide.confirm import confirm
from truetune.engine.decide.validator import Validator
from truetune.engine.explore.standings import Standings
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine, Times
from truetune.engine.session.problem import Problem
from truetune.measure.race import Stage, margin
from truetune.stats.score import loses_too_much
from truetune.stats.verdict import gain

_FEWEST_FINALISTS, _MOST_FINALISTS, _MOST_FOR_EACH = 6, 20, 10
_FINAL_S = 2.0  # fewer finalists, where one round of them all would take longer
_HURRIED_FINALISTS = 3  # where samples are costly and time is limited
_FINALS = 3  # at most


class Final:
    def __init__(
        self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, standings: Standings
    ) -> None:
        assert worker.baseline is not None
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._standings, self._board, self._base = standings, standings.board, worker.baseline
        self._baseline, self._sampling = standings.baseline, problem.backend.traits.sampling
        self._workloads = standings.workloads
        self._is_hurried = self._sampling.costly and problem.options.time_limit is not None
        self._barred: set[str] = set()  # by the limit on slowdown, in their confirmation

    def ranking(self) -> list[str]:
        return [variant for variant in self._standings.ranking() if variant not in self._barred]

    async def race(self) -> list[Candidate]:
        """Return the best candidate, then those close to it. Return none if a finalist failed, or none is left."""
        field, setbacks = {self._base.variant: self._base}, self._log.setbacks
        is_short = self._sampling.costly or self._problem.job.each
        stages = [Stage.FINAL] if is_short else [Stage.FINAL, Stage.RUN_OFF]
        # A final gives new scores, which can leave a candidate that was not in it on top.
        for _ in range(1 if self._is_hurried else _FINALS):
            for variant in self.contenders():
                field[variant] = field.get(variant) or await self._engine.recall(variant)
            times = await self._engine.race(self._worker, field.values(), self._base, self._workloads, stages)
            if self._log.setbacks > setbacks or not self.ranking():
                return []
            if self._is_settled(times):
                break
        return self._close_to_the_top(times)

    def contenders(self) -> list[str]:
        """Return the variants whose scores are close enough to the best that they may really be the best."""
        ranking, standings = self.ranking(), self._standings
        times, seconds = self._times(ranking[0]), self.seconds(ranking[0])
        doubt = max(margin(standings.noise(each), self._baseline.tick, times[each]) for each in times)
        affordable = (
            0 if self._sampling.costly else int(_FINAL_S / Stage.FINAL.depth(self._sampling.counts, seconds) / seconds)
        )
        most = min(_MOST_FOR_EACH if self._problem.job.each else _MOST_FINALISTS, affordable)
        least = standings.scores[ranking[0]] / (1 + doubt)
        close = (each for each in ranking if standings.undisturbed_score(each, doubt) >= least)
        doubted = [each for each in standings.underrated() if each not in self._barred][:_FEWEST_FINALISTS]
        return [*islice(close, _HURRIED_FINALISTS if self._is_hurried else max(_FEWEST_FINALISTS, most)), *doubted]

    def break_tie(self, close: Sequence[Candidate]) -> Candidate:
        """Among candidates that read the same to within the timer's resolution, take the first in space order."""
        top, scores = close[0].variant, self._standings.scores
        slack = 1 + max(self._sampling.resolution, self._baseline.tick / self.seconds(top))
        equal = [each for each in close if scores[each.variant] * slack >= scores[top]]
        return min(equal, key=lambda each: self.place(each.variant))

    async def confirmed(self, chosen: Candidate) -> tuple[Pick, Candidate] | None:
        """Return the verdict and its candidate, which is the baseline's if no gain is proved. None if one is out."""
        base, resolution = await self._rival(), self._sampling.resolution
        pick = Pick(None, "keep_default", 1.0, (1.0, 1.0)) if base else Pick(None, "default_failed")
        times, base_times = self._times(chosen.variant), self._times(base.variant) if base else {}
        if base and chosen.variant != base.variant:
            judges = self._engine, self._worker, self._standings, self._sampling
            if (confirmed := await confirm(*judges, chosen, base, self._workloads)) is None:
                return None
            found, times, base_times, _ = confirmed
            speedups = {each: base_times[each] / times[each] for each in times}
            if len(speedups) == len(self._board.weights) and loses_too_much(
                speedups, self._problem.options.max_slowdown
            ):
                self._barred.add(chosen.variant)
                return None
            if found.low > 1 + resolution:
                pick = Pick(None, "faster", found.value, (found.low, found.high))
            else:
                chosen, times = base, base_times
        best = self.configs([chosen.variant])[0]
        return replace(pick, best=best, times=dict(times), default_times=dict(base_times)), chosen

    async def pass_over_failures(self, validator: Validator) -> None:
        """Where one fast candidate fails validation, many may. Finding them here saves a final for each."""
        while ranking := self.ranking():
            if await validator.passes(await self._engine.recall(ranking[0]), self._workloads):
                return

    def seconds(self, variant: str) -> float:
        return sum(self._times(variant).values())

    def configs(self, variants: Iterable[str]) -> list[Config]:
        """Return the configs of variants: the baseline's first, and then in space order."""
        return sorted((config for variant in variants for config in self._log.configs_of(variant)), key=self._order)

    def place(self, variant: str) -> tuple[int, ...]:
        return self._order(self.configs([variant])[0])

    async def _rival(self) -> Candidate | None:
        """Return the config that a pick must beat on all these workloads, if one is still in the running."""
        config, *others = {self._baseline.config_on(each) for each in self._workloads}
        trial = self._log.trials.get(config)
        if others or not trial or trial.variant not in self._standings.scores:
            return None
        return await self._engine.recall(trial.variant) if self._problem.default in (None, config) else None

    def _times(self, variant: str) -> dict[str, float]:
        return {each: self._board.times[variant][each] for each in self._workloads}

    def _order(self, config: Config) -> tuple[int, ...]:
        return (-1,) if config == self._baseline.config else self._problem.job.space.position(config)

    def _is_settled(self, times: Times) -> bool:
        """Return whether the final can stop.

        If samples are costly, it is repeated only when a candidate that was left out now leads by more than noise.
        """
        scores, ranking, timed = self._standings.scores, self.ranking(), {each.variant for each in times}
        inside = max((scores[variant] for variant in ranking if variant in timed), default=0.0)
        return ranking[0] in timed or (self._sampling.costly and scores[ranking[0]] <= inside * (1 + margin(0, 0, 1)))

    def _close_to_the_top(self, times: Times) -> list[Candidate]:
        """Return the best candidate, then those that it does not beat by more than noise and one tick."""
        timed = {each.variant: each for each in times}
        ranking = [timed[variant] for variant in self.ranking() if variant in timed]
        scale = self._board.times[self._base.variant], self._standings.weights, self._baseline.tick
        return [
            each
            for each in ranking
            if gain(times[ranking[0]], times[each], *scale).low <= 1 + self._sampling.resolution
        ]
