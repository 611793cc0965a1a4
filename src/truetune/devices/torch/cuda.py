"""Our own CUDA memory operations and timer, on torch's memory and current stream."""

from types import SimpleNamespace
from typing import Any

import torch

from truetune.core.memory import Bytes, Region
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu
from truetune.devices.cuda.memory import CudaMemory
from truetune.devices.cuda.timer import GatedTimer, flush_bytes
from truetune.devices.torch.memory import allocate


class _Memory(CudaMemory):
    def __init__(self, gpu: Gpu, stream: Any, device: Any) -> None:
        self._device = device
        super().__init__(gpu, stream)

    def over(self, data: Bytes) -> Region | None:
        if not isinstance(data, Region):
            return None
        return data if isinstance(data.owner, torch.Tensor) or not data.size else _owned_by_torch(data)

    def allocate(self, size: int) -> Region:
        return allocate(size, self._device)

    def allocate_at_edge(self, size: int, at_end: bool) -> Region | None:
        if (region := super().allocate_at_edge(max(size, 1), at_end)) is None:
            return None
        return _owned_by_torch(region)._replace(size=size)


def _owned_by_torch(region: Region) -> Region:
    interface = {"shape": (region.size,), "typestr": "|u1", "data": (region.address, False), "version": 2}
    return region._replace(
        owner=torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=region.owner))
    )


def gated_instruments(gpu: Gpu, device: Any, hot: bool) -> tuple[CudaMemory, GatedTimer]:
    stream = cu.CUstream(torch.cuda.current_stream(device).cuda_stream)
    memory = _Memory(gpu, stream, device)
    return memory, GatedTimer(gpu, stream, None if hot else memory.allocate(flush_bytes(gpu)))
