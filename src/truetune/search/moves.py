"""New rows near old ones: mutation, crossover, and the repair of what they break."""

import numpy as np

from truetune.search.grid import Rows
from truetune.search.pool import ConfigPool

_REPAIRS = 3  # rounds of further changes to the children that break a rule
_ROUND, _EXTREME = 3.0, 3.0  # an opener's log odds rise by this for each power of two, and each first or last value


def openers(pool: ConfigPool, count: int) -> Rows:
    """Return random rows for a search's first trials.

    Powers of two are preferred, and so are first and last values, from which the model learns the most.
    """
    rows, grid = pool.sample(max(400, count)), pool.grid
    ends = ((rows == 0) | (rows == grid.sizes - 1))[:, [axis.numeric for axis in grid.axes]]
    odds = _EXTREME * ends.sum(axis=1) - _ROUND * grid.odd_values(rows)
    return rows[np.argsort(-odds - pool.rng.gumbel(size=len(rows)))[:count]]


def mutate(pool: ConfigPool, parents: Rows, again: float = 0.35) -> Rows:
    """Change one value in each row, then with the chance `again` another, and so on."""
    rows, who = parents.copy(), np.arange(len(parents))
    varied = np.flatnonzero(pool.grid.sizes > 1)
    while len(who) and len(varied):
        _change(pool, rows, who, pool.rng.choice(varied, len(who)))
        who = who[pool.rng.random(len(who)) < again]
    for column, axis in enumerate(pool.grid.axes):
        if axis.has_powers_of_two and len(axis.values) > 32:  # a random change would seldom give one
            rounded = (rows[:, column] != parents[:, column]) & (pool.rng.random(len(rows)) < 0.2)
            rows[rounded, column] = pool.rng.choice(axis.powers_of_two, rounded.sum())
    return rows


def cross(pool: ConfigPool, mothers: Rows, fathers: Rows) -> Rows:
    """Take each value from one parent or the other."""
    return np.where(pool.rng.random(mothers.shape) < 0.5, mothers, fathers)


def viable(pool: ConfigPool, children: Rows, parents: Rows) -> Rows:
    """Return the children that are untried and valid. One that breaks a rule gets further changes to repair it.

    Without the repair, a parameter that a rule ties to another could seldom change.
    """
    kept = pool.valid(children)
    found, broken, changed = [children[kept]], children[~kept], (children != parents)[~kept]
    for _ in range(_REPAIRS if pool.grid.checks else 0):
        if sum(map(len, found)) > 0.8 * len(children):
            break
        tries = np.repeat(broken, 2, axis=0)  # two for each broken child
        for check in pool.grid.checks:
            who = np.flatnonzero(~check(tries))
            # Change a random value that the rule reads, but seldom one in which the child differs from its parent.
            lots = pool.rng.random((len(who), len(check.columns))) - 0.8 * changed[who // 2][:, check.columns]
            _change(pool, tries, who, np.array(check.columns)[lots.argmax(axis=1)])
        mended = pool.valid(tries)
        found.append(tries[mended])
        left = ~(mended[::2] | mended[1::2])
        broken, changed = broken[left], changed[left]
    return pool.fresh(np.vstack(found))


def _change(pool: ConfigPool, rows: Rows, who: Rows, columns: Rows) -> None:
    """In each of the rows `who`, change the value in its column to a random other one, or to a nearby one."""
    rng, sizes, ranks = pool.rng, pool.grid.sizes[columns], rows[who, columns]
    anywhere = (ranks + rng.integers(1, np.maximum(sizes, 2))) % sizes
    nearby = ranks + (sizes ** (rng.random(len(who)) ** 2)).astype(np.int64) * rng.choice([-1, 1], len(who))
    rows[who, columns] = np.where((rng.random(len(who)) < 0.4) & (nearby >= 0) & (nearby < sizes), nearby, anywhere)
