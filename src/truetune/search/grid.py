"""A space as arrays. A config is a row of ranks: the index of each of its values in that parameter's `GridAxis`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.search.columns import Columns, column_test, pair_test
from truetune.space.rules import Clause
from truetune.space.space import ListedSpace, Space
from truetune.space.values import index_of

Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]
Floats = NDArray[np.floating[Any]]

_REMEMBERED = 2**18  # up to this many combinations of values, a clause's answers are cached
_POWERS_OF_TWO = (0, *(2**exponent for exponent in range(62)))  # 0 counts too, as it often means "off"


class GridAxis:
    """One parameter's values, with numbers in rising order. A huge range is never written out."""

    def __init__(self, name: str, values: Sequence[Any]) -> None:
        self.name = name
        self.numeric = isinstance(values, range) or all(isinstance(value, int | float) for value in values)
        if isinstance(values, range):
            self.values: Sequence[Any] = values if values.step > 0 else values[::-1]
        else:
            self.values = sorted(values) if self.numeric else values
        self._huge = isinstance(values, range) and len(values) > 4096
        self._ranks = {} if self._huge else {value: rank for rank, value in enumerate(self.values)}
        self._column = np.fromiter(self._ranks, object, len(self._ranks))  # a tuple stays one element
        self.whole = isinstance(values, range) or all(isinstance(value, int) for value in values)
        are_counts = self.whole and 0 <= self.values[0] <= self.values[-1] < 2**62
        ranks = (self.rank(value) for value in _POWERS_OF_TWO if are_counts and value <= self.values[-1])
        self.powers_of_two: Rows = np.array([rank for rank in ranks if rank is not None], np.int64)  # their ranks
        # True only where some values are powers of two and others are not.
        self.has_powers_of_two = len(values) > 2 and 0 < len(self.powers_of_two) < len(values)

    def is_power_of_two(self, ranks: Rows) -> Mask:
        return np.asarray((ranks[:, None] == self.powers_of_two).any(axis=1))

    def rank(self, value: Any) -> int | None:
        """Return the rank of a value, or None if the parameter does not take it."""
        return index_of(value, self.values) if self._huge else self._ranks.get(value)

    def column(self, ranks: Rows) -> NDArray[np.object_]:
        """Return the values with these ranks."""
        if self._huge and isinstance(self.values, range):
            return np.asarray(ranks.astype(object) * self.values.step + self.values.start)
        return self._column[ranks]


class Check:
    """A clause, as a test of rows. It reads only `columns`."""

    def __init__(self, clause: Clause, axes: Sequence[GridAxis]) -> None:
        names = [axis.name for axis in axes]
        self.columns = [names.index(name) for name in clause.names]
        self._axes = [axes[column] for column in self.columns]
        self._test = column_test(clause, all(axis.numeric for axis in self._axes))
        self._pair_test = pair_test(clause)
        self._shape = [len(axis.values) for axis in self._axes]
        small = math.prod(self._shape) <= _REMEMBERED and len(self._shape) < 32
        # The answer for each combination of values: 1 or 0, or -1 until it is first asked for.
        self._known = np.full(math.prod(self._shape), -1, np.int8) if small else None

    def __call__(self, rows: Rows) -> Mask:
        ranks = tuple(rows[:, column] for column in self.columns)
        if self._known is None:
            return self._run(ranks)
        cells = np.ravel_multi_index(ranks, self._shape)
        if len(new := np.unique(cells[self._known[cells] < 0])):
            self._known[new] = self._run(np.unravel_index(new, self._shape))
        kept: Mask = self._known[cells] == 1
        return kept

    def crosses(self, mothers: Rows, fathers: Rows, rng: np.random.Generator) -> Rows | None:
        """Combine every row of `mothers` with a few columns of every row of `fathers`, and return the valid results.

        Returns None if that is no quicker than testing as many random rows.
        """
        if self._pair_test is None or self._known is not None:
            return None
        places = rng.permutation(len(self.columns))[: len(self.columns) // 3 + 1].tolist()
        given = [self.columns[place] for place in places]
        changes = {
            self._axes[place].name: self._axes[place].column(fathers[:, self.columns[place]]) for place in places
        }
        kept = self._pair_test(self._values([mothers[:, column] for column in self.columns]), changes)
        mother, father = np.divmod(np.flatnonzero(kept), len(fathers))
        rows = mothers[mother]
        rows[:, given] = fathers[father][:, given]
        return rows

    def _run(self, ranks: Sequence[Rows]) -> Mask:
        return self._test(self._values(ranks))

    def _values(self, ranks: Sequence[Rows]) -> Columns:
        return {axis.name: axis.column(column) for axis, column in zip(self._axes, ranks, strict=True)}


def keeps(checks: Iterable[Check], rows: Rows) -> Mask:
    """Return which rows pass every check."""
    kept = np.ones(len(rows), bool)
    for check in checks:
        kept[kept] = check(rows if kept.all() else rows[kept])
    return kept


def keys_of(rows: Rows) -> list[bytes]:
    """Return a key for each row, for sets and dictionaries."""
    if not rows.shape[1]:
        return [b""] * len(rows)
    keys: list[bytes] = np.ascontiguousarray(rows).view(f"V{8 * rows.shape[1]}").ravel().tolist()
    return keys


class Grid:
    """Turns configs into rows and back."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.axes = [GridAxis(name, values) for name, values in space.parameters.items()]
        self.sizes: Rows = np.array([len(axis.values) for axis in self.axes], np.int64)
        self.checks = [Check(clause, self.axes) for clause in space._clauses if clause.names]
        self.listed = self.rows(space) if isinstance(space, ListedSpace) else None

    def rows(self, configs: Iterable[Mapping[str, Any]]) -> Rows:
        """Return the rows of configs that lie in the space."""
        ranks = [[axis.rank(config[axis.name]) for axis in self.axes] for config in configs]
        return np.array(ranks, np.int64).reshape(len(ranks), len(self.axes))

    def odd_values(self, rows: Rows) -> Floats:
        """Count the values in each row that could be a power of two and are not. Hardware favours those that are."""
        odd = (~axis.is_power_of_two(rows[:, i]) for i, axis in enumerate(self.axes) if axis.has_powers_of_two)
        return np.asarray(np.sum([np.zeros(len(rows)), *odd], axis=0))

    def config(self, row: Rows) -> Config:
        """Return a row's config. Raises `InputError` if a rule raises on it, which `Check` does not report."""
        config = Config({axis.name: axis.values[rank] for axis, rank in zip(self.axes, row.tolist(), strict=True)})
        if config not in self.space:
            raise InputError(f"a rule both kept and rejected {config.label}. Make it depend on the parameters alone.")
        return config
