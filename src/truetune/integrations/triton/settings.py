"""What the decorator is told beyond Triton's own arguments, and what the environment says."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune.backends.triton.request import Checks
from truetune.core.errors import InputError
from truetune.core.paths import cache_folder
from truetune.engine.session.options import Options
from truetune.space.space import Space

if TYPE_CHECKING:
    from truetune.ship.shipment import ShippedPick

TUNE = "TRUETUNE_TUNE"
_NO = ("0", "off", "false", "no")


@dataclass(frozen=True)
class TunerSettings:
    checks: Checks = field(default_factory=Checks)
    options: Options = field(default_factory=Options)
    strict: bool | None = None
    buckets: Mapping[str, Callable[[int], object]] = field(default_factory=dict)
    space: Space | None = None
    db: str | os.PathLike[str] | None = None
    picks: str | os.PathLike[str] | None = None
    background: bool | None = None
    group: Any = None
    origin: Any = None  # the user's kernel, where the tuner has a copy that `torch.compile` made

    def __post_init__(self) -> None:
        if not (self.group in (None, "world") or callable(self.group) or hasattr(self.group, "rank")):
            raise InputError(
                f'group must be "world", a process group, or a function that returns one, not {self.group!r}.'
            )

    @property
    def is_strict(self) -> bool:
        return _is_on("TRUETUNE_STRICT", "0") if self.strict is None else self.strict

    @property
    def is_lenient(self) -> bool:
        """Whether the user has turned `strict` off, so that a config may run unchecked. By default, neither holds."""
        return not _is_on("TRUETUNE_STRICT", "1") if self.strict is None else not self.strict

    @property
    def in_background(self) -> bool:
        return _is_on("TRUETUNE_BACKGROUND", "0") if self.background is None else self.background

    @property
    def store_path(self) -> Path:
        if chosen := self.db or os.environ.get("TRUETUNE_DB"):
            return Path(chosen).expanduser()
        beside_tritons = None if os.environ.get("TRUETUNE_CACHE_DIR") else _tritons_folder.get()
        return Path(beside_tritons or cache_folder()) / "truetune.db"

    def shipped(self) -> list["ShippedPick"]:
        if not (path := self.picks or os.environ.get("TRUETUNE_PICKS")):
            return []
        found = os.stat(path) if os.path.exists(path) else None
        version = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns) if found else None
        return _read_picks(os.fspath(path), version)


class _TritonsFolder:
    """The `TRITON_CACHE_DIR` that the user chose. Inductor points that variable into its own cache when it compiles."""

    def __init__(self) -> None:
        self._chosen: str | None = None
        self.get()

    def get(self) -> str | None:
        folder, inductors = os.environ.get("TRITON_CACHE_DIR"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
        path = Path(folder or "")
        parent = path.parent.parent if path.name.isdecimal() else path.parent
        is_inductors = "triton" in path.parts[-2:] and (
            parent.name.startswith("torchinductor_") or (inductors and parent.absolute() == Path(inductors).absolute())
        )
        if not is_inductors:
            self._chosen = folder
        return self._chosen


_tritons_folder = _TritonsFolder()


def _is_on(variable: str, default: str) -> bool:
    return (os.environ.get(variable) or default).lower() not in _NO


def tuning_is_on() -> bool:
    return _is_on(TUNE, "1")


def is_unchanged(variable: str) -> Callable[[], bool]:
    """Return a test of whether a variable still has its present value. It is quick enough for every launch."""
    value = os.environ.get(variable)
    return lambda: os.environ.get(variable) == value


@functools.lru_cache(maxsize=8)
def _read_picks(path: str, version: object) -> list["ShippedPick"]:
    """`version` is only part of the cache's key, so that a file which has changed is read again."""
    from truetune.ship.picks import read_picks

    return read_picks(path)


def next_power_of_two(value: int) -> int:
    return 1 << max(0, int(value) - 1).bit_length()
