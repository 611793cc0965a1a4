"""The block-wide operations that a fused kernel is made of."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from truetune.resources.checks import whole
from truetune.resources.cub import SORT_ELEMENTS, radix_sort_layout, reduce_layout, scan_layout
from truetune.resources.layout import TypeSize


@dataclass(frozen=True)
class Operation(ABC):
    """An operation that one block does over `elements` inputs.

    With `batched=False` a thread takes one element, so the block must be as large as the input.
    """

    elements: int
    _: KW_ONLY
    batched: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "elements", whole("elements", self.elements, 1))
        self.layout(1, 1)  # refuses bad sizes where they were written

    @abstractmethod
    def layout(self, threads: int, items: int) -> TypeSize:
        """Return the operation's shared memory."""

    def obstacle(self, threads: int, items: int) -> str:
        """Return why the operation cannot run in such a block, or nothing if it can."""
        if threads * items >= self.elements:
            return ""
        if self.batched:
            return f"{threads:,} threads of {items:,} items hold only {threads * items:,} elements"
        return f"it is not batched, so {threads:,} threads hold only {threads:,} elements"


@dataclass(frozen=True, kw_only=True)
class _Sort(Operation):
    key_bytes: int = 4
    index_bytes: int = 4
    radix_bits: int = 4

    def layout(self, threads: int, items: int) -> TypeSize:
        index_bytes = whole("index_bytes", self.index_bytes, 0)
        return radix_sort_layout(threads, items, self.key_bytes, index_bytes, self.radix_bits)

    def obstacle(self, threads: int, items: int) -> str:
        if threads * items > SORT_ELEMENTS:
            return f"a block sorts at most {SORT_ELEMENTS:,} elements, and this one holds {threads * items:,}"
        return super().obstacle(threads, items)


@dataclass(frozen=True)
class Argsort(_Sort):
    """A `cub::BlockRadixSort` of keys that carry their indices. `index_bytes=0` sorts keys alone."""


@dataclass(frozen=True)
class TopK(_Sort):
    """The `k` largest of `elements` keys, found by sorting them all: `k` does not change the storage."""

    k: int

    def __post_init__(self) -> None:
        super().__post_init__()
        whole("k", self.k, 1, self.elements)


@dataclass(frozen=True, kw_only=True)
class Scan(Operation):
    """A `cub::BlockScan`."""

    item_bytes: int = 4
    algorithm: str = "raking"

    def layout(self, threads: int, items: int) -> TypeSize:
        return scan_layout(threads, self.item_bytes, self.algorithm)


@dataclass(frozen=True, kw_only=True)
class Reduce(Operation):
    """A `cub::BlockReduce`."""

    item_bytes: int = 4
    algorithm: str = "warp_reductions"

    def layout(self, threads: int, items: int) -> TypeSize:
        return reduce_layout(threads, self.item_bytes, self.algorithm)
