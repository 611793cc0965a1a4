"""A call of a Triton kernel, and how to make the same call on other memory."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from truetune.core.arguments import Layout
from truetune.core.memory import Memory, Region

_WHOLE_BYTES, _WHOLE_SHARE = 64 << 20, 4  # of a larger storage, only the part in view is copied


def map_pointers(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return an argument with `change` applied to each tensor in it, also in tuples and descriptors."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple):
        items = [map_pointers(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(getattr(value, "base", None), torch.Tensor):  # a tensor descriptor, or a reinterpreted tensor
        twin = copy.copy(value)
        twin.base = change(value.base)
        if hasattr(value, "block_shape"):
            twin.block_shape = list(value.block_shape)
        return twin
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

    def blank(self, memory: Memory) -> Region:
        """Return room for a copy, as aligned as the original."""
        shift = self.live.address % 256
        return memory.allocate(shift + self.live.size).part(shift, self.live.size)


class Call:
    def __init__(self, names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any], device: Any) -> None:
        self.names, self.args, self.kwargs = names, args, kwargs
        self.pointers: list[tuple[str, Any]] = []  # in the kernel's order, with the name of each one's argument
        self.mapped(self._note)
        by_storage: dict[int, list[int]] = {}
        for index, (_, tensor) in enumerate(self.pointers):
            if isinstance(tensor, torch.Tensor) and tensor.device == device and tensor.numel():
                by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(index)
        self.spans = [self._span(members) for members in by_storage.values()]

    def _note(self, name: str, tensor: Any) -> Any:
        self.pointers.append((name, tensor))
        return tensor

    def mapped(self, change: Callable[[str, Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments with `change(name, tensor)` applied to each pointer, in the kernel's order."""
        named = dict(zip(self.names, self.args, strict=False)) | dict(self.kwargs)
        changed = {
            name: map_pointers(named[name], lambda tensor, name=name: change(name, tensor))  # type: ignore[misc]
            for name in self.names
            if name in named
        }
        args = [changed[name] for name in self.names[: len(self.args)]] + list(self.args[len(self.names) :])
        return args, {name: changed.get(name, value) for name, value in self.kwargs.items()}

    def _span(self, members: list[int]) -> Span:
        tensors = [self.pointers[index][1] for index in members]
        storage = tensors[0].untyped_storage()
        starts = [tensor.storage_offset() * tensor.element_size() for tensor in tensors]
        low = min(starts) // 256 * 256
        high = max(layout_of(tensor, start).nbytes for tensor, start in zip(tensors, starts, strict=True))
        if storage.nbytes() <= max(_WHOLE_BYTES, _WHOLE_SHARE * (high - low)):  # a kernel may reach beyond its view
            widest = max(tensor.element_size() for tensor in tensors)
            low, high = 0, max(high, storage.nbytes() // widest * widest)
        name = self.pointers[members[0]][0]
        earlier = sum(other == name for other, _ in self.pointers[: members[0]])
        layouts = {i: layout_of(tensor, start - low) for i, tensor, start in zip(members, tensors, starts, strict=True)}
        return Span(f"{name}.{earlier}" if earlier else name, region_of(storage, low, high - low), layouts)

    def on(self, regions: Mapping[str, Region]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments with each span moved to the region of its name. Strides, offsets and aliasing stay."""
        moved = {i: view(regions[span.name], layout) for span in self.spans for i, layout in span.members.items()}
        numbers = iter(range(len(self.pointers)))
        return self.mapped(lambda _, tensor: moved.get(next(numbers), tensor))

    def copies(self, memory: Memory) -> dict[str, Region]:
        regions = {span.name: span.blank(memory) for span in self.spans}
        for span in self.spans:
            memory.copy(regions[span.name], span.live)
        return regions
