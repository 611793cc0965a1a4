"""What the performance model sees of a config. Nothing here depends on a parameter's name."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetune.search.grid import Floats, Grid, GridAxis, Rows

Singles = NDArray[np.float32]

# The prior weight of each kind of feature: as an inverse squared length in `shape`, as a variance in `trend`.
# In `shape`: a number's place in its range, a parameter of two values, a number's rank or identity, its being a power
# of two, an unordered value, and a column from the caller. In `trend`: most features, a number's identity, and a pair.
_PLACE, _FLAG, _IDENTITY, _ROUNDNESS, _CHOICE, _SIDE = 0.7, 0.35, 0.05, 0.1, 0.3, 0.1
_TREND, _VALUE_TREND, _PAIR_TREND = 0.1, 0.03, 0.3
_POWER_OF_TWO_BONUS = 0.5  # in standard deviations of the score
_MAX_CODES = 32  # columns for one parameter's values. With more values, they share the columns
_MAX_PAIRS = 45  # of parameters whose product and ratio are features: all pairs of ten parameters
_TABULATED = 4096  # up to so many values, a parameter's features are computed once for all of them


class Points(NamedTuple):
    """Configs as the model's inputs, one in each row.

    Configs that are close in the `shape` features are expected to have similar scores. The `trend` features are inputs
    to a linear model of the score.
    """

    shape: Singles
    trend: Singles
    guess: Floats  # the score expected before any trial

    def take(self, index: slice | Rows) -> "Points":
        return Points(self.shape[index], self.trend[index], self.guess[index])


@dataclass(frozen=True)
class WeightMap:
    """Which learned weight each column of `Points` has, and each weight's value before any trial."""

    shape: Rows
    trend: Rows
    priors: Floats


_Blocks = list[tuple[float, Floats]]  # columns that share a weight, with its prior


class _AxisFeatures:
    """One parameter's features."""

    def __init__(self, axis: GridAxis, column: int) -> None:
        self.axis, self.column, self.size = axis, column, len(axis.values)
        self.ordered = axis.numeric and self.size > 2
        self._tables = self._compute(np.arange(self.size)) if self.size <= _TABULATED else None

    def __call__(self, rows: Rows) -> tuple[Singles, ...]:
        """Return the shape columns, the trend columns and the logarithm of the value."""
        ranks = rows[:, self.column]
        return tuple(table[ranks] for table in self._tables) if self._tables else self._compute(ranks)

    def blocks(self, ranks: Rows) -> tuple[_Blocks, _Blocks]:
        """Return the shape features and the trend features, each as groups of columns that share a weight."""
        if self.size == 2:
            return [(_FLAG, ranks[:, None] * 1.0)], [(_TREND, ranks[:, None] - 0.5)]
        if not self.ordered:
            return [(_CHOICE, self._codes(ranks) / math.sqrt(2))], [(_TREND, self._codes(ranks))]
        low, high = self.logarithm(np.array([0, self.size - 1]))
        place = (self.logarithm(ranks) - low) / max(high - low, 1e-9)
        shape = [(_PLACE, place[:, None])]
        trend = [(_TREND, np.column_stack([0.7 * np.cos(np.pi * place), 0.4 * np.cos(2 * np.pi * place)]))]
        if self.size > 8:
            shape.append((_IDENTITY, ranks[:, None] / (self.size - 1)))
        if self.size <= _MAX_CODES:
            shape.append((_IDENTITY, self._codes(ranks) / math.sqrt(2)))
            trend.append((_VALUE_TREND, self._codes(ranks) - 1 / self.size))
        if self.axis.has_powers_of_two:
            for roundness in (self.axis.is_power_of_two(ranks), self._alignment(ranks)):
                shape.append((_ROUNDNESS, roundness[:, None] * 1.0))
                trend.append((_TREND, roundness[:, None] - 0.5))
        return shape, trend

    def logarithm(self, ranks: Rows) -> Floats:
        """Return log2 of sizes and counts, and for other numbers their rank, on a like scale."""
        lowest, highest = self.axis.values[0], self.axis.values[-1]
        if not self.ordered or lowest < 0 or highest > 1e300 or (lowest == 0 and not self.axis.whole):
            return ranks * (3 / (self.size - 1))
        return np.asarray(np.log2(self.axis.column(ranks).astype(float) + (lowest == 0)))

    def _alignment(self, ranks: Rows) -> Floats:
        """Return how many times 2 divides each value, from 0 to 1."""
        values = self.axis.column(ranks).astype(np.int64)
        least, most = (
            max(int(self.axis.values[rank]).bit_length() - 1, 0) for rank in self.axis.powers_of_two[[0, -1]]
        )
        return np.asarray((np.log2(np.maximum(values & -values, 1)) - least) / max(most - least, 1))

    def _codes(self, ranks: Rows) -> Floats:
        """Encode unordered values as orthogonal unit vectors. If there are many values, they are nearly orthogonal."""
        if self.size <= _MAX_CODES:
            return np.eye(self.size).take(ranks, axis=0)
        angles = np.outer(ranks + 1, np.random.default_rng(0).uniform(0, 2 * np.pi, _MAX_CODES))
        return np.asarray(np.cos(angles) * math.sqrt(2 / _MAX_CODES))

    def _compute(self, ranks: Rows) -> tuple[Singles, ...]:
        shape, trend = (np.hstack([columns for _, columns in blocks]) for blocks in self.blocks(ranks))
        return tuple(table.astype(np.float32) for table in (shape, trend, self.logarithm(ranks)))


