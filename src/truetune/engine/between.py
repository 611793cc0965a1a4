"""Choosing configs for the sizes that were not tuned, and checking them there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from truetune.core.config import Config
from truetune.core.workload import Workload, canonical, spread_out
from truetune.engine.device import DeviceWorker
from truetune.engine.engine import Engine
from truetune.engine.probes import Probes
from truetune.engine.problem import Problem
from truetune.engine.trials import TrialLog
from truetune.engine.validator import Validator
from truetune.ship.axes import points_of
from truetune.ship.cells import Cell, Span, around, leaves, partition
from truetune.ship.sizes import workloads_in

NEAR_TIE = 0.01  # a config this far behind the best will do, if that makes the shipped ones fewer
_MOST_FAILURES = 32  # after so many on one size, only the baseline is still tried


@dataclass(frozen=True)
class _Range:
    """Untuned sizes that share their configs."""

    key: str
    losses: Mapping[Config, float]  # best first
    sizes: Sequence[Workload]  # a sample, on which the rules are tested
    probes: Sequence[Sequence[Workload]]  # a config is checked on one size of each list
    near: str  # the nearest tuned workload
    is_guarded: bool = True  # the export tests the rules that are expressions, and so may hold several configs


class BetweenStage:
    """Fills `plan`. A config that is wrong on one untuned size serves none, unless no config is right on that size."""

    def __init__(
        self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, validator: Validator
    ) -> None:
        self._problem, self._engine, self._log, self._validator = problem, engine, log, validator
        self._rules, self._probes = problem.job.space._on_axes, Probes(problem, engine, log, worker)
        self._unfit: set[Config] = set()
        self.plan: dict[str, list[Config]] = {}
        self.unserved, self.warnings = self._probes.unserved, self._probes.warnings

    async def run(self, picks: Mapping[str, Config]) -> None:
        if not picks or not (self._problem.backend.traits.checking.verifies or self._rules):
            return  # with nothing to check, the export chooses by itself
        ranges, unfit = list(self._ranges(picks)), -1
        await self._probes.prepare(
            (self._in_order(each, picks)[0], sizes, each.near) for each in ranges for sizes in each.probes
        )
        while unfit < len(self._unfit):  # a config that was found unfit must leave the ranges planned before
            self.plan, unfit = {}, len(self._unfit)
            for each in ranges:
                self.plan[each.key] = await self._configs_for(each, picks)

    def _ranges(self, picks: Mapping[str, Config]) -> Iterator[_Range]:
        tuned = [each for each in self._problem.job.workloads if each.label in picks]
        inputs, points = points_of([canonical(each.values) for each in tuned])
        shares = [self._shares(each.label) for each in tuned]
        cells = [each for each in leaves(partition(inputs, points, range(len(tuned)))) if each.near]

        def sizes(cell: Cell, many: bool = bool(self._rules)) -> list[Workload]:
            return workloads_in(cell, inputs, tuned[cell.nearest[0]].values, many)

        for cell in sorted(spread_out(cells), key=lambda each: (_is_open(each), -len(_spans(each)))):
            probes = [] if _is_open(cell) else [sizes(cell)]
            yield _Range(cell.key(inputs), cell.ranking(shares), sizes(cell), probes, tuned[cell.nearest[0]].label)
        varied = [index for index in range(len(inputs)) if len({point[index] for point in points}) > 1]
        if len(varied) != 1 or (axis := inputs[varied[0]]).kind is not int or axis.element is not None:
            return
        sides: dict[int, list[Cell]] = {index: [] for index in range(len(tuned))}
        for cell in (each for each in cells if _spans(each).keys() == {varied[0]}):
            for index in cell.near or ():
                sides[index].append(cell)
        for index, own in enumerate(tuned):  # as a table serves them: each size goes to the nearest entry
            served = [
                workload
                for cell in sides[index]
                for workload in sizes(cell)
                if _is_nearest(points[index][varied[0]], workload.values[axis.parameter], cell.bounds[varied[0]])
            ]
            ranking = sorted(shares[index], key=lambda config: (config != picks[own.label], -shares[index][config]))
            probes = [sizes(cell) for cell in sides[index] if not _is_open(cell)]
            losses = {config: float(config != picks[own.label]) for config in ranking}
            yield _Range(around(own.label), losses, served, probes, own.label, is_guarded=False)

    def _shares(self, workload: str) -> dict[Config, float]:
        scores = self._log.standings_on([workload]).scores
        top = max(scores.values())
        return {config: each / top for variant, each in scores.items() for config in self._log.configs_of(variant)}

    def _in_order(self, range_: _Range, picks: Mapping[str, Config]) -> list[Config]:
        shipped = {*picks.values(), *(config for configs in self.plan.values() for config in configs)}
        ties = [each for each, loss in range_.losses.items() if loss <= NEAR_TIE and each in shipped]
        return list(dict.fromkeys([*ties, *range_.losses]))

    async def _configs_for(self, range_: _Range, picks: Mapping[str, Config]) -> list[Config]:
        """Return the best config that is fit for the range, then those for where a rule bars the earlier ones."""
        ranking = [each for each in self._in_order(range_, picks) if each not in self._unfit]
        baseline, left = self._log.standings.baseline.config_on(range_.near), list(range_.sizes)
        chosen, failed = list[Config](), dict[Config, Workload]()
        for config in ranking:
            own = [size for size in left if not self._rules.broken(config, size.values)]
            if (left and not own) or (len(failed) >= _MOST_FAILURES and config != baseline):
                continue
            if self._needs_a_guard(config, left, ranking, range_.is_guarded) or self._has_failed(config):
                continue
            if size := await self._probes.failure(config, range_.probes, range_.near):
                failed[config] = size
            elif await self._is_valid(config, range_.near):
                chosen.append(config)
                if not (left := [size for size in left if size not in own]) or not range_.is_guarded:
                    break
        if failed and not chosen:
            self._probes.give_up_on(next(iter(failed.values())))
            return await self._configs_for(range_, picks)
        self._unfit |= failed.keys()
        return chosen

    def _needs_a_guard(
        self, config: Config, sizes: Sequence[Workload], others: Sequence[Config], guarded: bool
    ) -> bool:
        """Return whether a rule that the export cannot test bars a config from a size that another could serve."""
        barred = (size for size in sizes if self._rules.broken(config, size.values, functions_only=guarded))
        return any(not self._rules.broken(other, size.values) for size in barred for other in others)

    def _has_failed(self, config: Config) -> bool:
        return self._log.has_failed(self._log.trials[config].variant)

    async def _is_valid(self, config: Config, near: str) -> bool:
        """Validate a config that is no workload's pick, on a tuned workload near the range."""
        variant = self._log.trials[config].variant
        passed = [each for each in (near, *self._log.standings.workloads) if not self._log.has_failed(variant, [each])]
        return variant in self._validator.found or await self._validator.passes(
            await self._engine.recall(variant), passed[:1]
        )


def _spans(cell: Cell) -> dict[int, Span]:
    return {index: bound for index, bound in cell.bounds.items() if isinstance(bound, Span)}


def _is_open(cell: Cell) -> bool:
    """Return whether it lies beyond the tuned sizes, where a case may be too large to make."""
    return any(None in span for span in _spans(cell).values())


def _is_nearest(tuned: int, size: int, span: Span) -> bool:
    return all(abs(size - tuned) <= abs(size - end) for end in span if end is not None)
