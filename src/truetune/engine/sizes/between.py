"""Choosing configs for the sizes that were not tuned, and checking them there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean

from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.record import Pick, SizeRange
from truetune.core.trial import Status
from truetune.core.workload import Workload, canonical, spread_out
from truetune.engine.decide.validate_once import Validator
from truetune.engine.explore.standings import NEAR_TIE
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.engine.sizes.probes import Probes
from truetune.engine.sizes.reach import Reaches, SizeAxis, SizeProbe, axes_of
from truetune.ship.axes import points_of, size_axes
from truetune.ship.cells import Cell, SizeSpan, around, leaves, partition
from truetune.ship.sizes import is_nearest, size_of, workloads_in

_FEWEST_CELLS = 32  # so many cells of sizes get a check of their own, or one for each tuned workload if that is more
_RUNNERS_UP = 8  # configs that are tried in place of a job's one pick, where that fails on an untuned size


@dataclass(frozen=True)
class _Range:
    """Untuned sizes that share their configs."""

    key: str
    losses: Mapping[Config, float]  # best first
    sizes: Sequence[Workload]  # a sample, on which the rules are tested
    probes: Sequence[Sequence[Workload]]  # a config is checked on one size of each list
    near: Workload  # the nearest tuned one
    is_guarded: bool = True  # the export tests each size, and so may hold several configs


def needs_untuned_sizes(problem: Problem, pick: Pick, is_kept: bool) -> bool:
    """Return whether `BetweenStage` has work to do. Only a pick that `is_kept` in a store can be exported."""
    info, traits = problem.info, problem.backend.traits
    if not pick.configs or pick.probed_under == info.rules or info.function_rules:
        return False
    if info.each:  # with nothing to check, the export chooses by itself
        return traits.checking.verifies or bool(info.rules)
    can_make_cases = not traits.hosting.in_process  # a live call has only its own arguments
    return is_kept and traits.checking.verifies and can_make_cases and bool(size_axes(problem.job.workloads))


class BetweenStage:
    """Adds to a pick what an export needs for the untuned sizes: the reach of each config that may serve them."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, pick: Pick) -> None:
        self._problem, self._engine, self._log, self._worker, self._pick = problem, engine, log, worker, pick
        self._verifies = problem.backend.traits.checking.verifies
        self._picks = {label: each.best for label, each in pick.each.items() if each.best is not None}
        workloads = {each.label: each for each in problem.job.workloads}
        tuned = [workloads[each] for each in log.standings.workloads if each in self._picks or not pick.each]
        self._axes = axes_of(tuned) if self._verifies else []
        self._probes, self._validator = Probes(problem, engine, log, worker), Validator(problem, engine, log, worker)
        self._reaches = Reaches(problem, log, self._probes, self._axes)
        self._plan: dict[str, list[Config]] = {}

    async def run(self) -> Pick:
        """Plan and check, and plan again for as long as the checks make a config fail."""
        pick, log = self._pick, self._log
        await self._engine.baseline_on(self._worker)
        ranges = list(self._ranges()) if pick.each else []
        await self._probes.prepare(self._likely(ranges))
        while True:
            setbacks, self._plan = log.setbacks, {}
            for each in ranges:
                self._plan[each.key] = await self._configs_for(each)
            for axis in self._axes:
                await self._cover(axis)
            await self._reaches.check_together()
            if not self._reaches.withdraw_failed():
                await self._validator.finish()
                if log.setbacks == setbacks:
                    break
        further = [each for variant in self._validator.found for each in log.configs_of(variant)]
        return replace(
            pick,
            ties=self._not_failed(pick.ties),
            validated=None if pick.validated is None else self._not_failed([*pick.validated, *further]),
            between=self._plan,
            reaches=list(self._reaches.found.values()),
            probed_under=self._problem.info.rules,
            unserved=self._probes.unserved,
        )

    def _not_failed(self, configs: Iterable[Config]) -> list[Config]:
        trials = self._log.trials
        return [each for each in configs if each in trials and trials[each].status is Status.OK]

    def _likely(self, ranges: Sequence[_Range]) -> Iterator[tuple[Config, Workload, Workload]]:
        """Yield the checks that are likely to be made: each a config, a size and the tuned workload near it."""
        wanted = {(config, axis): None for axis in self._axes for config in self._leaders(axis)}
        for each in ranges:
            config = self._in_order(each)[0]
            wanted |= {(config, axis): None for axis in self._reaches.moved(each.sizes, each.near)}
            for sizes in each.probes:
                yield from ((config, size, each.near) for size in islice(self._probes.allowed(config, sizes), 1))
        yield from ((config, *probe) for config, axis in wanted for probe in self._reaches.likely(config, axis))

    def _leaders(self, axis: SizeAxis) -> list[Config]:
        """Return the configs that an export is likely to pick on an axis, but for those that the ranges choose."""
        pick, log = self._pick, self._log
        if pick.each:  # an axis of whole numbers is divided into ranges
            own = [] if axis.input.kind is int else [self._picks[each.label] for each in axis.workloads]
            return list(dict.fromkeys(own))
        speedups = log.standings.board.speedups
        shippable = self._not_failed(log.trials if pick.validated is None else pick.validated)
        leaders = [
            max(shippable, key=lambda each: speedups.get(log.trials[each].variant, {}).get(workload.label, 0.0))
            for workload in axis.workloads
        ]
        return list(dict.fromkeys([pick.configs[0], *leaders]))[: 1 + _RUNNERS_UP]

    async def _cover(self, axis: SizeAxis) -> None:
        """Find the reach of an axis's leaders. Where they fall short, try the default and the runners-up."""
        leaders, default = self._leaders(axis), self._problem.default
        reaches = [await self._reaches.of(config, axis) for config in leaders]
        is_covered = any(each.is_whole for each in reaches)
        if is_covered and not self._problem.info.rules:
            return
        if default is not None and self._not_failed([default]):
            reaches.append(await self._reaches.of(default, axis))
        if is_covered or self._pick.each or self._pick.objective != TIME:
            return
        failed = self._failed_probes([*leaders, *([] if default is None else [default])], [axis])
        if not failed:
            return
        for config in self._runners_up(leaders):
            if config == default and not reaches[-1].failure:
                return
            if not await self._passes_one(config, failed):
                continue
            reach = await self._reaches.of(config, axis)
            if reach.step and await self._is_valid(config) and reach.is_whole:
                return

    def _runners_up(self, leaders: Sequence[Config]) -> list[Config]:
        """Return the next best configs, also among those too slow to be timed everywhere, and last the baseline."""
        log, speedups = self._log, self._log.standings.board.speedups

        def speedup(config: Config) -> float:
            return fmean(speedups.get(log.trials[config].variant, {}).values() or [0.0])

        others = sorted(
            (each for each in self._not_failed(log.trials) if each not in leaders), key=speedup, reverse=True
        )
        return [*others[:_RUNNERS_UP], *self._not_failed([log.standings.baseline.config])]

    def _ranges(self) -> Iterator[_Range]:
        """Divide the untuned sizes into cells, and yield a range for each. With one axis, also yield a table's."""
        picks = self._picks
        tuned = [each for each in self._problem.job.workloads if each.label in picks]
        inputs, points = points_of([canonical(each.values) for each in tuned])
        shares = [self._shares(each.label) for each in tuned]
        cells = [each for each in leaves(partition(inputs, points, range(len(tuned)))) if each.near]
        cells = sorted(spread_out(cells), key=lambda each: (_is_open(each), -len(_spans(each))))
        most = max(_FEWEST_CELLS, len(tuned)) if self._verifies else 0
        probed = {id(each) for each in cells[:most] if not _is_open(each)}

        sizes = {id(each): workloads_in(each, inputs, tuned[each.closest]) for each in cells}
        for cell in cells:
            probes = [sizes[id(cell)]] if id(cell) in probed else []
            yield _Range(cell.key(inputs), cell.ranking(shares), sizes[id(cell)], probes, tuned[cell.closest])
        varied = [index for index in range(len(inputs)) if len({point[index] for point in points}) > 1]
        if len(varied) != 1 or (axis := inputs[varied[0]]).kind is not int or axis.element is not None:
            return  # a table needs exactly one varied size, a whole number
        sides: dict[int, list[Cell]] = {index: [] for index in range(len(tuned))}
        for cell in (each for each in cells if _spans(each).keys() == {varied[0]}):
            for index in cell.near or ():
                sides[index].append(cell)
        for index, own in enumerate(tuned):  # as a table serves them: each size goes to the nearest entry
            served = [
                workload
                for cell in sides[index]
                for workload in sizes[id(cell)]
                if is_nearest(points[index][varied[0]], size_of(workload, axis), cell.bounds[varied[0]])
            ]
            ranking = sorted(shares[index], key=lambda config: (config != picks[own.label], -shares[index][config]))
            probes = [sizes[id(cell)] for cell in sides[index] if id(cell) in probed]
            losses = {config: float(config != picks[own.label]) for config in ranking}
            yield _Range(around(own.label), losses, served, probes, own, is_guarded=False)

    def _shares(self, workload: str) -> dict[Config, float]:
        """Return each config's speed on a workload, as a share of the best."""
        scores = self._log.standings_on([workload]).scores
        top = max(scores.values())
        return {config: each / top for variant, each in scores.items() for config in self._log.configs_of(variant)}

    def _in_order(self, range_: _Range) -> list[Config]:
        """Return a range's configs, best first. Of near ties, those that are shipped anyway go first."""
        shipped = {*self._picks.values(), *(config for configs in self._plan.values() for config in configs)}
        ties = [each for each, loss in range_.losses.items() if loss <= NEAR_TIE and each in shipped]
        return list(dict.fromkeys([*ties, *range_.losses]))

    async def _configs_for(self, range_: _Range) -> list[Config]:
        """Return the best config that is fit for the range, then further ones for the sizes that it cannot serve."""
        probes, near, left = self._probes, range_.near, list(range_.sizes)
        ranking, axes = self._in_order(range_), self._reaches.moved(left, near)
        chosen, failed_by_faster = list[Config](), list[SizeProbe]()
        for config in ranking:
            own = list(probes.allowed(config, left))
            if (left and not own) or not self._not_failed([config]):
                continue
            if not range_.is_guarded and self._needs_a_guard(own, left, ranking):
                continue
            is_new = any((config, axis) not in self._reaches.found for axis in axes)
            if is_new and not await self._passes_one(config, failed_by_faster):
                continue
            reaches = {axis: await self._reaches.of(config, axis) for axis in axes}
            served, failed_probes = _within(reaches, own), self._failed_probes([config], axes)
            failed_by_faster, settled = failed_probes or failed_by_faster, set[Workload]()
            if not failed_probes and not any(each.failure for each in reaches.values()):
                settled.update(set(own).difference(served))  # no config can be checked on sizes like these
            is_fit = len(served) == len(own) or (range_.is_guarded and bool(served))
            if is_fit and not await self._fails_in(config, range_, reaches) and await self._is_valid(config, near):
                chosen.append(config)
                settled.update(served)
            left = [size for size in left if size not in settled]
            has_its_only_config = chosen and not range_.is_guarded
            if has_its_only_config or ((chosen or settled) and not left):
                break
        return chosen

    def _failed_probes(self, configs: Sequence[Config], axes: Sequence[SizeAxis]) -> list[SizeProbe]:
        """Return the first probe on which each of these configs failed, for each axis."""
        found = (self._reaches.failed_probes.get((config, axis)) for config in configs for axis in axes)
        return list(dict.fromkeys(filter(None, found)))

    async def _passes_one(self, config: Config, failed_by_faster: Sequence[SizeProbe]) -> bool:
        """Return whether a config passes on some probe that a faster one failed.

        Configs tend to share a fault, so this one check rules most of them out without finding their whole reach.
        """
        for size, near in failed_by_faster:
            if not any(self._probes.allowed(config, [size])):
                return True
            if not self._probes.is_hopeless(config, size) and await self._probes.passes(config, size, near):
                return True
        return not failed_by_faster

    async def _fails_in(self, config: Config, range_: _Range, reaches: Mapping[SizeAxis, SizeRange]) -> bool:
        """Check a config on the range's own probes, and return whether it fails on one."""
        for sizes in range_.probes:
            for size in _within(reaches, self._probes.allowed(config, sizes))[:1]:
                await self._probes.passes(config, size, range_.near)
                if (config, size) in self._probes.failures:
                    return True
        return False

    def _needs_a_guard(self, allowed: Sequence[Workload], sizes: Sequence[Workload], others: Sequence[Config]) -> bool:
        """Return whether a size that is not among a config's `allowed` ones could be served by another."""
        barred = set(sizes).difference(allowed)
        return any(any(self._probes.allowed(other, barred)) for other in others)

    async def _is_valid(self, config: Config, near: Workload | None = None) -> bool:
        """Validate a config, unless that has been done, and return whether it passes.

        It is validated on all tuned workloads or, given `near`, on just one: `near` itself, if the config can run that.
        """
        validated, variant = self._pick.validated, self._log.trials[config].variant
        if validated is None or config in validated or variant in self._validator.found:
            return True
        workloads = self._log.standings.workloads
        if near:
            workloads = [each for each in (near.label, *workloads) if not self._log.has_failed(variant, [each])][:1]
        return await self._validator.passes(await self._engine.recall(variant), workloads)


def _within(reaches: Mapping[SizeAxis, SizeRange], sizes: Iterable[Workload]) -> list[Workload]:
    """Return the sizes that a config's reach covers on every axis."""
    return [size for size in sizes if all(reach.covers(size_of(size, axis.input)) for axis, reach in reaches.items())]


def _spans(cell: Cell) -> dict[int, SizeSpan]:
    return {index: bound for index, bound in cell.bounds.items() if isinstance(bound, SizeSpan)}


def _is_open(cell: Cell) -> bool:
    """Return whether a cell lies beyond the tuned sizes, where a case may be too large to make."""
    return any(None in span for span in _spans(cell).values())
