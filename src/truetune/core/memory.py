"""The little that checking needs from a device's memory."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from truetune.core.dtypes import DType

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Region(NamedTuple):
    """Bytes on a device. They live as long as `owner`."""

    address: int
    size: int
    owner: Any = None

    def part(self, offset: int, size: int) -> Region:
        return Region(self.address + offset, size, self.owner)


Operand = Region | int  # memory, or one byte repeated


class Test(IntEnum):
    """What a probe counts. `same` is a pair of operands, compared bit for bit at the same element."""

    CHANGED = 0  # elements of `region` whose bits differ from `other`
    KEPT = 1  # elements with the bits of `other`, where `same` holds too
    BEYOND = 2  # elements outside the tolerance of `other`, except where `same` holds; value: worst error / limit
    SQUARES = 3  # finite elements, except where `same` holds; value: their sum of squares


class Probe(NamedTuple):
    test: Test
    dtype: DType
    region: Region
    other: Operand = 0
    same: tuple[Region, Operand] | None = None
    rtol: float = 0.0
    atol: float = 0.0


class Tally(NamedTuple):
    count: int  # type: ignore[assignment]
    first: int  # the first element counted, if any
    value: float = 0.0


class Memory(Protocol):
    """Operations take effect in the order called, and in order with launches."""

    def allocate(self, size: int) -> Region:
        """Return memory aligned to 256 bytes."""

    def fill(self, region: Region, byte: int) -> None: ...

    def copy(self, target: Region, source: Region) -> None: ...

    def upload(self, target: Region, data: NDArray[Any]) -> None: ...

    def download(self, region: Region) -> NDArray[Any]: ...

    def scan(self, probes: Sequence[Probe]) -> list[Tally]: ...
