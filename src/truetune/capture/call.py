"""A call of a Triton kernel, and how to make the same call on other memory."""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch

from truetune.core.arguments import Layout
from truetune.core.memory import Memory, Region
from truetune.toolchain.triton.kernels import variadic_name

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

# A storage is copied whole if it has at most so many bytes, or so many times the bytes in view. Otherwise only those.
_WHOLE_BYTES, _WHOLE_FACTOR = 64 << 20, 4
_COPIED_SHARE = 1 / 3  # the most of the free memory that an optional copy may take


def map_pointers(value: Any, change: Callable[[Any], Any], kind: Any = torch.Tensor) -> Any:
    """Return an argument with `change` applied to each pointer in it, also in tuples and descriptors.

    A pointer is an instance of `kind`, or a foreign object that has an address.
    """
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple):
        items = [map_pointers(item, change, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(getattr(value, "base", None), kind):  # a tensor descriptor, or a reinterpreted tensor
        clone = copy.copy(value)
        clone.base = change(value.base)
        if hasattr(value, "block_shape"):
            clone.block_shape = list(value.block_shape)
        return clone
    return change(value) if hasattr(value, "data_ptr") else value


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def layout_of(tensor: Any, offset_bytes: int) -> Layout:
    size = tensor.element_size()
    return Layout(dtype_name(tensor), size, tuple(tensor.shape), tuple(tensor.stride()), offset_bytes // size)


def region_of(storage: Any, start: int, size: int) -> Region:
    owner = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return Region(storage.data_ptr() + start, size, owner)


def view(region: Region, layout: Layout) -> Any:
    """Return a tensor over memory that torch owns."""
    owner = region.owner
    start = (region.address - owner.untyped_storage().data_ptr()) // layout.itemsize + layout.offset
    empty = torch.empty(0, dtype=getattr(torch, layout.dtype), device=owner.device)
    return empty.set_(owner.untyped_storage(), start, layout.shape, layout.strides)


@dataclass
class Span:
    """The live memory that some tensors share, named after the first. `members` are numbers of pointers."""

    name: str
    live: Region
    members: dict[int, Layout] = field(default_factory=dict)
    origin: Callable[[], Any] = lambda: None  # gives the caller's storage, for as long as that lives
    start: int = 0  # where it begins in that storage

    def blank(self, memory: Memory) -> Region:
        """Return room for a copy, as aligned as the original."""
        shift = self.live.address % 256
        return memory.allocate(shift + self.live.size).part(shift, self.live.size)


class Table(NamedTuple):
    """An argument that holds addresses. Each entry is an offset into the span that it names, or a plain number."""

    dtype: Any
    shape: tuple[int, ...]
    entries: list[tuple[str | None, int]]
    targets: frozenset[int]  # the numbers of the pointers that stand for what it points to

    def on(self, regions: Mapping[str, Region]) -> Any:
        values = [offset + (regions[name].address if name else 0) for name, offset in self.entries]
        device = next(iter(regions.values())).owner.device
        return torch.tensor(values, dtype=torch.int64, device=device).view(self.dtype).view(self.shape)


class LiveCall:
    """A call's arguments and the memory that they use.

    `names` are the kernel's parameters. One of them may be `rest`, which takes all further positional arguments.
    """

    def __init__(
        self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], device: Any, rest: str | None = None
    ) -> None:
        self.names, self.args, self.kwargs, self.device, self.rest = names, args, kwargs, device, rest
        self._fixed = names[: names.index(rest)] if rest else names
        self.by_position = self._fixed[: len(args)]
        self.pointers: list[tuple[str, Any]] = []  # in the kernel's order, with the name of each one's argument
        self.tables: dict[int, Table] = {}
        self.mapped(self._note)
        self.passed = len(self.pointers)  # how many are passed directly; later pointers are reached through tables
        self.spans = self._spans()

    @classmethod
    def of(cls, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: Any) -> Self:
        return cls(kernel.arg_names, args, kwargs, device, variadic_name(kernel))

    def _note(self, name: str, tensor: Any) -> Any:
        self.pointers.append((name, tensor))
        return tensor

    def named(self, arguments: Arguments | None = None) -> dict[str, Any]:
        """Return the call's arguments by name, or others of the same form."""
        args, kwargs = arguments or (self.args, self.kwargs)
        rest = {self.rest: tuple(args[len(self._fixed) :])} if self.rest else {}
        return dict(zip(self._fixed, args, strict=False)) | rest | dict(kwargs)

    def mapped(self, change: Callable[[str, Any], Any]) -> Arguments:
        """Return the arguments with `change(name, tensor)` applied to each pointer, in the kernel's order."""
        named = self.named()
        changed = {
            name: map_pointers(named[name], functools.partial(change, name)) for name in self.names if name in named
        }
        args = [changed[name] for name in self.by_position]
        args += changed[self.rest] if self.rest else self.args[len(args) :]
        return args, {name: changed.get(name, value) for name, value in self.kwargs.items()}

    def _spans(self) -> list[Span]:
        by_storage: dict[int, list[int]] = {}
        for index, (_, tensor) in enumerate(self.pointers):
            if isinstance(tensor, torch.Tensor) and tensor.device == self.device and tensor.numel():
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(index)
        return [self._span(members) for members in by_storage.values()]

    def _span(self, members: list[int]) -> Span:
        tensors = [self.pointers[index][1] for index in members]
        storage = tensors[0].untyped_storage()
        starts = [tensor.storage_offset() * tensor.element_size() for tensor in tensors]
        low = min(starts) // 256 * 256
        high = max(layout_of(tensor, start).nbytes for tensor, start in zip(tensors, starts, strict=True))
        if storage.nbytes() <= max(_WHOLE_BYTES, _WHOLE_FACTOR * (high - low)):  # a kernel may reach beyond its view
            widest = max(tensor.element_size() for tensor in tensors)
            low, high = 0, max(high, storage.nbytes() // widest * widest)
        name = self.pointers[members[0]][0]
        earlier = sum(other == name for other, _ in self.pointers[: members[0]])
        layouts = {i: layout_of(tensor, start - low) for i, tensor, start in zip(members, tensors, starts, strict=True)}
        live = region_of(storage, low, high - low)
        return Span(f"{name}.{earlier}" if earlier else name, live, layouts, weakref.ref(storage), low)

    def uncopied(self) -> set[int]:
        """Return the pointers to memory that has no copy: another device's, or a foreign object's."""
        copied = {index for span in self.spans for index in span.members}
        sized = (index for index, (_, each) in enumerate(self.pointers) if getattr(each, "numel", lambda: 1)())
        return set(sized) - copied

    def reaching(self, tensors: Sequence[tuple[str, Any]]) -> Self:
        """Return the call with further named tensors among its pointers, which it reaches by address."""
        wider = copy.copy(self)
        wider.pointers = [*self.pointers, *tensors]
        wider.spans = wider._spans()
        return wider

    def _views(self, regions: Mapping[str, Region]) -> dict[int, Any]:
        moved = {i: view(regions[span.name], layout) for span in self.spans for i, layout in span.members.items()}
        return moved | {index: table.on(regions) for index, table in self.tables.items()}

    def on(self, regions: Mapping[str, Region]) -> Arguments:
        """Return the arguments with each span moved to the region of its name. Strides, offsets and aliasing stay."""
        moved, numbers = self._views(regions), itertools.count()
        return self.mapped(lambda _, tensor: moved.get(next(numbers), tensor))

    def in_place(self) -> dict[str, Region]:
        return {span.name: span.live for span in self.spans}

    def copies(self, memory: Memory, may_stay: Container[str] = ()) -> dict[str, Region]:
        """Return a copy of each span. One that `may_stay` is given in place if its copy would leave little room."""
        regions, room = self.in_place(), memory.room() if may_stay else 0
        for span in sorted(self.spans, key=lambda span: (span.name in may_stay, span.live.size)):
            if span.name not in may_stay or span.live.size <= _COPIED_SHARE * room:
                regions[span.name] = span.blank(memory)
                memory.copy(regions[span.name], span.live)
                room -= span.live.size
        return regions

    def snapshot(self, memory: Memory) -> Self:
        """Return the same call on copies, which the caller's later work cannot change."""
        clone, regions = copy.copy(self), self.copies(memory)
        moved = self._views(regions)
        clone.args, clone.kwargs = self.on(regions)
        clone.pointers = [(name, moved.get(index, tensor)) for index, (name, tensor) in enumerate(self.pointers)]
        clone.spans = [replace(span, live=regions[span.name]) for span in self.spans]
        return clone
