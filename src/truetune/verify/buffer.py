"""One array as the checker holds it: the place where the kernel finds it, its first values and its right ones."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Role
from truetune.core.dtypes import dtype_named
from truetune.core.memory import LARGE, Bytes, Change, Limit, Memory, Operand, Parts, Probe, Region, Tally, Test
from truetune.verify.chunks import Chunks, Selection, are_few, copy_of, in_memory, write
from truetune.verify.place import Place, guarded_place, uploaded
from truetune.verify.pool import Pool
from truetune.verify.records import with_whole_field
from truetune.verify.spec import Spec
from truetune.verify.values import decode

PASSES = (0, 1)
POISON = (0xFF, 0x40)  # repeated, these read as NaN and as a moderate value in every float type
_NOTHING = Region(0, 0)
_BORROWED_SHARE = 1 / 3  # of the free memory. A running program's input that is larger is read where it lies


class Buffer:
    """`data`, `initial` and `expected` are what the checker compares. For a `pool`, they hold only the written chunks.

    The buffer of a derived case shares the place of its `original`, and starts from the original's first values with a
    `change` applied.
    """

    def __init__(
        self, memory: Memory, spec: Spec, index: int, original: "Buffer | None" = None, change: Change | None = None
    ) -> None:
        self.memory, self.spec, self._original = memory, spec, original
        self.name, self.role, self.layout = spec.shown or spec.name, spec.role, spec.layout
        self.dtype = dtype_named(spec.layout.dtype)
        self._shift = index * 1280 % 4096  # staggered, so that arrays do not share cache sets
        # Each buffer's second guard value differs, or a copy that overruns both arrays would change nothing.
        self._guard_bytes = POISON[0], POISON[1] + 1 + index % 8
        self._poison = (0, 1) if self.dtype.kind == "b" and not spec.returned else POISON
        tolerance = None if spec.layout.dtype.startswith("void") else spec.tolerance  # raw bytes match exactly
        self.has_own_atol = tolerance is not None and tolerance.atol is not None
        self.rtol = tolerance.rtol if tolerance else self.dtype.tolerance
        self.atol = self.dtype.smallest if self.rtol else 0.0
        if tolerance and tolerance.atol is not None:
            self.atol = tolerance.atol
        # As measured. Its `atol` is the scale that every element gets, and `highest` the most error that one excuses.
        self.scale = Limit()
        self.raised_bound = 0.0  # what `highest` may become, if the output is mostly cancellation
        # Whether the largest element sets the scale of all. That is for a gradient on enlarged inputs, which saturate
        # a softmax or the like, so that each element is the small difference of large terms.
        self.is_judged_by_its_largest = False
        self.drift = 0.0  # the least bias that is allowed
        self.exact: Region | None = None  # what the baseline gives in a wider type, once that has been asked for
        self.exact_type = ""
        # If the baseline leaves part of a returned array unwritten: the side that is the baseline's, and keeps poison.
        self.unwritten: Literal["in expected", "in data"] | None = None
        self.place: Place
        self.pool: Pool | None = None
        self.initial: Region | None = None
        self.backup: Region | None = None  # all of a pool's first values, where there is a copy on the device
        self._has_own_place = False  # the pool's place is neither the job's array nor shared with other cases
        self.is_fixed: bool = original.is_fixed if original else False  # the place is a running program's own
        if original:
            self._derive(original, change)
        else:
            self._open()
        if spec.expected is not None:
            self.expected = (self._right_values(spec.expected, 0),) * 2

    def _open(self) -> None:
        """Give the array its place. It becomes a pool if it is large, and launches write little of it."""
        memory, spec = self.memory, self.spec
        if spec.initial is None:
            self.place = Place(_NOTHING) if spec.returned else guarded_place(memory, spec, self._shift)
            return
        on_device, chunks = memory.over(spec.initial), spec.written
        if isinstance(spec.expected, Parts):
            chunks = np.union1d(chunks, spec.expected.chunks)
        is_written_whole = self.role is Role.SCRATCH or not isinstance(spec.expected, Parts | None)
        if spec.size < LARGE or is_written_whole or not are_few(chunks, spec.size):
            self._copy = Place(on_device) if on_device else uploaded(memory, spec, 0)
            self.initial = self._copy.region
            self.move(self._shift)
            return
        self.is_fixed = spec.borrowed and self.role is Role.IN and spec.size > _BORROWED_SHARE * memory.room()
        may_run_on_it = not spec.borrowed and self.role is not Role.OUT
        if on_device and (self.is_fixed or (may_run_on_it and on_device.address % 256 == spec.misalignment)):
            self.place = Place(on_device)
            self._use_pool(None, chunks)
            return
        if may_run_on_it and not on_device:
            self.place = uploaded(memory, spec, self._shift)
        else:
            self.place, self._has_own_place = guarded_place(memory, spec, self._shift), True
            write(memory, self.place.region, spec.initial)
        self.backup = on_device
        self._use_pool(functools.partial(write, memory, self.place.region, spec.initial), chunks)

    def _derive(self, original: "Buffer", change: Change | None) -> None:
        self.place, memory = original.place, self.memory
        if original.pool and original.role is Role.IN and not change:
            self.pool, self.initial, self._parts = original.pool, original.initial, original.data
        elif original.pool:
            source = original.pool.source
            if change:
                assert original.backup
                source = functools.partial(memory.rewrite, self.place.region, original.backup, self.dtype, change)
                source()
            self._use_pool(source, original.pool.written.chunks)
        elif original.initial:
            self.initial = memory.allocate(self.size) if change else original.initial
            if change:
                memory.rewrite(self.initial, original.initial, self.dtype, change)
            memory.copy(self.data, self.initial)

    def _use_pool(self, source: Callable[[], None] | None, chunks: Chunks) -> None:
        self.pool = Pool(self.memory, self.place.region, source)
        self._keep(self.pool, chunks)

    def _keep(self, pool: Pool, chunks: Chunks) -> None:
        pool.keep(chunks)
        self.initial, self._parts = pool.initial, copy_of(self.memory, pool.initial)

    def _right_values(self, right: Bytes | Parts, pass_: int) -> Region:
        """Return the right values of the part that is compared. `Parts` are laid over what a pass starts from."""
        if not isinstance(right, Parts):
            return in_memory(self.memory, right)
        region = self.memory.allocate(self.size)
        write(self.memory, region, self.before(pass_))
        positions = np.searchsorted(self.pool.written.chunks, right.chunks) if self.pool else right.chunks
        Selection(self.memory, positions, self.size).scatter(region, in_memory(self.memory, right.data))
        return region

    @property
    def data(self) -> Region:
        return self._parts if self.pool else self.place.region

    @property
    def size(self) -> int:
        return self.pool.written.nbytes if self.pool else self.spec.size

    @property
    def first_values(self) -> Region:
        """All the first values of an input, also where only some chunks are compared."""
        found = self.place.region if self.pool else self.initial
        assert found
        return found

    @functools.cached_property
    def expected(self) -> tuple[Region, Region]:
        """The right values after each pass. They differ only where an output keeps its poison."""
        first = self.memory.allocate(self.size)
        return first, (self.memory.allocate(self.size) if self.spec.partial and self.role is Role.OUT else first)

    @functools.cached_property
    def earlier(self) -> Region:
        """Room to keep the output of an earlier launch."""
        if self._original and not self.pool and self.size < LARGE:
            return self._original.earlier
        return self.memory.allocate(self.size)

    def let_go(self) -> None:
        """Free what a large array needs only while one launch is judged."""
        if self.spec.size >= LARGE:
            vars(self).pop("earlier", None)
        if self.spec.returned:
            self.place.region = _NOTHING

    def move(self, shift: int) -> None:
        """Take a new place, with the first values in it."""
        self.place = guarded_place(self.memory, self.spec, shift)
        self.repair()

    @contextmanager
    def backed_up(self) -> Iterator[None]:
        """Inside the block, a pool has a copy of its first values on the device."""
        pool = self.pool
        if not pool or self.backup:
            yield
            return
        old_source, self.backup = pool.source, copy_of(self.memory, pool.whole)
        pool.source = functools.partial(self.memory.copy, pool.whole, self.backup)
        try:
            yield
        finally:
            self.backup, pool.source = None, old_source

    def grow(self, strays: Chunks, may_stay_a_pool: bool) -> None:
        """Compare more of a pool from now on. If that is much of it, compare it whole, which may move it."""
        pool, old = self.pool, vars(self).get("expected", ())
        assert pool and pool.source
        known, chunks = pool.written.chunks, np.union1d(pool.written.chunks, strays)
        pool.source()
        if may_stay_a_pool and are_few(chunks, self.spec.size):
            self._keep(pool, chunks)
        elif self.backup and self._has_own_place:
            self.pool, self.initial = None, self.backup
        else:
            self._copy, self.pool, self.initial = self.place, None, pool.whole
            self.move(self._shift)
        vars(self).pop("earlier", None)
        self.exact = None
        if old:
            first = self._right_values(Parts(known, old[0]), 0)
            self.expected = first, (first if old[0] is old[1] else self._right_values(Parts(known, old[1]), 1))

    def repair(self) -> Chunks | None:
        """Undo what a launch did to the array. Return any chunks of a pool that cannot be put back."""
        if not self.pool:
            if self.initial:
                self.memory.copy(self.data, self.initial)
        elif self.role is not Role.OUT and len(strays := self.pool.strays()):
            if not self.pool.source:
                return strays
            self.pool.source()
        return None

    def restore(self) -> None:
        """Make the array ready for a timed launch. An output is poisoned, so that no launch finds its work done."""
        if self.spec.returned:
            self.place.region = _NOTHING
        elif self.role is Role.OUT:
            if not self.spec.partial:  # the kernel is known not to read a partial one
                self.memory.fill(self.data, self._poison[0])
        elif self.pool:
            self.pool.restore()
        elif self.initial and self.role is not Role.IN:
            self.memory.copy(self.data, self.initial)

    def before(self, pass_: int) -> Operand:
        """Return what the array holds when a pass starts."""
        return self._poison[pass_] if self.role is Role.OUT or self.initial is None else self.initial

    def prepare(self, pass_: int) -> None:
        for guard in self.place.guards:
            self.memory.fill(guard, self._guard_bytes[pass_])
        if self.role is not Role.OUT or self.spec.returned:
            self.restore()
        elif self.pool:
            self.pool.fill(self._poison[pass_])
        else:
            self.memory.fill(self.data, self._poison[pass_])

    def vary(self, change: Change) -> None:
        """Change an input for the next launch. A pool must have a source, and be repaired afterwards."""
        if self.pool:
            assert self.pool.source
            self.pool.source()
        self.memory.rewrite(self.place.region, self.first_values, self.dtype, change)

    def collect(self) -> None:
        """Take from a pool what the latest launch wrote, and put its first values back."""
        if self.pool:
            self.pool.written.gather(self.pool.whole, self._parts)
            self.pool.restore()

    def adopt(self, pass_: int) -> None:
        """Take what was just written as the right output, unless a reference gave that."""
        if self.spec.expected is None and not (pass_ and self.expected[0] is self.expected[1]):
            self.memory.copy(self.expected[pass_], self.data)

    def download(self, values: Region) -> NDArray[Any]:
        """Return the whole array on the host, as it is with these values in the part that is compared."""
        found = self.memory.download(values)
        return self.pool.written.laid_over(self.memory.download(self.pool.whole), found) if self.pool else found

    def byte_in_whole(self, byte: int) -> int:
        return self.pool.written.byte_in_whole(byte) if self.pool else byte

    @property
    def limit(self) -> Limit:
        """The tolerance with the measured scales. A scale above the ceiling counts only at float32's tolerance."""
        limit = self.scale._replace(rtol=self.rtol, atol=self.atol + self.rtol * self.scale.atol)
        if not self.rtol:
            return limit
        uncapped = min(1.0, dtype_named("float32").tolerance / self.rtol)
        return limit._replace(uncapped=uncapped, highest=self.scale.highest / self.rtol)

    def finite_squares(self) -> Tally:
        """Count the finite values that the right output writes, and sum their squares."""
        return self.memory.scan([Probe(Test.SQUARES, self.dtype, self.expected[0], same=self.untouched(0))])[0]

    def untouched(self, pass_: int) -> tuple[Region, Operand] | None:
        """Return a pair that is equal wherever the right output was not written."""
        if self.unwritten == "in expected":
            return self.expected[0], self._poison[1]
        return (self.expected[pass_], self.before(pass_)) if self.spec.partial else None

    def left_out(self, got: Region, pass_: int) -> tuple[Region, Operand] | None:
        """Return a pair that is equal wherever the baseline leaves a returned array as it was allocated."""
        if self.unwritten == "in data":
            return got, self._poison[pass_]
        return self.untouched(pass_) if self.unwritten else None

    def splits_same_total(self, want: Region, pass_: int) -> bool:
        """Return whether the output holds the same sum as `want`, in another number of parts."""
        if not self.spec.slots:
            return False
        before, unsigned = self.before(pass_), f"u{self.dtype.size}"
        old = self.memory.download(before) if isinstance(before, Region) else np.full(want.size, before, np.uint8)
        sides = [self.memory.download(side).view(unsigned) for side in (self.data, want)]
        in_got, in_right = (bits != old.view(unsigned) for bits in sides)  # which elements each side wrote
        with np.errstate(all="ignore"):
            got, right = (decode(bits, self.dtype).astype(np.float64) for bits in sides)
            gap = abs(got[in_got].sum() - right[in_right].sum())
            if in_got.sum() == in_right.sum() or not gap <= self.rtol * np.abs(right[in_right]).sum():
                return False
            # A few values that one side simply leaves out also change the total little. Parts that were really
            # regrouped differ where both sides wrote, or at least make up for the values that only one side has.
            both = in_got & in_right
            differ = np.abs(got - right)[both].sum() > self.rtol * np.abs(right[both]).sum()
            unmatched = np.where(in_got, got, right)[in_got != in_right]
            return bool(differ or not unmatched.any() or gap < abs(unmatched.sum()) / 2)

    def guard_probes(self, pass_: int) -> list[Probe]:
        byte = self._guard_bytes[pass_]
        return [Probe(Test.CHANGED, dtype_named("uint8"), guard, byte) for guard in self.place.guards]

    def change_probe(self) -> Probe:
        return Probe(Test.CHANGED, self.dtype, self.data, self.before(0))

    def kept_probe(self) -> Probe:
        """Finds elements that kept their poison in both passes."""
        return Probe(Test.KEPT, self.dtype, self.data, self._poison[1], same=(self.earlier, self._poison[0]))

    def kept_records(self) -> Tally:
        """Count the bytes of the structs that have a field which kept its poison in both passes. Padding is ignored."""
        first, second = self.memory.download(self.earlier), self.memory.download(self.data)
        kept = with_whole_field((first == self._poison[0]) & (second == self._poison[1]), self.layout.record)
        return Tally(int(kept.sum()) * self.layout.itemsize, int(kept.argmax()) * self.layout.itemsize, 0.0)

    def error_probe(self, got: Region, want: Region, skip: tuple[Region, Operand] | None = None) -> Probe:
        return Probe(Test.BEYOND, self.dtype, got, want, skip, self.limit)
