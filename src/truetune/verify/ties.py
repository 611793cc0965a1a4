"""Indices that differ only among equal values, as those of a top-k, a sort or an argmax may."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEWEST_VALUES = 4  # an input with fewer may be a mask, which tells nothing of which index is right
_MOST_CHANCE = 1e-3  # that integers which are no indices, such as counts, all point to extremes of such an input


def tie_in_input(got: NDArray[Any], want: NDArray[Any], inputs: Sequence[NDArray[Any]]) -> bool:
    """Return whether `want` picks the largest or smallest of an input along some axis, and `got` picks equal ones.

    >>> x = np.array([5.0, 1, 5, 2, 3])
    >>> tie_in_input(np.array([2, 0]), np.array([0, 2]), [x]), tie_in_input(np.array([0, 0]), np.array([0, 2]), [x])
    (True, False)
    """
    for values in inputs:
        may_be_a_mask = len(np.unique(values.ravel()[: 1 << 16])) < _FEWEST_VALUES
        if may_be_a_mask and len(inputs) > 1:
            continue
        for rows, ours, theirs in _as_rows(values, got, want):
            if not (_are_distinct_places(ours, rows.shape[1]) and _are_distinct_places(theirs, rows.shape[1])):
                continue
            picked = np.take_along_axis(rows, theirs, 1)
            if may_be_a_mask and picked.shape[1] == 1 and (rows == picked).mean(1).prod() > _MOST_CHANCE:
                continue
            if np.array_equal(np.take_along_axis(rows, ours, 1), picked) and _are_extreme(picked, rows):
                return True
    return False


def tie_in_output(got: NDArray[Any], want: NDArray[Any], outputs: Iterable[NDArray[Any]]) -> bool:
    """Return whether `got` is `want` in another order, where only indices with equal sorted values have changed places.

    >>> tie_in_output(np.array([4, 7, 1]), np.array([7, 4, 1]), [np.array([9.0, 9.0, 2.0])])
    True
    """
    for values in (each for each in outputs if each.shape == want.shape and each.ndim):
        steps = np.diff(values)
        if steps.any() and ((steps >= 0).all() or (steps <= 0).all()):
            ours, theirs = (np.take_along_axis(each, np.lexsort((each, values)), -1) for each in (got, want))
            if np.array_equal(ours, theirs):
                return True
    return False


def _as_rows(values: NDArray[Any], got: NDArray[Any], want: NDArray[Any]) -> Iterable[tuple[Any, Any, Any]]:
    """Yield the three with a row for each choice, for each axis of `values` that the indices could be along."""
    got, want = got.astype(np.int64), want.astype(np.int64)
    for axis in range(values.ndim):
        others = values.shape[:axis] + values.shape[axis + 1 :]
        sides = [np.expand_dims(each, axis) if each.shape == others else each for each in (got, want)]
        if sides[0].ndim == values.ndim and sides[0].shape[:axis] + sides[0].shape[axis + 1 :] == others:
            rows, ours, theirs = (np.moveaxis(e, axis, -1).reshape(-1, e.shape[axis]) for e in (values, *sides))
            yield rows, ours, theirs
    if values.ndim > 1 and want.ndim <= 1:  # indices into the flattened array
        yield values.reshape(1, -1), got.reshape(1, -1), want.reshape(1, -1)


def _are_distinct_places(indices: NDArray[Any], extent: int) -> bool:
    ordered = np.sort(indices, 1)
    return bool((ordered[:, 0] >= 0).all() and (ordered[:, -1] < extent).all() and np.diff(ordered).all())


def _are_extreme(picked: NDArray[Any], rows: NDArray[Any]) -> bool:
    count, picked, rows = picked.shape[1], np.sort(picked, 1), np.sort(rows, 1)
    return np.array_equal(picked, rows[:, :count]) or np.array_equal(picked, rows[:, -count:])
