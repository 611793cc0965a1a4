"""Drawing random configs that keep the rules.

A row is a config as in `grid`. A group is a set of parameters that share rules, and each group is drawn separately. Its
rows have a column for every parameter of the space, with zero in those outside the group.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from truetune.search.grid import Check, Grid, Rows, keeps

_FRONTIER = 30_000  # partial rows kept while a group is grown
_PROBE = 4_096  # random rows, from which the share of valid ones is estimated
_LOOSE = 1 / 32  # at this share of valid rows, throwing the rest away is cheap
_WALKERS = 256  # random walks that go on side by side
_BURN_IN = 100  # steps after which a walk no longer depends much on its start
_HUNT = 2**14  # random rows in one attempt to find valid ones
_CHANGES = 32  # how many changes of each random row `guessed` tries. More would make its tries too alike


class Source(Protocol):
    def draw(self, count: int) -> Rows:
        """Return `count` valid rows, perhaps with repeats; or none, if none is known."""


class RowTable:
    """Draws from a list of all the valid rows."""

    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self.rows, self._rng = rows, rng

    def draw(self, count: int) -> Rows:
        return self.rows[self._rng.integers(len(self.rows), size=count)] if len(self.rows) else self.rows


class Group:
    """The parameters that share rules, with several ways to find values for them that keep those rules."""

    def __init__(self, grid: Grid, columns: Sequence[int], rng: np.random.Generator) -> None:
        self.columns, self.sizes, self.rng = np.array(columns), grid.sizes, rng
        self.checks = [check for check in grid.checks if check.columns[0] in columns]

    def source(self, known: Rows) -> Source:
        """Choose how to draw: a table if valid rows are few, rejection if they are common, else random walks.

        `known` holds any valid rows that the caller already has.
        """
        combinations = np.log(self.sizes[self.columns]).sum()
        share = len(self.sift(self.uniform(_PROBE))) / _PROBE if combinations > np.log(_FRONTIER) else 0.0
        if share >= _LOOSE and combinations + np.log(share) > np.log(_FRONTIER):
            return Sieve(self, share)
        rows, whole = self.grow()
        if whole:
            return RowTable(rows, self.rng)
        is_in_group = np.isin(range(len(self.sizes)), self.columns)
        return Walkers(self, rows, np.where(is_in_group, known, 0))

    def sift(self, rows: Rows) -> Rows:
        """Return the rows that keep the rules."""
        return rows[keeps(self.checks, rows)]

    def uniform(self, count: int) -> Rows:
        """Return uniformly random rows, which may break the rules."""
        rows = np.zeros((len(self.sizes), count), np.int64)
        for column in self.columns:
            rows[column] = self.rng.integers(self.sizes[column], size=count)
        return rows.T

    def guessed(self) -> Rows:
        """Return the valid rows among `_HUNT` random ones."""
        rows = self.checks[0].crosses(self.uniform(_HUNT // _CHANGES), self.uniform(_CHANGES), self.rng)
        return self.sift(self.uniform(_HUNT) if rows is None else rows)

    def skewed(self, count: int) -> Rows:
        """Return random rows with all values low, all high or all near one rank. Tight rules often allow those."""
        centre = np.clip(self.rng.uniform(-0.5, 1.25, (count, 1)), 0, 1)
        pull = self.rng.random((count, len(self.columns))) ** np.exp(self.rng.uniform(-1, 3, (count, 1)))
        place = centre + (self.rng.random(pull.shape) - centre) * pull
        rows, sizes = np.zeros((count, len(self.sizes)), np.int64), self.sizes[self.columns]
        rows[:, self.columns] = np.minimum((place * sizes).astype(np.int64), sizes - 1)
        return rows

    def grow(self) -> tuple[Rows, bool]:
        """Build rows one column at a time, dropping each as soon as it breaks a rule.

        If there are too many partial rows, a random sample goes on. Returns valid rows, and whether they are all that
        exist.
        """
        rows, whole = np.zeros((1, len(self.sizes)), np.int64), True
        limit = min(_FRONTIER, 30 * _FRONTIER // len(self.sizes))
        for column, due in self._order():
            size = int(self.sizes[column])
            if len(rows) * size <= limit * (4 if due and whole else 1):
                parents, ranks = np.divmod(np.arange(len(rows) * size), size)
            else:
                parents, ranks = self.rng.integers(len(rows), size=limit), self.rng.integers(size, size=limit)
                whole = False
            rows = rows[parents]
            rows[:, column] = ranks
            rows = rows[keeps(due, rows)]
        return rows, whole

    def _order(self) -> list[tuple[int, list[Check]]]:
        """Return the order in which to set columns, each with the checks that can run once it is set.

        The check that lacks the fewest columns is completed first.
        """
        order: list[tuple[int, list[Check]]] = []
        waiting = {check: set(check.columns) for check in self.checks}
        while waiting:
            nearest = min(waiting.values(), key=len)
            column = min(nearest)
            waiting = {check: missing - {column} for check, missing in waiting.items()}
            order.append((column, [check for check, missing in waiting.items() if not missing]))
            waiting = {check: missing for check, missing in waiting.items() if missing}
        return order or [(int(self.columns[0]), [])]


class Sieve:
    """Rejection sampling: draws any rows, and throws away those that break a rule."""

    def __init__(self, group: Group, share: float) -> None:
        self._group, self._share = group, share

    def draw(self, count: int) -> Rows:
        rows = self._group.uniform(0)
        while len(rows) < count:
            rows = np.vstack([rows, self._group.sift(self._group.uniform(int(1.2 * count / self._share) + 1))])
        return rows[:count]


class Walkers:
    """Random walks among the valid rows, for rules so tight that a uniformly random row is seldom valid.

    A step is as likely as its reverse, so the walks tend to visit all the rows they can reach equally often.
    """

    def __init__(self, group: Group, grown: Rows, known: Rows) -> None:
        self._group, self._rows = group, known[:0]
        self._settle(grown if len(grown) >= _WALKERS else np.vstack([grown, known, group.sift(group.skewed(_HUNT))]))

    @property
    def lost(self) -> bool:
        """Whether no valid row is known, so that the walks cannot start."""
        return not len(self._rows)

    def draw(self, count: int) -> Rows:
        if self.lost:
            return self._rows
        steps = [self._step() for _ in range(2 + count // _WALKERS)]
        return self._group.rng.permutation(np.vstack(steps))[:count]

    def hunt(self) -> bool:
        """Try random rows, in case some valid ones are out of the walks' reach. Return whether any was valid."""
        found = self._group.guessed()
        self._settle(found)
        return bool(len(found))

    def _settle(self, found: Rows) -> None:
        """Add rows as starting points, and walk until the starts no longer bias the draws."""
        if len(found):
            rng = self._group.rng
            starts = np.unique(np.vstack([self._rows, rng.permutation(found)[:_WALKERS]]), axis=0)
            self._rows = np.resize(rng.permutation(starts), (_WALKERS, starts.shape[1]))
            for _ in range(_BURN_IN):
                self._step()

    def _step(self) -> Rows:
        """Propose a change of one to four values for each walk, and take it where the rules allow."""
        group, moved = self._group, self._rows.copy()
        for chance in (1, 0.6, 0.3, 0.1):
            who = np.flatnonzero(group.rng.random(_WALKERS) < chance)
            columns = group.rng.choice(group.columns, len(who))
            sizes = group.sizes[columns]
            stride = (sizes ** (group.rng.random(len(who)) ** 2)).astype(np.int64)
            moved[who, columns] = (moved[who, columns] + stride * group.rng.choice([-1, 1], len(who))) % sizes
        self._rows = np.where(keeps(group.checks, moved)[:, None], moved, self._rows)
        return self._rows
