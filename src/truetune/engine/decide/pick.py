"""The end of a tuning: the finals that its goal calls for, and the `Pick` that their winners make."""

from collections.abc import Sequence
from dataclasses import replace

from truetune.core.config import Config
from truetune.core.energy import ENERGY
from truetune.core.notices import CAVEATS, Kind, Notice
from truetune.core.record import Pick
from truetune.core.trial import Status
from truetune.engine.decide.by_energy import EnergyFinal
from truetune.engine.decide.by_time import JobFinal, OverallFinal, WorkloadFinal
from truetune.engine.decide.decide import decide
from truetune.engine.decide.ranked import RankedFinal
from truetune.engine.decide.validate_once import Validator, with_validation
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem

_NOISY = 0.1  # a sample's relative deviation, from which the user is warned
# A specialist is a config that beats the pick on some workload, so that an export may ship it for that workload.
_SPECIALISTS = 8  # the most that are validated
_WORTH_SHIPPING = 1.02  # the gain that one must have


def _of_shipped(notice: Notice, config: str) -> Notice:
    """Return a notice so that, if it is a caveat, it names a shipped config rather than the pick."""
    return Notice(notice.kind, **notice.values, shipped=config) if notice.kind in CAVEATS else notice


class PickStage:
    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._goal, self._standings, self._checking = log.goal, log.standings, problem.backend.traits.checking
        self._validator = Validator(problem, engine, log, worker)

    async def run(self) -> Pick:
        await self._engine.baseline_on(self._worker)
        finals = self._finals()
        await decide(finals, self._engine, self._validator)
        pick = replace(self._concluded(finals), timer=self._worker.timer)
        if self._goal.metric == ENERGY:
            return replace(pick, objective=ENERGY, validated=pick.configs or None)
        if self._problem.job.each:
            own = {final.workloads[0]: final for final in finals if len(final.workloads) == 1}
            pick = replace(pick, each={label: self._pick_on(own.get(label)) for label in self._problem.workloads})
        elif pick.best is not None and self._checking.validates:
            pick = await self._with_specialists(pick)
        return replace(pick, validated=self._validated())

    def _finals(self) -> list[RankedFinal]:
        """Return a final for each group of workloads. The last is on all of them."""
        workloads = self._standings.workloads
        parts = self._problem, self._engine, self._log, self._worker, self._validator
        if self._goal.metric == ENERGY:
            return [EnergyFinal(*parts, workloads)]
        if not self._goal.has_many_picks:
            return [JobFinal(*parts, workloads)]
        finals: list[RankedFinal] = [WorkloadFinal(*parts, group) for group in self._goal.groups_among(workloads)]
        return [*finals, OverallFinal(*parts, workloads)] if len(finals) > 1 else finals

    def _concluded(self, finals: Sequence[RankedFinal]) -> Pick:
        """Return the pick for all workloads, with what validation found of every winner."""
        pick = finals[-1].pick if finals[-1].winner else Pick(None, "none")
        if not (winners := [final.winner.variant for final in finals if final.winner]):
            return pick
        if (spread := max(map(self._standings.noise, self._standings.workloads))) >= _NOISY:
            pick = replace(pick, notices=[*pick.notices, Notice(Kind.NOISY, spread=spread)])
        validation = self._validator.joint(winners)
        if self._checking.verifies:
            return with_validation(pick, validation)
        return replace(pick, notices=[*pick.notices, *validation.notices])

    def _pick_on(self, final: RankedFinal | None) -> Pick:
        if final and final.winner:
            return replace(final.pick, validated=self._validated(final.workloads))
        return Pick(None, "none")

    def _validated(self, on: Sequence[str] = ()) -> list[Config] | None:
        """Return the configs that an export may ship, or None if any that passed will do."""
        if not self._checking.validates:
            return None
        passed = [each for each in self._validator.found if self._validator.workloads[each].issuperset(on)]
        return self._log.ordered_configs(each for each in passed if not self._log.has_failed(each, on))

    async def _with_specialists(self, pick: Pick) -> Pick:
        """Validate the configs that beat the pick on some workload, so that an export may ship them."""
        speedups, count = self._standings.board.speedups, 0
        while count < _SPECIALISTS and not self._engine.queue.expired and (variant := self._next_specialist()):
            timed = [label for label in self._standings.workloads if label in speedups[variant]]
            if await self._validator.passes(await self._engine.recall(variant), timed):
                count += 1
                label = self._log.ordered_configs([variant])[0].label
                new = [each for each in self._validator.found[variant].notices if each not in pick.notices]
                pick = replace(pick, notices=[*pick.notices, *(_of_shipped(each, label) for each in new)])
        return pick

    def _next_specialist(self) -> str | None:
        """Return the variant that gains most on some workload over all that are validated so far."""
        speedups, workloads = self._standings.board.speedups, self._standings.workloads
        served = {label: max(speedups[each].get(label, 0.0) for each in self._validator.found) for label in workloads}
        passed = dict.fromkeys(each.variant for each in self._log.trials.values() if each.status is Status.OK)
        gains = {
            each: max(speedup / served[label] for label, speedup in speedups[each].items())
            for each in passed
            if speedups.get(each)
        }
        best = max(gains, key=gains.__getitem__)
        return best if len(workloads) > 1 and gains[best] > _WORTH_SHIPPING else None
