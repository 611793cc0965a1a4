"""Whether a sequence of block operations fits in one kernel, in which blocks, and where to split it if not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from truetune.core.errors import InputError
from truetune.resources.checks import whole
from truetune.resources.devices import BLOCK_THREADS, WARP_THREADS, known_limits
from truetune.resources.layout import ceil_div, struct, union
from truetune.resources.operations import Operation

_BLOCKS = range(WARP_THREADS, BLOCK_THREADS + 1, WARP_THREADS)


@dataclass(frozen=True)
class Footprint:
    """The shared memory of a fused kernel in one block size."""

    threads: int
    items: tuple[int, ...]
    """Elements per thread, for each operation."""
    separate_bytes: int
    """With the operations' buffers in a struct, in order."""
    reused_bytes: int
    """With the buffers in a union."""


@dataclass(frozen=True)
class Plan:
    """The ways to run a sequence as one kernel, or why there are none."""

    footprints: tuple[Footprint, ...]
    """One for each block of whole warps that works."""
    splits: tuple[int, ...] = ()
    """The indices of the operations that must start a new kernel. Empty if all fits, or if no split helps."""
    reason: str = ""

    @property
    def fits(self) -> bool:
        """Whether one kernel can do the whole sequence."""
        return bool(self.footprints)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The valid (threads, items per thread), with the items of the longest operation."""
        return [(block.threads, max(block.items)) for block in self.footprints]


def footprint(operations: Iterable[Operation], threads: int, items: int | None = None) -> Footprint:
    """Return the shared memory that the operations take in a block of `threads`, whether or not a device has it.

    Batched operations take `items` elements per thread, or else the fewest that cover their own input.

    >>> from truetune.resources import Argsort, Reduce, Scan
    >>> footprint([Reduce(512), Argsort(512), Scan(512, algorithm="warp_scans")], threads=128)
    Footprint(threads=128, items=(4, 4, 4), separate_bytes=4704, reused_bytes=4640)
    """
    sequence = _sequence(operations)
    threads = whole("threads", threads, 1, BLOCK_THREADS)
    block = _footprint(sequence, threads, None if items is None else whole("items", items, 1))
    if obstacle := _obstacle(sequence, block):
        raise InputError(f"{obstacle}. plan() lists the blocks that work.")
    return block


def plan(operations: Iterable[Operation], cc: str, *, reuse: bool = True, static: bool = False) -> Plan:
    """Return how the operations fit on a device of compute capability `cc`.

    `reuse` lets them share one buffer. `static` keeps to the lower limit of `__shared__` variables.

    >>> from truetune.resources import Argsort, Scan
    >>> plan([Argsort(4096), Scan(960, batched=False)], "9.0").pairs
    [(960, 5), (992, 5), (1024, 4)]
    """
    sequence = _sequence(operations)
    device = known_limits(cc)
    if static:
        room = _Room(device.static_shared_bytes_per_block, "static shared memory", reuse)
    else:
        room = _Room(device.shared_bytes_per_block, f"shared memory at compute capability {cc}", reuse)
    if footprints := room.fitting(sequence):
        return Plan(footprints)
    for index, operation in enumerate(sequence):
        if not room.fitting([operation]):
            return Plan((), (), f"No split helps: {_name(sequence, index)} does not fit alone. {room.why([operation])}")
    return _split(sequence, room)


@dataclass(frozen=True)
class _Room:
    """The shared memory that a kernel may take. `kind` names it in messages."""

    limit_bytes: int
    kind: str
    reuse: bool

    def taken_bytes(self, block: Footprint) -> int:
        return block.reused_bytes if self.reuse else block.separate_bytes

    def fitting(self, sequence: Sequence[Operation]) -> tuple[Footprint, ...]:
        return tuple(block for block in _runnable(sequence) if self.taken_bytes(block) <= self.limit_bytes)

    def why(self, sequence: Sequence[Operation]) -> str:
        """Return why no block fits."""
        blocks = _runnable(sequence)
        if not blocks:
            return f"In the largest block, {_obstacle(sequence, _footprint(sequence, BLOCK_THREADS))}."
        least = min(blocks, key=self.taken_bytes)
        why = (
            f"The best block, of {least.threads:,} threads, needs {self.taken_bytes(least):,} bytes, "
            f"and the limit of {self.kind} is {self.limit_bytes:,}."
        )
        if (fewest := blocks[0].threads) > WARP_THREADS and not all(operation.batched for operation in sequence):
            why += f" An operation that is not batched rules out blocks below {fewest:,} threads."
        if (reused_bytes := min(block.reused_bytes for block in blocks)) <= self.limit_bytes:
            why += f" One reused buffer would fit, in {reused_bytes:,} bytes."
        return why


def _split(sequence: Sequence[Operation], room: _Room) -> Plan:
    """Split the operations into the fewest kernels that fit, by making each kernel as long as it can be."""
    splits, reasons, start = [], [], 0
    for index in range(1, len(sequence)):
        run = sequence[start : index + 1]
        if not room.fitting(run):
            start = index
            splits.append(index)
            reasons.append(f"Start a new kernel at {_name(sequence, index)}. {room.why(run)}")
    return Plan((), tuple(splits), "\n".join(reasons))


def _runnable(sequence: Sequence[Operation]) -> list[Footprint]:
    blocks = (_footprint(sequence, threads) for threads in _BLOCKS)
    return [block for block in blocks if not _obstacle(sequence, block)]


def _footprint(sequence: Sequence[Operation], threads: int, items: int | None = None) -> Footprint:
    counts = tuple((items or ceil_div(step.elements, threads)) if step.batched else 1 for step in sequence)
    layouts = [step.layout(threads, count) for step, count in zip(sequence, counts, strict=True)]
    return Footprint(threads, counts, struct(*layouts).size_bytes, union(*layouts).size_bytes)


def _obstacle(sequence: Sequence[Operation], block: Footprint) -> str:
    for operation, items in zip(sequence, block.items, strict=True):
        if obstacle := operation.obstacle(block.threads, items):
            return f"the {type(operation).__name__} of {operation.elements:,} elements cannot run: {obstacle}"
    return ""


def _name(sequence: Sequence[Operation], index: int) -> str:
    return f"operations[{index}] ({type(sequence[index]).__name__} of {sequence[index].elements:,} elements)"


def _sequence(operations: Iterable[Operation]) -> list[Operation]:
    sequence = list(operations) if isinstance(operations, Iterable) else []
    if not sequence or not all(isinstance(operation, Operation) for operation in sequence):
        raise InputError(f"operations must be a list of Argsort, Scan, TopK or Reduce, not {operations!r}.")
    return sequence