class Encoder:
    """Turns rows into `Points`.

    It adds features for the product and the ratio of pairs of numeric parameters, since speed often depends on those
    (threads in a block, work for a thread). `sides` is the number of extra feature columns that the caller supplies.
    """

    def __init__(self, grid: Grid, sides: int) -> None:
        self._grid = grid
        self._axes = [_AxisFeatures(axis, i) for i, axis in enumerate(grid.axes) if len(axis.values) > 1]
        self._pairs = self._pair_matrix()
        rounded = sum(each.axis.has_powers_of_two for each in self._axes)
        self._bonus = _POWER_OF_TWO_BONUS * min(1, 4 / max(rounded, 1))
        self.sides = sides
        self.layout = self._layout()

    def __call__(self, rows: Rows, sides: Floats | None = None) -> Points:
        """Encode rows. Each column of `sides` has a spread of about 1."""
        shapes, trends, logarithms = zip(*(axis(rows) for axis in self._axes), strict=True)
        side = np.zeros((len(rows), self.sides), np.float32) if sides is None else sides.astype(np.float32)
        angles = np.column_stack(logarithms) @ self._pairs
        cos, sin = np.cos(angles), np.sin(angles)
        guess = -self._bonus * self._grid.odd_values(rows)
        own = [side, guess[:, None].astype(np.float32)]
        return Points(np.hstack([*shapes, side]), np.hstack([*trends, *own, cos, sin, cos * cos, cos * sin]), guess)

    def plain(self, rows: Rows) -> Singles:
        """Return the features that concern one parameter each."""
        _, trends, logarithms = zip(*(axis(rows) for axis in self._axes), strict=True)
        return np.column_stack([*trends, *logarithms])

    def logarithms(self, rows: Rows) -> Singles:
        return np.column_stack([axis(rows)[2] for axis in self._axes])

    def _pair_matrix(self) -> Singles:
        """Return the matrix that turns the values' logarithms into those of their products and ratios.

        Each result is scaled to span 2π, as it is used as an angle. If there are too many pairs, those of parameters
        declared close together are kept.
        """
        spans = {
            i: float(np.ptp(axis.logarithm(np.array([0, axis.size - 1]))))
            for i, axis in enumerate(self._axes)
            if axis.ordered
        }
        pairs = sorted(itertools.combinations(spans, 2), key=lambda pair: pair[1] - pair[0])[:_MAX_PAIRS]
        matrix = np.zeros((len(self._axes), 2 * len(pairs)), np.float32)
        for column, ((a, b), sign) in enumerate(itertools.product(pairs, (1, -1))):
            matrix[[a, b], column] = np.array([1, sign]) * 2 * np.pi / max(spans[a] + spans[b], 1e-3)
        return matrix

    def _layout(self) -> WeightMap:
        priors: list[float] = []

        def weights(blocks: Sequence[tuple[float, int]]) -> Rows:
            priors.extend(prior for prior, _ in blocks)
            return np.repeat(np.arange(len(priors) - len(blocks), len(priors)), [width for _, width in blocks])

        shapes, trends = zip(*(axis.blocks(np.zeros(1, np.int64)) for axis in self._axes), strict=True)
        shape, trend = ([(prior, part.shape[1]) for axis in kind for prior, part in axis] for kind in (shapes, trends))
        layout = weights([*shape, *[(_SIDE, 1)] * self.sides]), weights([*trend, *[(_TREND, 1)] * (self.sides + 1)])
        pairs = np.arange(self._pairs.shape[1]) + len(priors)
        priors += [_PAIR_TREND / max(sum(axis.ordered for axis in self._axes), 1)] * len(pairs)
        crowd = min(1, 10 / len(self._axes))  # with many parameters, each matters less
        return WeightMap(layout[0], np.concatenate([layout[1], np.tile(pairs, 4)]), np.array(priors) * crowd)
