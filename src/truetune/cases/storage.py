"""The bytes of a case, wherever they lie: on the host as NumPy's, or on a GPU as a `Region`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.cases.on_gpu import gpu_memory, gpu_memory_of
from truetune.core.arguments import Layout
from truetune.core.dtypes import DType
from truetune.core.memory import Bytes, Change, Memory, Parts, Region
from truetune.devices.host.memory import HostMemory, host_bytes
from truetune.verify.chunks import Selection, are_few, chunk_digests, differing, digest_of, write

_HOST = HostMemory()


def located(data: Bytes) -> tuple[Memory, Region]:
    if isinstance(data, Region):
        return gpu_memory_of(data), data
    return _HOST, Region(data.ctypes.data, data.nbytes, data)


def filled(size: int, values: Bytes | int, gpu: int | None) -> Bytes:
    """Return new bytes on a GPU or on the host, with the values of others there, or one value throughout."""
    data = host_bytes(size) if gpu is None else gpu_memory(gpu).allocate(size)
    write(*located(data), values)
    return data


def gpu_holding(data: Bytes) -> int | None:
    return gpu_memory_of(data).gpu_index if isinstance(data, Region) else None


def on_host(data: Bytes) -> NDArray[Any]:
    return gpu_memory_of(data).download(data) if isinstance(data, Region) else data


def put_elements(target: Bytes, start: int, layout: Layout, source: Bytes) -> None:
    """Copy an array into `target` from the byte `start` on, and leave its gaps as they are."""
    if isinstance(target, Region):
        assert isinstance(source, Region)
        gpu_memory_of(target).copy_elements(target.part(start, layout.nbytes), layout, source, layout)
    else:
        _elements(target, layout, start)[...] = _elements(on_host(source), layout, 0)


def _elements(data: NDArray[Any], layout: Layout, start: int) -> NDArray[Any]:
    strides = [stride * layout.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, f"V{layout.itemsize}", data, start, strides)


def rewritten(data: Bytes, dtype: DType, change: Change) -> Bytes:
    memory, source = located(data)
    changed = filled(source.size, 0, gpu_holding(data))
    memory.rewrite(located(changed)[1], source, dtype, change)
    return changed


def bytes_digest(data: Bytes | Parts | None) -> str:
    if data is None:
        return ""
    if isinstance(data, Parts):
        return bytes_digest(data.chunks) + bytes_digest(data.data)
    return digest_of(*located(data))


def as_parts(data: Bytes, digests: Region) -> Parts | None:
    """Return the chunks of some bytes that do not have these digests, or None if they are many."""
    memory, region = located(data)
    chunks = differing(memory, chunk_digests(memory, region), digests)
    if not are_few(chunks, region.size):
        return None
    parts = Selection(memory, chunks, region.size).gather(region)
    return Parts(chunks, memory.download(parts) if memory.on_host else parts)
