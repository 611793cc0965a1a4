"""The end of a run: race the finalists, then confirm and validate the winner."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from truetune.core.config import Config
from truetune.core.record import Pick
from truetune.core.trial import Failure, Status
from truetune.engine.candidate import Candidate
from truetune.engine.confirm import confirm
from truetune.engine.device import DeviceWorker
from truetune.engine.engine import Engine, Times
from truetune.engine.problem import Problem
from truetune.engine.trials import TrialLog
from truetune.engine.validate import ValidateStage, Validation, failed_later
from truetune.measure.race import Stage, margin
from truetune.stats.score import loses_too_much
from truetune.stats.verdict import gain

_FEWEST_FINALISTS, _MOST_FINALISTS = 6, 20
_FINAL_S = 2.0  # fewer finalists, where one round of them all would take longer
_FINALS = 3  # at most
_NOISY = 0.1
_ALTERNATIVES, _QUICK_S = 4, 0.02  # how many get further checks, if a launch takes less than this
_SPECIALISTS, _WORTH_SHIPPING = 8, 1.02  # how many are validated for export, and the gain on a workload that earns that


class SelectStage:
    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._standings, self._board, self._traits = log.standings, log.standings.board, problem.backend.traits
        self._baseline, self._sampling = log.standings.baseline, problem.backend.traits.sampling
        self._workloads = self._baseline.workloads
        self._barred: set[str] = set()  # by the limit on slowdown, in their confirmation
        self._validated: dict[str, Validation] = {}

    async def run(self) -> Pick:
        """Decide. Whenever a finalist fails, decide again without it."""
        self._base = await self._engine.baseline_on(self._worker)
        while self._ranking():
            failed = self._log.failed
            pick = await self._decide()
            if pick and self._log.failed == failed:
                return await self._completed(pick)
            # Where one fast candidate fails validation, many may. Passing over them here saves a final for each.
            while self._log.failed > failed and (ranking := self._ranking()):
                if await self._validate(await self._engine.recall(ranking[0])):
                    break
        return Pick(None, "none")

    def _ranking(self) -> list[str]:
        return [variant for variant in self._standings.ranking() if variant not in self._barred]

    def _seconds(self, variant: str) -> float:
        return sum(self._board.times[variant].values())

    def _contenders(self) -> list[str]:
        """Return the variants whose scores are close enough to the best that they may really be the best."""
        ranking, standings = self._ranking(), self._standings
        times, seconds = self._board.times[ranking[0]], self._seconds(ranking[0])
        doubt = max(margin(standings.noise(each), self._baseline.tick, times[each]) for each in times)
        affordable = (
            0 if self._sampling.costly else int(_FINAL_S / Stage.FINAL.depth(self._sampling.counts, seconds) / seconds)
        )
        least = standings.scores[ranking[0]] / (1 + doubt)
        close = (each for each in ranking if standings.undisturbed_score(each, doubt) >= least)
        doubted = [each for each in standings.underrated() if each not in self._barred][:_FEWEST_FINALISTS]
        return [*islice(close, max(_FEWEST_FINALISTS, min(_MOST_FINALISTS, affordable))), *doubted]

    async def _decide(self) -> Pick | None:
        field, failed = {self._base.variant: self._base}, self._log.failed
        stages = [Stage.FINAL] if self._sampling.costly else [Stage.FINAL, Stage.RUN_OFF]
        for _ in range(_FINALS):  # a final gives new scores, which can leave a candidate that was not in it on top
            for variant in self._contenders():
                field[variant] = field.get(variant) or await self._engine.recall(variant)
            times = await self._engine.race(self._worker, field.values(), self._base, self._workloads, stages)
            if self._log.failed > failed or not self._ranking():
                return None
            if self._is_settled(times):
                break
        if not (close := self._close_to_the_top(times)):
            return None
        return await self._conclude(self._break_tie(close), close)

    def _is_settled(self, times: Times) -> bool:
        """Return whether the final can stop.

        If samples are costly, it is repeated only when a candidate that was left out now leads by more than noise.
        """
        scores, ranking, timed = self._standings.scores, self._ranking(), {each.variant for each in times}
        inside = max((scores[variant] for variant in ranking if variant in timed), default=0.0)
        return ranking[0] in timed or (self._sampling.costly and scores[ranking[0]] <= inside * (1 + margin(0, 0, 1)))

    def _close_to_the_top(self, times: Times) -> list[Candidate]:
        """Return the best candidate, then those that it does not beat by more than noise and one tick."""
        timed = {each.variant: each for each in times}
        ranking = [timed[variant] for variant in self._ranking() if variant in timed]
        scale = self._board.times[self._base.variant], self._board.weights, self._baseline.tick
        return [
            each
            for each in ranking
            if gain(times[ranking[0]], times[each], *scale).low <= 1 + self._sampling.resolution
        ]

    def _break_tie(self, close: Sequence[Candidate]) -> Candidate:
        """Among candidates that read the same to within the timer's resolution, take the first in space order."""
        top, scores = close[0].variant, self._standings.scores
        slack = 1 + max(self._sampling.resolution, self._baseline.tick / self._seconds(top))
        equal = [each for each in close if scores[each.variant] * slack >= scores[top]]
        return min(equal, key=lambda each: self._order(self._configs([each.variant])[0]))

    def _order(self, config: Config) -> tuple[int, ...]:
        return (-1,) if config == self._baseline.config else self._problem.job.space.position(config)

    def _configs(self, variants: Sequence[str]) -> list[Config]:
        return sorted((config for variant in variants for config in self._log.configs_of(variant)), key=self._order)

    async def _conclude(self, chosen: Candidate, close: list[Candidate]) -> Pick | None:
        base = self._base
        comparable = base.variant in self._standings.scores and self._problem.default in (None, self._baseline.config)
        pick = Pick(None, "keep_default", 1.0, (1.0, 1.0)) if comparable else Pick(None, "default_failed")
        times, base_times = self._board.times[chosen.variant], self._board.times[base.variant]
        if comparable and chosen.variant != base.variant:
            judges = self._engine, self._worker, self._standings, self._sampling
            confirmed = await confirm(*judges, chosen, base, self._workloads)
            if confirmed is None:
                return None
            found, times, base_times, _ = confirmed
            if loses_too_much(
                {each: base_times[each] / times[each] for each in times}, self._problem.options.max_slowdown
            ):
                self._barred.add(chosen.variant)
                return None
            if found.low > 1 + self._sampling.resolution:
                pick = Pick(None, "faster", found.value, (found.low, found.high))
                close = [each for each in close if each.variant != base.variant]
            else:
                chosen, times = base, base_times
        for tie in close:
            if tie.variant != chosen.variant:
                await self._check_again(tie)
        await self._check_alternatives(chosen, close)
        if not await self._validate(chosen):
            return None
        best, *_ = self._configs([chosen.variant])
        ties = [each for each in self._configs(list({e.variant for e in (chosen, *close)})) if each != best]
        return replace(
            pick, best=best, ties=ties, times=dict(times), default_times=dict(base_times) if comparable else {}
        )

    async def _check_again(self, candidate: Candidate) -> None:
        """Check a finalist after its timing, since a data race may show only now and then."""
        for workload in self._workloads if self._traits.checking.verifies or not self._sampling.costly else ():
            if isinstance(outcome := await self._engine.check(self._worker, candidate, workload), Failure):
                self._engine.fail(self._worker, candidate, failed_later(outcome))
                return

    async def _check_alternatives(self, chosen: Candidate, ties: Sequence[Candidate]) -> None:
        """Look harder at the first few ties or, without any, at the runner-up, since a user may take one instead."""
        skipped, workload = {chosen.variant, self._base.variant}, self._workloads[0]
        others = [each.variant for each in ties if each.variant not in skipped][:_ALTERNATIVES]
        others = others or [variant for variant in self._ranking() if variant not in skipped][:1]
        for variant in others if self._traits.checking.validates else ():
            if self._board.times[variant][workload] < _QUICK_S and not self._log.has_failed(variant):
                candidate = await self._engine.recall(variant)
                stage = ValidateStage(self._problem, self._engine, self._worker, candidate)
                if failure := await stage.run_as_alternative(workload):
                    self._engine.fail(self._worker, candidate, failure)

    async def _validate(self, candidate: Candidate) -> bool:
        if candidate.variant not in self._validated:
            timed = [each for each in self._workloads if each in self._board.speedups[candidate.variant]]
            outcome = await ValidateStage(self._problem, self._engine, self._worker, candidate).run(timed)
            if isinstance(outcome, Failure):
                self._engine.fail(self._worker, candidate, outcome)
                return False
            self._validated[candidate.variant] = outcome
        return True

    async def _completed(self, pick: Pick) -> Pick:
        assert pick.best is not None
        own = self._validated[self._log.trials[pick.best].variant]
        spread = max(map(self._standings.noise, self._workloads))
        noisy = (
            f"Samples of one config vary by {spread:.0%}, so close configs cannot be told apart. Is the device busy?"
        )
        pick = replace(pick, warnings=[noisy] * (spread >= _NOISY))
        pick = (
            with_validation(pick, own)
            if self._traits.checking.verifies
            else replace(pick, warnings=[*pick.warnings, *own.warnings])
        )
        if not self._traits.checking.validates:
            return pick
        tried = 0
        while tried < _SPECIALISTS and not self._engine.queue.expired and (variant := self._next_specialist()):
            tried += await self._validate(await self._engine.recall(variant))
        sound = [variant for variant in self._validated if not self._log.has_failed(variant)]
        return replace(pick, validated=self._configs(sound))

    def _next_specialist(self) -> str | None:
        """Return the variant that gains most on some workload over all validated so far, so that export may ship it."""
        speedups = self._board.speedups
        served = {name: max(speedups[each].get(name, 0.0) for each in self._validated) for name in self._workloads}
        passed = dict.fromkeys(each.variant for each in self._log.trials.values() if each.status is Status.OK)
        gains = {
            each: max(value / served[name] for name, value in speedups[each].items())
            for each in passed
            if speedups.get(each)
        }
        best = max(gains, key=gains.__getitem__)
        return best if len(self._workloads) > 1 and gains[best] > _WORTH_SHIPPING else None


def with_validation(pick: Pick, validation: Validation) -> Pick:
    """Return a pick with what its validation found."""
    return replace(
        pick,
        error=validation.error,
        checked=validation.describe(),
        is_blind=validation.is_blind,
        warnings=[*pick.warnings, *validation.warnings],
    )
