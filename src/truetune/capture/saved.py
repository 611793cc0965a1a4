"""A launch as it is kept in a folder: all but its kernel and its tensors' bytes, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from truetune.capture.tiles import TRITONS_DEFAULTS, Grid, Tile, changes_of, why_unsafe
from truetune.core.arguments import Layout, Role

DESCRIPTION = "the launch"  # the name of the scalar that holds a `SavedLaunch` in its case


class Storage(NamedTuple):
    """Memory that some tensors share, named after the first."""

    size: int
    misalignment: int
    role: Role
    main: str  # the tensor whose type it is compared in
    is_constant: bool = False  # it is read, and held one value


class View(NamedTuple):
    storage: str
    layout: Layout


@dataclass(frozen=True)
class SavedLaunch:
    """`arguments` has the kernel's own and the launch options, by name.

    A list stands for a tuple. A dictionary has one entry: `tensor` (a view's name), `empty` (a type), `dtype` (Triton's
    name for one) or `constexpr`.
    """

    arguments: Mapping[str, Any]
    grid: Grid
    tiles: Mapping[str, Tile]
    storages: Mapping[str, Storage]
    views: Mapping[str, View]
    longest: Mapping[str, int]  # by tile, the greatest of the lengths that tensors hold for it
    values: str  # the name of the file that has its tensors' bytes
    quantizes: bool  # as in `Access`
    narrowing: float = 0.0  # as in `Artifact`, for the interpreter, which makes no IR to read that from
    is_blank: bool = False  # its values were a warm-up's, on which a wrong config would not show

    @property
    def numbers(self) -> dict[str, Any]:
        """The arguments, with any `constexpr` unwrapped."""
        return {
            name: value.get("constexpr", value) if isinstance(value, dict) else value
            for name, value in self.arguments.items()
        }

    def why_unprovable(self, config: Mapping[str, Any]) -> str | None:
        """Return why no check on this launch can show that a config is right."""
        numbers = self.numbers
        if changes_of(config, numbers).keys() <= TRITONS_DEFAULTS.keys():
            return None
        if self.is_blank:
            return "only a warm-up was captured, on which a wrong tile may not show."
        if reason := why_unsafe(config, self.tiles, numbers):
            return reason
        # Tiles that do not suit each other may show that only in a second block.
        for name, length in self.longest.items():
            size = config.get(name, numbers[name])
            if size >= length:
                return (
                    f"{name}={size} holds all of the longest length that was captured, and a later one may be longer."
                )
        return None

    def sizes_to_try(self, name: str) -> list[int]:
        """Return the sizes of a tile that a check on this launch could prove right."""
        smallest = {each: min(self.tiles[each].sizes) for each in self.longest}
        return [each for each in self.tiles[name].sizes if not self.why_unprovable(smallest | {name: each})]
