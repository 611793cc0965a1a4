"""A launch as it is kept in a folder: all but its kernel and its tensors' bytes, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from truetune.capture.tiles import Grid, Tile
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
    quantizes: bool  # as in `Access`
    is_blank: bool  # its values were a warm-up's, on which a wrong config would not show
    values: str  # the name of the file that has its tensors' bytes

    @property
    def numbers(self) -> dict[str, Any]:
        """The arguments, with any `constexpr` unwrapped."""
        return {
            name: value.get("constexpr", value) if isinstance(value, dict) else value
            for name, value in self.arguments.items()
        }
