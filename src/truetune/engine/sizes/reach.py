"""Finding which untuned sizes a config may serve, from checks between, below and beyond the tuned ones."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from truetune.core.config import Config
from truetune.core.record import SizeRange
from truetune.core.trial import Failure
from truetune.core.workload import Workload, canonical, spread_out
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.problem import Problem
from truetune.engine.sizes.probes import Probes, is_fault
from truetune.ship.axes import DispatchInput, family_of, points_of
from truetune.ship.sizes import awkward_between, resized, size_of, smallest_below

_GAPS = 8  # how many gaps between tuned sizes are checked, over all axes. Each axis gets at least one
_LEAST_TO_MULTIPLY = 64  # a smaller size may be an exponent
_FAR_S, _FAR_BYTES = 0.2, 64 << 20  # the most that a launch and a case far beyond the tuned sizes may come to
_SMALL_SIZES = 6  # how many small sizes are tried, where the op does not take the smallest


@dataclass(frozen=True, eq=False)
class SizeAxis:
    """One size that varies within a family of workloads: those that differ only in their sizes."""

    family: str
    input: DispatchInput
    workloads: Sequence[Workload]  # the tuned ones, cheapest first
    sizes: Sequence[float]  # theirs, in rising order

    @property
    def steps(self) -> list[int]:
        """What the op may need its sizes to be multiples of. Each step divides the next, and every tuned size."""
        common = (math.gcd(*map(int, self.sizes)) if self.input.kind is int else 1) or 1
        return sorted({common, *(1 << power for power in range((common & -common).bit_length()))})


class SizeProbe(NamedTuple):
    """An untuned `size` to check on, and the tuned workload, `near`, from which it was made."""

    size: Workload
    near: Workload


class _Unfit(Exception):
    """A config fails on a size that the op takes."""


def axes_of(tuned: Sequence[Workload]) -> list[SizeAxis]:
    families: dict[str, list[Workload]] = {}
    for workload in tuned:
        families.setdefault(family_of(workload.values), []).append(workload)
    axes = []
    for family, workloads in families.items():
        inputs, points = points_of([canonical(each.values) for each in workloads])
        for index, input in enumerate(inputs):
            if input.ordered and not input.is_exponent:
                axes.append(SizeAxis(family, input, workloads, sorted({point[index] for point in points})))
    return axes


class Reaches:
    """Finds each config's reach on each axis: the untuned sizes that it may serve.

    A config that fails where the baseline passes serves no untuned size on that axis.
    Where the baseline fails too, or no case can be made, the op itself may not take the size. The config is then
    tried on a rounder or less extreme one, and serves only sizes like those that it passed on.
    """

    def __init__(self, problem: Problem, log: TrialLog, probes: Probes, axes: Sequence[SizeAxis]) -> None:
        self._problem, self._log, self._probes = problem, log, probes
        self._gaps = max(1, _GAPS // max(len(axes), 1))
        self._families: dict[str, list[SizeAxis]] = {}
        for axis in axes:
            self._families.setdefault(axis.family, []).append(axis)
        self._bytes = {
            case.workload.label: sum(each.layout.nbytes for each in case.arrays) for case in problem.cases.shapes
        }
        self._passed: dict[tuple[Config, SizeAxis], list[Any]] = {}  # the untuned sizes that a config passed on
        self.found: dict[tuple[Config, SizeAxis], SizeRange] = {}
        self.failed_probes: dict[tuple[Config, SizeAxis], SizeProbe] = {}  # the first that a config failed on

    def moved(self, sizes: Iterable[Workload], near: Workload) -> list[SizeAxis]:
        """Return the axes on which some of the sizes differ from a tuned workload."""
        sizes, axes = list(sizes), self._families.get(family_of(near.values), [])
        return [each for each in axes if any(size_of(size, each.input) != size_of(near, each.input) for size in sizes)]

    def likely(self, config: Config, axis: SizeAxis) -> Iterator[SizeProbe]:
        """Yield the probes that a config gets if it passes them all."""
        yield from self._between(config, axis, 1)
        for probes in (
            self._just_below(config, axis, 1),
            self._smallest(config, axis, 1),
            self._beyond(config, axis, 1),
        ):
            yield from probes[:1]

    async def of(self, config: Config, axis: SizeAxis) -> SizeRange:
        """Return a config's reach on an axis. The first call makes the checks."""
        if (config, axis) not in self.found:
            self.found[config, axis] = await self._find(config, axis)
        return self.found[config, axis]

    async def check_together(self) -> None:
        """Check each config once with all its axes untuned at the same time, since a fault may lie in a corner."""
        corners: dict[tuple[Config, str], dict[SizeAxis, Any]] = {}
        for (config, axis), reach in self.found.items():
            if reach.step:
                corners.setdefault((config, axis.family), {})[axis] = self._passed[config, axis]
        for (config, _), passed in corners.items():
            if len(passed) > 1:
                near = self._passed_on(config, next(iter(passed)).workloads)[0]
                sizes = {axis.input: _nearest(size_of(near, axis.input), own) for axis, own in passed.items()}
                for size in self._probes.allowed(config, [resized(near, sizes)]):
                    await self._probes.passes(config, size, near)

    def withdraw_failed(self) -> bool:
        """Empty each reach that holds a size on which its config has since failed. Return whether there was any."""
        withdrawn = False
        for (config, size), (failure, near) in self._probes.failures.items():
            reaches = {axis: self.found.get((config, axis)) for axis in self.moved([size], near)}
            if all(reach and reach.covers(size_of(size, axis.input)) for axis, reach in reaches.items()):
                for axis in reaches:
                    self.found[config, axis] = _with_failure(replace(self.found[config, axis], step=0), failure)
                    self.failed_probes[config, axis], withdrawn = SizeProbe(size, near), True
        return withdrawn

    def _empty(self, config: Config, axis: SizeAxis) -> SizeRange:
        return SizeRange(config, axis.family, axis.input.label)

    async def _find(self, config: Config, axis: SizeAxis) -> SizeRange:
        variant = self._log.trials[config].variant
        for failure in filter(None, (self._log.failure(variant, [each.label]) for each in axis.workloads)):
            if is_fault(failure):  # on a tuned size that another config is right on
                return _with_failure(self._empty(config, axis), failure)
        passed = self._passed[config, axis] = []
        reach = self._empty(config, axis)
        with suppress(_Unfit):
            if step := await self._step(config, axis):
                least, most = await self._least(config, axis, step), await self._most(config, axis, step)
                reach = replace(reach, step=step, least=least, most=most)
        passed[:] = filter(reach.covers, passed)
        reach = reach if passed else self._empty(config, axis)
        failed_probe = self.failed_probes.get((config, axis))
        return _with_failure(reach, self._probes.failures[config, failed_probe.size][0]) if failed_probe else reach

    async def _step(self, config: Config, axis: SizeAxis) -> int:
        """Return the least step on whose multiples a config passes between the tuned sizes, or 0 if there is none.

        Most configs need only a step of 1, so that is tried first. The rest are bisected.
        """
        steps = axis.steps
        low, high, place = 0, len(steps), 0
        while low < high:
            for probe in self._between(config, axis, steps[place]):
                if not await self._passes(config, axis, probe):
                    low = place + 1
                    break
            else:
                high = place
            place = (low + high) // 2
        return steps[low] if low < len(steps) else 0

    async def _least(self, config: Config, axis: SizeAxis, step: int) -> float | None:
        """Return the smallest size that a config may serve, or None if there is no bound."""
        least = axis.sizes[0]
        if axis.input.kind is int and least == step:  # no positive size lies below
            return None
        for probe in self._just_below(config, axis, step):
            if not await self._passes(config, axis, probe):
                return least
            least = size_of(probe.size, axis.input)
        for place, probe in enumerate(self._smallest(config, axis, step)):
            if await self._passes(config, axis, probe):
                return size_of(probe.size, axis.input) if place else None
        is_bottom = least < axis.sizes[0] and not self._smallest(config, axis, step)
        return None if is_bottom else least

    async def _most(self, config: Config, axis: SizeAxis, step: int) -> float | None:
        """Return the largest size that a config may serve, or None if there is no bound."""
        for place, probe in enumerate(self._beyond(config, axis, step)):
            if await self._passes(config, axis, probe):
                return size_of(probe.size, axis.input) if place else None
        return axis.sizes[-1]

    async def _passes(self, config: Config, axis: SizeAxis, probe: SizeProbe) -> bool:
        """Return whether a config passes a probe. Raise `_Unfit` if it fails, though the op takes that size."""
        probes, (size, near) = self._probes, probe
        if await probes.passes(config, size, near):
            self._passed[config, axis].append(size_of(size, axis.input))
            return True
        if (config, size) not in probes.failures:
            return False
        self.failed_probes.setdefault((config, axis), probe)
        baseline = probes.baseline_for(size, near)
        if not any(probes.allowed(baseline, [size])) or await probes.passes(baseline, size, near):
            self.failed_probes[config, axis] = probe
            raise _Unfit
        return False

    def _between(self, config: Config, axis: SizeAxis, step: int) -> list[SizeProbe]:
        """Return a probe in each of a few gaps. Without a gap, one close to the tuned sizes stands in."""
        gaps = [(low, high) for low, high in pairwise(axis.sizes) if axis.input.kind is float or high - low > 1]
        probes = [
            probe
            for turn, (low, high) in enumerate(sorted(spread_out(gaps)[: self._gaps]))
            for probe in self._first(config, axis, awkward_between(low, high, step), high, turn)
        ]
        return probes if gaps else self._just_below(config, axis, step) or self._beyond(config, axis, step)[-1:]

    def _just_below(self, config: Config, axis: SizeAxis, step: int) -> list[SizeProbe]:
        least = axis.sizes[0]
        sizes = awkward_between(least / 2, least, step) if least > 0 else []
        return self._first(config, axis, sizes, least, turn=1)

    def _smallest(self, config: Config, axis: SizeAxis, step: int) -> list[SizeProbe]:
        """Return the smallest size that the rules allow, and then a few more, each over twice the last."""
        sizes, probes = smallest_below(axis.sizes[0], step), list[SizeProbe]()
        while len(probes) < _SMALL_SIZES and (found := self._first(config, axis, sizes, axis.sizes[0], turn=0)):
            probes += found
            sizes = [each for each in sizes if each > 2 * size_of(found[0].size, axis.input)]
        return probes

    def _beyond(self, config: Config, axis: SizeAxis, step: int) -> list[SizeProbe]:
        """Return a probe far beyond the tuned sizes, if that is cheap, and then one just beyond them."""
        most = axis.sizes[-1]
        margin = (abs(most) / 8 or 1.0) if axis.input.kind is float else max(abs(most) // 8, 3)
        close = [*awkward_between(most, most + margin, step), *awkward_between(most, most + abs(most) + 1, step)]
        near = self._near(config, axis, most, turn=0)
        seconds = self._log.standings.board.times[self._log.standings.baseline.variant][near.label]
        probes = self._first(config, axis, close, most, turn=0)
        if most < _LEAST_TO_MULTIPLY:
            return probes
        for factor in (4, 2):
            # Time may grow with the cube of a size, and memory with its square.
            if seconds * factor**3 <= _FAR_S and self._bytes[near.label] * factor**2 <= _FAR_BYTES:
                far = awkward_between(factor * most, factor * most + margin, step)
                return [*self._first(config, axis, far, most, turn=0), *probes]
        return probes

    def _first(self, config: Config, axis: SizeAxis, sizes: Iterable[Any], tuned: Any, turn: int) -> list[SizeProbe]:
        """Return a probe on the first size that the rules allow, or none. Its other axes are as at a `tuned` size."""
        near = self._near(config, axis, tuned, turn)
        allowed = self._probes.allowed(config, (resized(near, {axis.input: each}) for each in sizes))
        size = next(allowed, None)
        return [SizeProbe(size, near)] if size else []

    def _near(self, config: Config, axis: SizeAxis, tuned: Any, turn: int) -> Workload:
        """Return a workload of a tuned size: in turn 0 the cheapest, and then others, so that the other axes vary."""
        alike = self._passed_on(config, [each for each in axis.workloads if size_of(each, axis.input) == tuned])
        return spread_out(alike)[turn % len(alike)]

    def _passed_on(self, config: Config, workloads: Sequence[Workload]) -> Sequence[Workload]:
        """Return the workloads that a config has not failed on or, if there are none, all."""
        variant = self._log.trials[config].variant
        return [each for each in workloads if not self._log.has_failed(variant, [each.label])] or workloads


def _with_failure(reach: SizeRange, failure: Failure) -> SizeRange:
    return replace(reach, failure=failure.detail) if is_fault(failure) else reach


def _nearest(tuned: Any, sizes: Sequence[Any]) -> Any:
    return min(sizes, key=lambda each: abs(each - tuned))
