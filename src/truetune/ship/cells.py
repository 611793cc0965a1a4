"""Dividing all possible workloads into cells. A dispatch function treats the workloads of one cell alike.

A cell is a tuned workload, a range of sizes between tuned ones, or all values that were not tuned. Distances between
sizes are counted in doublings.
"""

from __future__ import annotations

import json
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

from truetune.core.config import Config
from truetune.ship.axes import DispatchInput

L = TypeVar("L")

_DISTANCE_POWER = 3  # a tuned workload's weight in a cell is 1 / distance ** this


@dataclass(frozen=True)
class Branch(Generic[L]):
    """A test of one input. The first case is taken whose value the input equals or, if it is ordered, is below."""

    input: int
    cases: Sequence[tuple[Any, Branch[L] | L]]
    otherwise: Branch[L] | L


class SizeSpan(NamedTuple):
    """The whole numbers strictly between two tuned sizes. None stands for no end."""

    low: int | None
    high: int | None

    @property
    def middle(self) -> float:
        """Its middle, in doublings. A span with only one end has its middle there."""
        ends = [_doublings(each) for each in self if each is not None]
        return sum(ends) / len(ends)


@dataclass(frozen=True)
class Cell:
    """Workloads that get the same configs. Inputs and tuned workloads go by their numbers."""

    bounds: Mapping[int, Any]  # for each input: a value, or a `SizeSpan` of sizes
    own: int | None = None  # the tuned workload that lies in the cell, if there is one
    near: Mapping[int, float] | None = None  # otherwise the tuned workloads around it, with their weights, if any
    loose: frozenset[int] = frozenset()  # the inputs on which the cell also holds all sizes nearest to its bound

    def key(self, inputs: Sequence[DispatchInput]) -> str:
        """Return the cell's key in `Pick.between`."""
        named = {inputs[index].name: each for index, each in self.bounds.items() if inputs[index].axis is not None}
        return json.dumps(named, sort_keys=True)

    @property
    def nearest(self) -> list[int]:
        """The tuned workloads that have at least half the weight of the closest."""
        assert self.near
        return [index for index, weight in self.near.items() if 2 * weight >= max(self.near.values())]

    @property
    def closest(self) -> int:
        assert self.near
        return max(self.near, key=self.near.__getitem__)

    def ranking(self, shares: Sequence[Mapping[Config, float]]) -> dict[Config, float]:
        """Return configs with their losses here, from 0 to 1, best first.

        `shares` holds, for each tuned workload, the best time over the time of each config that passed on it. A config
        that failed on one of the nearest comes after all that did not.
        """
        assert self.near
        merits: dict[Config, float] = {}
        for index, weight in self.near.items():
            for config, share in shares[index].items():
                merits[config] = merits.get(config, 0.0) + weight * share
        nearest, total = [shares[index] for index in self.nearest], sum(self.near.values())
        sound = {  # a config that failed or was barred on a farther workload is judged by the other workloads
            config: merit / sum(weight for index, weight in self.near.items() if config in shares[index])
            for config, merit in merits.items()
            if all(config in each for each in nearest)
        }
        top = max(sound.values(), default=1.0)
        # The others get losses from 1 to 2, which puts them last and keeps them in order.
        losses = {each: (1 - sound[each] / top) if each in sound else 2 - merits[each] / total for each in merits}
        return {each: min(losses[each], 1.0) for each in sorted(losses, key=losses.__getitem__)}


def around(label: str) -> str:
    """Return the key, in a stored pick, of the sizes that are nearer to this tuned one than to any other."""
    return f"around {label}"


def partition(
    inputs: Sequence[DispatchInput], points: Sequence[tuple[Any, ...]], spanned: Container[int]
) -> Branch[Cell] | Cell:
    """Return a tree of tests. Sizes between `spanned` points get cells of their own; others go to the nearest."""
    order = sorted(range(len(inputs)), key=lambda index: (inputs[index].ordered, inputs[index].kind is int))

    def split(
        members: Sequence[int], order: Sequence[int], bounds: Mapping[int, Any], loose: frozenset[int]
    ) -> Branch[Cell] | Cell:
        """Divide the points `members`, which lie within `bounds`, by each of the inputs in `order`."""
        if not order:
            return replace(_cell(bounds, {member: points[member] for member in members}), loose=loose)
        index, input = order[0], inputs[order[0]]
        groups: dict[Any, list[int]] = {}
        for member in members:
            groups.setdefault(points[member][index], []).append(member)
        lacking = groups.pop(None, [])  # the benchmarks of one executable can have different axes
        rest = split(lacking, order[1:], bounds, loose) if lacking else Cell(bounds)
        values = sorted(groups)
        if not values:
            return rest
        if not input.ordered:
            parts = [(value, value, [value]) for value in values]
        elif input.kind is int and all(member in spanned for member in members):
            parts = list(_with_spans(values))
        else:
            ends = [*map(_boundary, values, values[1:]), None]
            parts = [(end, value, [value]) for end, value in zip(ends, values, strict=True)]
            loose |= {index}
        cases = [
            (end, split([each for value in near for each in groups[value]], order[1:], {**bounds, index: bound}, loose))
            for end, bound, near in parts
        ]
        return Branch(index, cases[:-1], cases[-1][1]) if input.ordered else Branch(index, cases, rest)

    return split(range(len(points)), order, {}, frozenset())


def leaves(tree: Branch[Cell] | Cell) -> Iterator[Cell]:
    if isinstance(tree, Branch):
        for below in (*(below for _, below in tree.cases), tree.otherwise):
            yield from leaves(below)
    else:
        yield tree


def _with_spans(values: list[int]) -> Iterator[tuple[Any, Any, list[int]]]:
    """Yield each part of an axis: the least size above it, its bound, and the tuned sizes that are near it."""
    yield values[0], SizeSpan(None, values[0]), values[:1]
    for place, (value, following) in enumerate(pairwise([*values, None])):
        assert value is not None
        yield value + 1, value, values[max(place - 1, 0) : place + 2]
        if following != value + 1:
            yield following, SizeSpan(value, following), values[place : place + 2]


def _cell(bounds: Mapping[int, Any], points: Mapping[int, tuple[Any, ...]]) -> Cell:
    """Return the cell with these bounds, given the tuned points in and around it."""
    distances = {}
    for member, point in points.items():
        others = {index: bound for index, bound in bounds.items() if point[index] not in (bound, None)}
        if not others:
            return Cell(bounds, own=member)
        middles = [each.middle if isinstance(each, SizeSpan) else _doublings(each) for each in others.values()]
        distances[member] = math.dist(middles, [_doublings(point[index]) for index in others])
    if ends := [member for member, distance in distances.items() if not distance]:
        return Cell(bounds, near=dict.fromkeys(ends, 1.0))
    return Cell(bounds, near={member: distance**-_DISTANCE_POWER for member, distance in distances.items()})


def _doublings(size: int) -> float:
    return math.log2(size) if size > 0 else -math.log2(2 - size)


def _boundary(low: Any, high: Any) -> Any:
    """Return the least value that is nearer to `high` than to `low`: in doublings, if both are positive.

    >>> _boundary(100, 10_000), _boundary(1, 2), _boundary(0, 10), _boundary(0.5, 2.0)
    (1001, 2, 6, 1.0)
    """
    if isinstance(low, int):
        return (math.isqrt(low * high) if low > 0 else (low + high) // 2) + 1
    middle = math.sqrt(low * high) if low > 0 else (low + high) / 2
    return middle if low < middle <= high else high
