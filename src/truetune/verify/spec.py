"""What the checker is told of each array."""

from dataclasses import dataclass, field
from typing import NamedTuple

from truetune.core.arguments import Array, Case, Layout, Range, Role, Tolerance
from truetune.core.memory import Bytes, Parts
from truetune.verify.chunks import NO_CHUNKS, Chunks, size_of


class SharedView(NamedTuple):
    """An array that shares a storage, from the byte `start` on."""

    name: str
    start: int
    layout: Layout

    @property
    def span(self) -> range:
        """The storage's bytes from the view's first element to the end of its last."""
        return range(self.start + self.layout.offset * self.layout.itemsize, self.start + self.layout.nbytes)


@dataclass(frozen=True, eq=False)
class Spec:
    """An array to check. If it is large, the kernel may run on `initial` itself, which is restored afterwards."""

    name: str
    role: Role
    layout: Layout
    initial: Bytes | None = field(repr=False)
    expected: Bytes | Parts | None = field(default=None, repr=False)  # `Parts` are those that differ from `initial`
    tolerance: Tolerance | None = None
    partial: bool = False  # an output that may keep some of its old values, so long as every config leaves the same
    misalignment: int = 0  # its address, modulo 256
    shown: str = ""  # what messages call it, if not its name
    slots: bool = False  # each block writes single values, so configs may split one total in different ways
    mixed: bool = False  # its memory also holds values of other types
    alignment: int = 256  # of its place within an allocation
    views: tuple[SharedView, ...] = ()
    range: Range | None = None  # which the values of a derived case keep to
    borrowed: bool = False  # `initial` belongs to a running program, so it is never written
    returned: bool = False  # the op makes this output itself
    written: Chunks = field(default_factory=lambda: NO_CHUNKS, repr=False)  # what launches are known to change

    @property
    def size(self) -> int:
        return self.layout.nbytes if self.initial is None else size_of(self.initial)


def specs_of(case: Case) -> list[Spec]:
    return [_spec(array, case) for array in case.held if array.role is not Role.CONSTANT]


def _spec(array: Array, case: Case) -> Spec:
    sharing = [each for each in case.arrays if each.within and each.within[0] == array.name] if case.storages else []
    stated = (case.ranges[each.name] for each in (array, *sharing) if each.name in case.ranges)
    return Spec(
        array.name,
        array.role,
        array.layout,
        array.data,
        array.expected if array.role.is_output else None,
        case.tolerances.get(array.name),
        partial=array.partial,
        misalignment=array.misalignment,
        shown=array.shown,
        slots=array.slots,
        mixed=any(each.layout.dtype != array.layout.dtype for each in sharing),
        views=tuple(SharedView(each.name, each.within[1], each.layout) for each in sharing if each.within),
        range=next(stated, None),
        borrowed=array.borrowed,
        written=NO_CHUNKS if array.written is None else array.written,
    )
