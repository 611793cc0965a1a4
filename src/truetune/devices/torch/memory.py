"""Memory that torch owns, so that tensors can be laid over it."""

from collections.abc import Sequence
from typing import Any

import torch

from truetune.core.dtypes import DType
from truetune.core.memory import CHUNK, Bytes, Change, Probe, Region, Sums, Tally
from truetune.devices.host.memory import HostMemory, bytes_of, probe_moved

_HOST = HostMemory()


def as_tensor(region: Region) -> Any:
    """Return the bytes of memory that torch owns."""
    start = region.address - region.owner.data_ptr()
    return region.owner[start : start + region.size]


def allocate(size: int, device: Any) -> Region:
    owner = torch.empty(size + 256, dtype=torch.uint8, device=device)
    return Region(-(-owner.data_ptr() // 256) * 256, size, owner)


class TorchMemory:
    """Works on any device, but does its arithmetic on the host."""

    def __init__(self, device: Any) -> None:
        self._device, self.on_host = device, device.type == "cpu"

    def room(self) -> int:
        module = torch.get_device_module(self._device)
        if self.on_host or not hasattr(module, "mem_get_info"):  # such a device shares the host's memory
            return _HOST.room()
        cached = module.memory_reserved(self._device) - module.memory_allocated(self._device)
        return int(module.mem_get_info(self._device)[0] + cached)

    def over(self, data: Bytes) -> Region | None:
        if isinstance(data, Region):
            return data
        if self.on_host and data.flags.writeable:
            return Region(data.ctypes.data, data.nbytes, torch.from_numpy(data))
        return None

    def allocate(self, size: int) -> Region:
        return allocate(size, self._device)

    def allocate_at_edge(self, size: int, at_end: bool) -> Region | None:
        region = _HOST.allocate_at_edge(max(size, 1), at_end) if self._device.type == "cpu" else None
        if region is None:
            return None
        owner = torch.from_numpy(bytes_of(region))
        owner.pages = region.owner
        return Region(region.address, size, owner)

    def fill(self, region: Region, byte: int) -> None:
        as_tensor(region).fill_(byte)

    def copy(self, target: Region, source: Region) -> None:
        as_tensor(target).copy_(as_tensor(source))

    def upload(self, target: Region, data: Any) -> None:
        as_tensor(target).copy_(torch.tensor(data))

    def download(self, region: Region) -> Any:
        return as_tensor(region).to("cpu", copy=True).numpy()

    def scan(self, probes: Sequence[Probe]) -> list[Tally]:
        return [tally for probe in probes for tally in _HOST.scan([probe_moved(probe, _on_host)])]

    def sum_errors(self, probe: Probe) -> Sums:
        return _HOST.sum_errors(probe_moved(probe, _on_host))

    def digest_chunks(self, digests: Region, source: Region) -> None:
        _HOST.digest_chunks(written := _on_host(digests), _on_host(source))
        self.copy(digests, written)

    def copy_chunks(self, parts: Region, whole: Region, chunks: Region, into_whole: bool) -> None:
        (part_rows, part_tail), (rows, tail) = _in_chunks(parts), _in_chunks(whole)
        numbers, tail = as_tensor(chunks).view(torch.int64)[: len(part_rows)], tail[: len(part_tail)]
        if into_whole:
            rows[numbers], tail[:] = part_rows, part_tail
        else:
            part_rows[:], part_tail[:] = rows[numbers], tail

    def rewrite(self, target: Region, source: Region, dtype: DType, change: Change) -> None:
        _HOST.rewrite(written := _on_host(target), _on_host(source), dtype, change)
        self.copy(target, written)

    def add_moves(self, moves: Region, got: Region, before: Region, dtype: DType, weight: float) -> None:
        _HOST.add_moves(written := _on_host(moves), _on_host(got), _on_host(before), dtype, weight)
        self.copy(moves, written)


def _in_chunks(region: Region) -> tuple[Any, Any]:
    """Return the whole chunks as rows, and the bytes after them."""
    data, count = as_tensor(region), region.size // CHUNK
    return data[: count * CHUNK].view(count, CHUNK), data[count * CHUNK :]


def _on_host(region: Region) -> Region:
    tensor = as_tensor(region).cpu()
    return Region(tensor.data_ptr(), region.size, tensor)
