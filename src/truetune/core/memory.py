"""The little that checking needs from a device's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Union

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
Bytes = Union["NDArray[Any]", Region]  # on the host, or already on the device

CHUNK = 4096  # bytes that share a digest. Of a large array, only the chunks that a launch changes are kept
LARGE = 32 << 20  # bytes. An array of this size or more is copied only if it must be


class Parts(NamedTuple):
    """Some chunks of an array: their numbers in rising order, and their bytes one after another."""

    chunks: NDArray[Any]
    data: Bytes


class Test(IntEnum):
    """What a probe counts. `same` is a pair of operands, compared bit for bit at the same element."""

    CHANGED = 0  # elements of `region` whose bits differ from `other`
    KEPT = 1  # elements with the bits of `other`, where `same` holds too
    BEYOND = 2  # elements outside the tolerance of `other`, except where `same` holds; value: worst error / limit
    SQUARES = 3  # finite elements, except where `same` holds; value: their sum of squares


class Limit(NamedTuple):
    """How far each element may lie from its right value. `verify.limits.allowed` has the formula."""

    rtol: float = 0.0
    atol: float = 0.0
    moves: Region | None = None  # how far each element moves with the inputs, in the type `DType.wide`
    typical: float = 0.0  # the median of the moves
    ceiling: float = 0.0  # the output's root mean square
    uncapped: float = 0.0  # the share of an element's scale that counts even above the ceiling
    highest: float = math.inf  # the most that this share counts for


class Probe(NamedTuple):
    """One count for `Memory.scan` to make over the elements of a region."""

    test: Test
    dtype: DType
    region: Region
    other: Operand = 0
    same: tuple[Region, Operand] | None = None
    limit: Limit = Limit()


class Change(NamedTuple):
    """How to make one array from another. Element `i` starts as element `i * step` of the source, wrapping round.

    Its distance from `pivot` is then multiplied by `factor + jiggle` or `factor - jiggle`, as a hash of `i` and `seed`
    decides. An element is not multiplied if it is not finite, or if that would take it further outside the range from
    `low` to `high`.
    """

    step: int = 1
    factor: float = 1.0
    jiggle: float = 0.0
    pivot: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False  # round to whole numbers
    seed: int = 0


class Tally(NamedTuple):
    """What a probe found. `Test` says what `value` is."""

    count: int  # type: ignore[assignment]
    first: int  # the first element counted, if any
    value: float = 0.0


class Sums(NamedTuple):
    """Over the finite elements that are not zero on both sides. Errors and right values are shares of the limit."""

    count: float = 0  # type: ignore[assignment]
    errors: float = 0.0
    squared_errors: float = 0.0
    errors_times_values: float = 0.0
    squared_values: float = 0.0


class Memory(Protocol):
    """Operations take effect in the order called, and in order with launches."""

    on_host: bool

    def room(self) -> int:
        """Return roughly how many more bytes can be allocated."""

    def over(self, data: Bytes) -> Region | None:
        """Return the very same bytes as a region of this memory, or None if they lie elsewhere."""

    def allocate(self, size: int) -> Region:
        """Return memory aligned to 256 bytes."""

    def allocate_at_edge(self, size: int, at_end: bool) -> Region | None:
        """Return memory that faults just before its start, or just after its end. None if no fault can be survived."""

    def fill(self, region: Region, byte: int) -> None: ...

    def copy(self, target: Region, source: Region) -> None: ...

    def upload(self, target: Region, data: NDArray[Any]) -> None: ...

    def download(self, region: Region) -> NDArray[Any]: ...

    def scan(self, probes: Sequence[Probe]) -> list[Tally]: ...

    def sum_errors(self, probe: Probe) -> Sums:
        """Sum the errors that a probe of the kind `BEYOND` looks at."""

    def digest_chunks(self, digests: Region, source: Region) -> None:
        """Write 8 bytes for each chunk: the sum of its 32-bit words, each times a random number for its position."""

    def copy_chunks(self, parts: Region, whole: Region, chunks: Region, into_whole: bool) -> None:
        """Copy between some chunks of `whole`, given by int64 numbers, and `parts`, which has them in a row."""

    def rewrite(self, target: Region, source: Region, dtype: DType, change: Change) -> None:
        """Fill `target`, which may be the shorter, from `source`. With a step of 1, they may be the same."""

    def add_moves(self, moves: Region, got: Region, before: Region, dtype: DType, weight: float) -> None:
        """Add `weight * (got - before)` to `moves` in quadrature, wherever that is finite."""
