"""One array as the checker holds it: between guard zones, with its first values and its right ones."""

import math
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Layout, Range, Role, Tolerance
from truetune.core.dtypes import DType, dtype_named
from truetune.core.memory import Change, Limit, Memory, Operand, Probe, Region, Tally, Test
from truetune.verify.records import with_whole_field
from truetune.verify.values import decode

GUARD = 65536
PASSES = (0, 1)
SAMPLE = 4096  # elements
_POISON = (0xFF, 0x40)  # repeated, these read as NaN and as a moderate value in every float type


@dataclass(eq=False)
class _Copy:
    region: Region
    data: Any  # these two are held so that their identities stay their own
    memory: Memory


_copies: WeakValueDictionary[tuple[int, int], _Copy] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Spec:
    """An array to check. `initial` is bytes on the host, or memory on the device that is only ever read.

    A `partial` output may keep some of its old values, so long as every config leaves the same ones.
    """

    name: str
    role: Role
    layout: Layout
    initial: NDArray[Any] | Region | None = field(repr=False)
    expected: NDArray[Any] | None = field(default=None, repr=False)
    tolerance: Tolerance | None = None
    partial: bool = False
    misalignment: int = 0  # its address, modulo 256
    shown: str = ""  # what messages call it, if not its name
    slots: bool = False  # each block writes single values, so configs may split one total in different ways
    mixed: bool = False  # its memory also holds values of other types
    alignment: int = 256  # of its place within an allocation
    views: tuple[tuple[str, int, int], ...] = ()  # the name, first byte and size of each array that shares it
    range: Range | None = None  # which the values of a derived case keep to


def scattering_step(count: int) -> int:
    """Return a step that visits each of `count` elements once, and far from the one before."""
    step = int(0.618 * count) or 1
    while math.gcd(step, count) > 1:
        step += 1
    return step


def sample_of(memory: Memory, region: Region, dtype: DType) -> NDArray[Any]:
    """Return some thousand values from all over an array: the same places for arrays of one length."""
    count = region.size // dtype.size
    if count <= SAMPLE:
        return decode(memory.download(region), dtype)
    sample = memory.allocate(SAMPLE * dtype.size)
    memory.rewrite(sample, region, dtype, Change(scattering_step(count)))
    return decode(memory.download(sample), dtype)


def _copy_of(data: Any, memory: Memory, size: int) -> _Copy:
    """Return a copy of bytes on the device. Buffers that are given the very same array share one."""
    key = id(data), id(memory)
    if (kept := _copies.get(key)) is None:
        memory.upload(region := memory.allocate(size), data)
        kept = _copies[key] = _Copy(region, data, memory)
    return kept


