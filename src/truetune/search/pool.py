"""The configs that a search has yet to try."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.search.draws import Group, RowTable, Source, Walkers
from truetune.search.grid import Grid, Mask, Rows, keeps, keys_of
from truetune.space.space import Space

_ENUMERATED = 100_000  # up to so many configs, all are listed in a table
_HUNTS = 600  # attempts to find a valid row by chance: about ten million rows in all


class ConfigPool:
    """Hands out each config of a space once. `table` lists all rows of a small space, and is None for a large one."""

    def __init__(self, space: Space, seed: int) -> None:
        self.grid = grid = Grid(space)
        self.rng = np.random.default_rng([abs(seed), seed < 0])
        self._taken: set[bytes] = set()
        self._sources = [RowTable(grid.listed, self.rng)] if grid.listed is not None else self._group_sources()
        self.table = self._enumerate()
        self._places = {} if self.table is None else {key: place for place, key in enumerate(keys_of(self.table))}
        self.free = np.ones(len(self._places), bool)  # which rows of the table are not taken
        self.scarce = False  # whether the last sample ran short, so that the next may be slow
        self._given_up = False
        self._in_order: Iterator[Config] = iter(space)  # finds the last few, which random draws would miss

    def take(self, row: Rows) -> Config:
        """Return a row's config, and never offer it again."""
        key = row.tobytes()
        self._taken.add(key)
        if key in self._places:
            self.free[self._places[key]] = False
        return self.grid.config(row)

    def fresh(self, rows: Rows) -> Rows:
        """Return the distinct rows that are not taken, in their order."""
        firsts: dict[bytes, int] = {}
        for place, key in enumerate(keys_of(rows)):
            if key not in self._taken:
                firsts.setdefault(key, place)
        return rows[list(firsts.values())]

    def sample(self, count: int, insist: bool = True) -> Rows:
        """Return up to `count` distinct random rows that are not taken.

        With `insist`, this may take seconds, and an empty answer means that no more can be found.
        """
        if self.table is not None:
            free = np.flatnonzero(self.free)
            return self.table.take(self.rng.choice(free, min(count, len(free)), replace=False), axis=0)
        rows = self._draw(count)
        if insist and len(rows) < min(count, 64):
            rows = self._draw(max(count, 2048))
        self.scarce = len(rows) < min(count, 64)
        return (self._search_hard() if insist and not len(rows) else rows)[:count]

    def valid(self, rows: Rows) -> Mask:
        """Return which rows lie in the space."""
        if self.table is None:
            return keeps(self.grid.checks, rows)
        return np.fromiter(map(self._places.__contains__, keys_of(rows)), bool, len(rows))

    def _group_sources(self) -> list[Source]:
        space, names = self.grid.space, list(self.grid.space.parameters)
        known = self.grid.rows([] if space.default is None else [space.default])
        groups = [Group(self.grid, [names.index(name) for name in group], self.rng) for group, _ in space._groups]
        return [group.source(known) for group in groups]

    def _enumerate(self) -> Rows | None:
        """Return all the rows of the space, or None if they are too many."""
        if self.grid.listed is not None:
            return self.grid.listed
        tables = [source.rows for source in self._sources if isinstance(source, RowTable)]
        if len(tables) < len(self._sources) or math.prod(map(len, tables)) > _ENUMERATED:
            return None
        rows = np.zeros((1, len(self.grid.axes)), np.int64)
        for table in tables:
            rows = (rows[:, None] + table[None]).reshape(-1, rows.shape[1])
        if not len(rows):
            raise InputError("the space is empty: no config keeps all the rules. Loosen them, or add values.")
        return rows

    def _draw(self, count: int) -> Rows:
        """Draw each group's values, and join them by adding, since a group's rows are zero outside it."""
        parts = [source.draw(count) for source in self._sources]
        found = min(map(len, parts))
        return self.fresh(sum((part[:found] for part in parts[1:]), parts[0][:found]))

    def _search_hard(self) -> Rows:
        """Find some row that is not taken, after ordinary draws have found none."""
        walkers = [source for source in self._sources if isinstance(source, Walkers)]
        if not walkers or self.grid.space.size is not None:  # the space is nearly used up
            unseen = (self.fresh(self.grid.rows([config])) for config in self._in_order)
            return np.vstack([self.grid.rows([]), *islice(filter(len, unseen), 1)])
        for _ in range(0 if self._given_up else _HUNTS):
            hunters = [source for source in walkers if source.lost] or walkers
            found = [source.hunt() for source in hunters]
            if any(found) and len(rows := self._draw(2048)):
                return rows
        self._given_up = True
        if not self._taken:
            raise InputError(
                "no config that keeps the rules was found in ten million draws. If there is one, give it as the "
                "default, or split the rules so that each names fewer parameters."
            )
        return self.grid.rows([])
