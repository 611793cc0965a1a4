"""The sizes that a launch's tiles may take, and the grid that goes with them."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from truetune.capture.usage import Usage

Grid = tuple[int, ...]

TRITONS_DEFAULTS = {"num_warps": 4, "num_stages": 3, "maxnreg": None}  # the launch options that are tuned
_FACTORS = Fraction(1, 4), Fraction(1, 2), 1, 2, 4


class Tile(NamedTuple):
    """A `constexpr` argument that sizes a block."""

    sizes: tuple[int, ...]  # those worth trying, with the program's own
    may_shrink: bool
    may_grow: bool
    holds_for_a_kind: bool  # a size that passed on one call holds for others of its kind, and not just for that call
    axis: int | None  # of the grid, whose programs take one block each
    extent: str | None  # the argument that those blocks divide up, if that is known
    lengths: tuple[str, ...] = ()  # the tensors that say how far it moves


def tiles_of(usage: Mapping[str, Usage], values: Mapping[str, Any], grid: Grid) -> dict[str, Tile]:
    """`values` are a launch's arguments by name."""
    return {name: _tile(each, values[name], values, grid) for name, each in usage.items()}


def _tile(usage: Usage, size: int, values: Mapping[str, Any], grid: Grid) -> Tile:
    extents = {name: values[name] for name in usage.extents if type(values.get(name)) is int and values[name] > 0}
    axis = min(usage.axes) if len(usage.axes) == 1 else None
    extent = None if axis is None else _extent(usage, size, extents, grid[axis])
    moves = bool(usage.counters) and len(usage.axes) < 2
    misses_the_grid = usage.has_fixed_stride or any(values.get(by, by) != grid[on] for on, by in usage.strides)
    is_fixed = usage.is_in_data or (misses_the_grid and bool(usage.lengths))
    may_shrink = not (is_fixed or usage.must_cover_data) and (moves or not usage.follows_data or bool(extents))
    may_grow = moves and not is_fixed and (usage.is_masked or not usage.follows_data)
    least = 1 if moves else min([size, *extents.values()])
    most = max(size, 2 * extents[extent] - 1) if extent else math.inf
    near = (int(size * factor) for factor in _FACTORS if least <= size * factor <= most)
    sizes = tuple(each for each in near if (may_shrink or each >= size) and (may_grow or each <= size))
    is_always_masked = usage.is_masked and not (usage.must_cover or usage.has_unmasked_store)
    holds = moves and is_always_masked and not misses_the_grid and bool(extent or not usage.shares_its_axis)
    tensors = sorted(name for name in usage.lengths if not isinstance(values.get(name), int | float | None))
    return Tile(sizes, may_shrink, may_grow, holds, axis, extent, tuple(tensors))


def _extent(usage: Usage, size: int, extents: Mapping[str, int], programs: int) -> str | None:
    """Return the argument from which the number of programs on the tile's axis follows, or None if that is unsure.

    Without one, `grid_for` covers as many elements as the program's own grid does.
    """
    if usage.shares_its_axis:
        return next((name for name, length in extents.items() if programs % _blocks(length, size) == 0), None)
    if usage.has_computed_bound or not extents:
        return None
    # A kernel that pads loads less than it stores. Both lengths may fill the same number of the program's own blocks.
    longest = max(extents, key=extents.__getitem__)
    return longest if _blocks(extents[longest], size) == programs else None


def _blocks(length: int, size: int) -> int:
    return -(-length // size)


def changes_of(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a config sets differently from the program."""
    return {name: new for name, new in config.items() if new != values.get(name, TRITONS_DEFAULTS.get(name))}


def grid_for(config: Mapping[str, Any], tiles: Mapping[str, Tile], values: Mapping[str, Any], grid: Grid) -> Grid:
    """Return the grid that covers, under a config, what the program's covers under its own setting.

    >>> rows = Tile((), True, True, True, axis=0, extent="m")
    >>> grid_for({"B": 16}, {"B": rows}, {"m": 70, "B": 64}, (6, 3, 1))
    (15, 3, 1)
    >>> grid_for({"B": 128}, {"B": rows._replace(extent=None)}, {"B": 64}, (5, 3, 1))
    (3, 3, 1)
    """
    scaled = list(map(Fraction, grid))
    for name, tile in tiles.items():
        old, new = values[name], config.get(name, values[name])
        if tile.axis is not None and tile.extent:
            scaled[tile.axis] *= Fraction(_blocks(values[tile.extent], new), _blocks(values[tile.extent], old))
        elif tile.axis is not None:
            scaled[tile.axis] *= Fraction(old, new)
    return tuple(map(math.ceil, scaled))


def why_unsafe(config: Mapping[str, Any], tiles: Mapping[str, Tile], values: Mapping[str, Any]) -> str | None:
    """Return why a config may not be used even if it passes every check."""
    for name, new in changes_of(config, values).items():
        if name in TRITONS_DEFAULTS:
            continue
        if type(new) is not int or new < 1:
            return f"{name} must be a positive whole number."
        if name in tiles and not (tiles[name].may_shrink if new < values[name] else tiles[name].may_grow):
            return f"{name}={new} may be right only for the values that the captured tensors hold."
    return None


def holds_for_a_kind(changed: Sequence[str], tiles: Mapping[str, Tile]) -> bool:
    """Return whether a config that changes these names may serve calls of the kind that it passed on."""
    return all(name in TRITONS_DEFAULTS or (name in tiles and tiles[name].holds_for_a_kind) for name in changed)