class Buffer:
    def __init__(self, memory: Memory, spec: Spec, index: int, shared: "Buffer | None" = None) -> None:
        """With `shared`, the kernel sees that buffer's addresses."""
        self.memory, self.spec = memory, spec
        self.name, self.role, self.layout = spec.shown or spec.name, spec.role, spec.layout
        self.dtype = dtype_named(spec.layout.dtype)
        self.size = size = spec.initial.size if isinstance(spec.initial, Region) else spec.layout.nbytes
        self.data: Region
        self.guards: tuple[Region, Region]
        if shared:
            self.data, self.guards = shared.data, shared.guards
        else:
            self.place(index * 1280 % 4096)  # staggered, so that arrays do not share cache sets
        # Each buffer's second guard value differs, or a copy that overruns both arrays would change nothing.
        self._guard_bytes = _POISON[0], _POISON[1] + 1 + index % 8
        self._poison = (0, 1) if self.dtype.kind == "b" else _POISON
        self.initial = spec.initial if isinstance(spec.initial, Region) else None
        if self.initial is None and spec.initial is not None:
            self._copy = _copy_of(spec.initial, memory, size)
            self.initial = self._copy.region
        self.on_host = spec.expected
        tolerance = None if spec.layout.dtype.startswith("void") else spec.tolerance  # raw bytes match exactly
        self.has_own_atol = tolerance is not None and tolerance.atol is not None
        self.rtol = tolerance.rtol if tolerance else self.dtype.tolerance
        self.atol = (tolerance and tolerance.atol) or (
            self.dtype.smallest if self.rtol and not self.has_own_atol else 0.0
        )
        self.scale = Limit()  # as measured; its `atol` is the scale that every element gets
        if self.role.is_output:
            self.earlier: Region = shared.earlier if shared else memory.allocate(size)  # another launch's output
            first = memory.allocate(size)
            self.expected = first, (memory.allocate(size) if spec.partial and self.role is Role.OUT else first)
        if self.on_host is not None:
            memory.upload(self.expected[0], self.on_host)
        self.repair(thoroughly=False)

    def place(self, shift: int) -> None:
        """Take new memory for the kernel to run on, starting `shift` bytes further in than it must."""
        lead = GUARD + shift - shift % self.spec.alignment + self.spec.misalignment
        whole = self.memory.allocate(lead + self.size + GUARD)
        self.data = whole.part(lead, self.size)
        self.guards = whole.part(0, lead), whole.part(lead + self.size, GUARD)

    def repair(self, thoroughly: bool) -> None:
        """Undo what a failed candidate did to the array and, after a stray write, to the copies that judge it."""
        if thoroughly and self.on_host is not None:
            self.memory.upload(self.expected[0], self.on_host)
        if self.initial is not None:
            if thoroughly and not isinstance(self.spec.initial, Region | None):
                self.memory.upload(self.initial, self.spec.initial)
            self.memory.copy(self.data, self.initial)

    def restore(self) -> None:
        """Make the array ready for a timed launch. An output is poisoned, so that no launch finds its work done."""
        if self.role is Role.OUT:
            if not self.spec.partial:  # the kernel is known not to read a partial one
                self.memory.fill(self.data, self._poison[0])
        elif self.initial is not None and self.role is not Role.IN:
            self.memory.copy(self.data, self.initial)

    def before(self, pass_: int) -> Operand:
        """Return what the array holds when a pass starts."""
        return self._poison[pass_] if self.role is Role.OUT or self.initial is None else self.initial

    def prepare(self, pass_: int) -> None:
        for guard in self.guards:
            self.memory.fill(guard, self._guard_bytes[pass_])
        if self.role is Role.OUT:
            self.memory.fill(self.data, self._poison[pass_])
        else:
            self.restore()

    def adopt(self, pass_: int) -> None:
        """Take what was just written as the right output, unless a reference gave that."""
        if self.spec.expected is not None or (pass_ and self.expected[0] is self.expected[1]):
            return
        self.memory.copy(self.expected[pass_], self.data)
        if pass_ == 0 and not self.spec.partial:
            self.on_host = self.memory.download(self.data)

    @property
    def limit(self) -> Limit:
        fine = min(1.0, dtype_named("float32").tolerance / self.rtol) if self.rtol else 0.0
        return self.scale._replace(rtol=self.rtol, atol=self.atol + self.rtol * self.scale.atol, uncapped=fine)

    def finite_squares(self) -> Tally:
        """Count the finite values that the right output writes, and sum their squares."""
        untouched = (self.expected[0], self.before(0)) if self.spec.partial else None
        return self.memory.scan([Probe(Test.SQUARES, self.dtype, self.expected[0], same=untouched)])[0]

    def splits_same_total(self, want: Region, pass_: int) -> bool:
        """Return whether the output holds the same sum as `want`, in another number of parts."""
        if not self.spec.slots:
            return False
        before, unsigned = self.before(pass_), f"u{self.dtype.size}"
        old = self.memory.download(before) if isinstance(before, Region) else np.full(want.size, before, np.uint8)
        sides = (self.memory.download(side).view(unsigned) for side in (self.data, want))
        got, right = (decode(bits[bits != old.view(unsigned)], self.dtype).astype(np.float64) for bits in sides)
        with np.errstate(all="ignore"):
            return len(got) != len(right) and bool(abs(got.sum() - right.sum()) <= self.rtol * np.abs(right).sum())

    def guard_probes(self, pass_: int) -> list[Probe]:
        return [Probe(Test.CHANGED, dtype_named("uint8"), guard, self._guard_bytes[pass_]) for guard in self.guards]

    def change_probe(self) -> Probe:
        return Probe(Test.CHANGED, self.dtype, self.data, self.before(0))

    def kept_probe(self) -> Probe:
        """Finds elements that kept their poison in both passes."""
        return Probe(Test.KEPT, self.dtype, self.data, self._poison[1], same=(self.earlier, self._poison[0]))

    def kept_records(self) -> Tally:
        """Count the bytes of the structs with a field that kept its poison in both passes. Padding may."""
        first, second = self.memory.download(self.earlier), self.memory.download(self.data)
        kept = with_whole_field((first == self._poison[0]) & (second == self._poison[1]), self.layout.record)
        return Tally(int(kept.sum()) * self.layout.itemsize, int(kept.argmax()) * self.layout.itemsize, 0.0)

    def error_probe(self, got: Region, want: Region, skip: tuple[Region, Operand] | None = None) -> Probe:
        return Probe(Test.BEYOND, self.dtype, got, want, skip, self.limit)
