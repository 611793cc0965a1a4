"""The end of a run with one pick: its final, then validation of the winner and of all that may be shipped."""

from collections.abc import Sequence
from dataclasses import replace

from truetune.core.record import Pick
from truetune.core.trial import Failure, Status
from truetune.engine.decide.final import Final
from truetune.engine.decide.validate import CAVEAT, ValidateStage, Validation, failed_later
from truetune.engine.decide.validator import Validator, with_validation
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem

_NOISY = 0.1
_ALTERNATIVES, _QUICK_S = 4, 0.02  # how many get further checks, if a launch takes less than this
_SPECIALISTS, _WORTH_SHIPPING = 8, 1.02  # how many are validated for export, and the gain on a workload that earns that


class SelectStage:
    """Runs on a worker that has its baseline."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._board, self._traits = log.standings.board, problem.backend.traits
        self._workloads, self._base = log.standings.workloads, log.standings.baseline.variant
        self._final = Final(problem, engine, log, worker, log.standings)
        self._validator = Validator(problem, engine, log, worker)

    async def run(self) -> Pick:
        """Decide. Whenever a finalist fails, decide again without it."""
        while self._final.ranking():
            setbacks = self._log.setbacks
            pick = await self._decide()
            if self._log.setbacks > setbacks:
                await self._final.pass_over_failures(self._validator)
            elif pick:
                return await self._completed(pick)
        return Pick(None, "none")

    async def _decide(self) -> Pick | None:
        final = self._final
        if not (close := await final.race()) or not (confirmed := await final.confirmed(final.break_tie(close))):
            return None
        pick, chosen = confirmed
        close = [each for each in close if each.variant != self._base or pick.verdict != "faster"]
        for tie in close:
            if tie.variant != chosen.variant:
                await self._check_again(tie)
        await self._check_alternatives(chosen, close)
        if not await self._validator.passes(chosen, self._workloads):
            return None
        tied = final.configs({each.variant for each in (chosen, *close)})
        return replace(pick, ties=[each for each in tied if each != pick.best])

    async def _check_again(self, candidate: Candidate) -> None:
        """Check a finalist after its timing, since a data race may show only now and then."""
        for workload in self._workloads if self._traits.checking.verifies or not self._traits.sampling.costly else ():
            if isinstance(outcome := await self._engine.check(self._worker, candidate, workload), Failure):
                self._engine.fail(self._worker, candidate, failed_later(outcome))
                return

    async def _check_alternatives(self, chosen: Candidate, ties: Sequence[Candidate]) -> None:
        """Look harder at the first few ties or, without any, at the runner-up, since a user may take one instead."""
        skipped, workload = {chosen.variant, self._base}, self._workloads[0]
        others = [each.variant for each in ties if each.variant not in skipped][:_ALTERNATIVES]
        others = others or [variant for variant in self._final.ranking() if variant not in skipped][:1]
        # On derived cases, only another config can show that the baseline is wrong.
        is_doubted = chosen.variant == self._base and self._log.standings.baseline.verified != "default"
        for variant in others if self._traits.checking.validates else ():
            is_affordable = self._board.times[variant][workload] < _QUICK_S
            if (is_affordable or (is_doubted and variant == others[0])) and not self._log.has_failed(variant):
                candidate = await self._engine.recall(variant)
                stage = ValidateStage(self._problem, self._engine, self._worker, candidate)
                if failure := await stage.run_as_alternative(workload):
                    self._engine.fail(self._worker, candidate, failure)

    async def _completed(self, pick: Pick) -> Pick:
        assert pick.best is not None
        validated, tried = self._validator.found, 0
        pick = concluded(pick, validated[self._log.trials[pick.best].variant], self._problem, self._log)
        if not self._traits.checking.validates:
            return pick
        while tried < _SPECIALISTS and not self._engine.queue.expired and (variant := self._next_specialist()):
            timed = [each for each in self._workloads if each in self._board.speedups[variant]]
            if await self._validator.passes(await self._engine.recall(variant), timed):
                tried += 1
                pick = replace(pick, warnings=[*pick.warnings, *self._caveats(variant, pick.warnings)])
        return replace(pick, validated=self._final.configs(e for e in validated if not self._log.has_failed(e)))

    def _caveats(self, variant: str, said: Sequence[str]) -> list[str]:
        """Return what validation warns of in a specialist, beyond what is said of the pick."""
        start = f"{self._final.configs([variant])[0].label}, which an export may ship, passes its checks, but"
        return [each.replace(CAVEAT, start) for each in self._validator.found[variant].warnings if each not in said]

    def _next_specialist(self) -> str | None:
        """Return the variant that gains most on some workload over all validated so far, so that export may ship it."""
        speedups, validated = self._board.speedups, self._validator.found
        served = {name: max(speedups[each].get(name, 0.0) for each in validated) for name in self._workloads}
        passed = dict.fromkeys(each.variant for each in self._log.trials.values() if each.status is Status.OK)
        gains = {
            each: max(value / served[name] for name, value in speedups[each].items())
            for each in passed
            if speedups.get(each)
        }
        best = max(gains, key=gains.__getitem__)
        return best if len(self._workloads) > 1 and gains[best] > _WORTH_SHIPPING else None


def concluded(pick: Pick, validation: Validation, problem: Problem, log: TrialLog) -> Pick:
    """Return a pick with what its validation found, and a warning if the timings were noisy."""
    spread = max(map(log.standings.noise, log.standings.workloads))
    noisy = f"Samples of one config vary by {spread:.0%}, so close configs cannot be told apart. Is the device busy?"
    pick = replace(pick, warnings=[noisy] * (spread >= _NOISY))
    if problem.backend.traits.checking.verifies:
        return with_validation(pick, validation)
    return replace(pick, warnings=[*pick.warnings, *validation.warnings])
