"""A final among all the configs that a search has ranked. Its winner must beat the default, which stays otherwise."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from truetune.core.notices import Kind, Notice
from truetune.core.record import Pick
from truetune.engine.decide.confirm import Confirmation, Metric, confirm
from truetune.engine.decide.decide import Final
from truetune.engine.decide.validate_once import Validator
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem


class RankedFinal(Final):
    """Runs on a worker that has its baseline. While there is a winner, `pick` is the verdict on it."""

    def __init__(
        self,
        problem: Problem,
        engine: Engine,
        log: TrialLog,
        worker: DeviceWorker,
        validator: Validator,
        workloads: Sequence[str],
    ) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._validator, self._options, self._traits = validator, problem.options, problem.backend.traits
        self.workloads, self._standings = workloads, log.standings_on(workloads)
        self._baseline, self._board = self._standings.baseline, self._standings.board
        self.pick = Pick(None, "none")
        self._winner: Candidate | None = None
        self._barred: set[str] = set()  # variants that break `max_slowdown`, or lose by the geometric mean
        self._close: Sequence[str] = ()  # the leader of the latest race, then those that it did not clearly beat
        self._setbacks: int | None = None  # the log's `setbacks` when that race began

    @property
    @abstractmethod
    def _metric(self) -> Metric: ...

    @property
    def winner(self) -> Candidate | None:
        if self._winner and not self._log.has_failed(self._winner.variant, self.workloads):
            return self._winner
        return None

    @property
    def is_open(self) -> bool:
        return self.winner is None and bool(self.ranking())

    def ranking(self) -> list[str]:
        """Return the variants that may be picked, fastest first."""
        return [variant for variant in self._standings.ranking() if variant not in self._barred]

    async def confirm(self, variant: str) -> None:
        """Make a variant the winner if a fresh measurement proves it better than the default. Else the default wins.

        If the variant fails or is barred, there is no winner, and the final stays open.
        """
        if self._log.has_failed(variant, self.workloads):  # in the race of another final
            return
        chosen, default = await self._engine.recall(variant), await self._default_to_beat()
        pick = Pick(None, "keep_default", 1.0, (1.0, 1.0)) if default else Pick(None, "default_failed")
        costs: dict[str, Mapping[str, float]] = {}
        if default and chosen.variant != default.variant:
            if not (found := await confirm(self._metric, chosen, default, self.workloads)):
                return
            if self._is_too_slow(found):
                self._barred.add(variant)
                return
            least = 1 + self._metric.resolution
            if found.geometric.low <= least < found.gain.low and default.variant in self.ranking():
                # Its losses cancel its gains, but a config with a lower score may still beat the default.
                self._barred.update([variant, *self._geometric_losers()])
                return
            costs = {chosen.variant: found.costs, default.variant: found.base_costs}
            if min(found.gain.low, found.geometric.low) > least:
                pick = Pick(None, "faster", found.gain.value, (found.gain.low, found.gain.high))
            elif default.variant in self.ranking():
                chosen = default
            else:
                pick = Pick(None, "default_failed", notices=[Notice(Kind.DEFAULT_TOO_SLOW)])
        pick = replace(pick, best=self._log.ordered_configs([chosen.variant])[0])
        self.pick = self._with_costs(pick, chosen.variant, default.variant if default else None, costs)
        self._winner = chosen

    async def pass_over_failures(self) -> None:
        """Validate from the fastest down until one passes. Configs often share a fault, and each would cost a race."""
        while ranking := self.ranking():
            if await self._validator.passes(await self._engine.recall(ranking[0]), self.workloads):
                return

    async def _default_to_beat(self) -> Candidate | None:
        """Return the default or, without one, the baseline: if it runs all these workloads and has not failed."""
        config, *others = {self._baseline.config_on(label) for label in self.workloads}
        trial = self._log.trials.get(config)
        is_default = not others and self._problem.default in (None, config)
        if is_default and trial and trial.variant in self._standings.scores:
            return await self._engine.recall(trial.variant)
        return None

    def _times(self, variant: str) -> dict[str, float]:
        return {label: self._board.times[variant][label] for label in self.workloads}

    def _with_ties(self) -> Pick:
        """Return the pick with the variants that it did not beat in the race, nor in its confirmation."""
        assert self._winner is not None
        tied = {self._winner.variant, *self._close}
        if self.pick.verdict == "faster":
            tied.discard(self._baseline.variant)
        return replace(self.pick, ties=[each for each in self._log.ordered_configs(tied) if each != self.pick.best])

    def _is_too_slow(self, found: Confirmation) -> bool:
        """Return whether a confirmation shows more slowdown than is allowed."""
        return False

    def _geometric_losers(self) -> list[str]:
        """Return the variants that are known to lose to the baseline by the geometric mean, and need no race."""
        return []

    @abstractmethod
    def _with_costs(
        self, pick: Pick, winner: str, default: str | None, confirmed: Mapping[str, Mapping[str, float]]
    ) -> Pick:
        """Return a pick with the figures of two variants: those that are `confirmed`, or else those of the race."""
