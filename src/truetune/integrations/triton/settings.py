"""What the decorator is told beyond Triton's own arguments, and what the environment says."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from truetune.backends.triton.request import Checks
from truetune.core.paths import cache_folder
from truetune.engine.options import Options
from truetune.ship.shipment import ShippedPick
from truetune.space.space import Space

_NO = ("0", "off", "false", "no")


@dataclass(frozen=True)
class Settings:
    checks: Checks = field(default_factory=Checks)
    options: Options = field(default_factory=Options)
    strict: bool | None = None
    buckets: Mapping[str, Callable[[int], object]] = field(default_factory=dict)
    space: Space | None = None
    db: str | os.PathLike[str] | None = None
    picks: str | os.PathLike[str] | None = None

    @property
    def is_strict(self) -> bool:
        from_environment = (os.environ.get("TRUETUNE_STRICT") or "0").lower() not in _NO
        return from_environment if self.strict is None else self.strict

    @property
    def store_path(self) -> Path:
        if chosen := self.db or os.environ.get("TRUETUNE_DB"):
            return Path(chosen)
        beside_tritons = None if os.environ.get("TRUETUNE_CACHE_DIR") else os.environ.get("TRITON_CACHE_DIR")
        return Path(beside_tritons or cache_folder()) / "truetune.db"

    def shipped(self) -> list[ShippedPick]:
        path = self.picks or os.environ.get("TRUETUNE_PICKS")
        return _read_picks(os.fspath(path)) if path else []


def tuning_is_on() -> bool:
    return (os.environ.get("TRUETUNE_TUNE") or "1").lower() not in _NO


@functools.lru_cache(maxsize=8)
def _read_picks(path: str) -> list[ShippedPick]:
    from truetune.ship.picks import read_picks

    return read_picks(path)


def next_power_of_two(value: int) -> int:
    return 1 << max(0, int(value) - 1).bit_length()
