"""A GPU's memory, for the checker."""

import math
import struct
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Layout
from truetune.core.dtypes import DType
from truetune.core.memory import LARGE, Bytes, Change, Operand, Probe, Region, Sums, Tally
from truetune.devices.cuda.allocators import cached_bytes, make_room
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import CudaError, cu, ok
from truetune.devices.cuda.launch import KernelLaunch, word
from truetune.workers.alarm import is_killable

# These mirror the structures in kernels.cu.
_TYPE = struct.Struct("<2i 4h")
_PROBE = struct.Struct("<8Q Q 2d Q 4d Q 2i 16s")
_CHANGE = struct.Struct("<Q 5d 2Q")
_TALLY = struct.Struct("<2Q d")
_PROBES = 20  # in one launch of `scan`
_PIECE = 16  # bytes that one of its threads takes at a time
_MOST_AXES = 32  # with more than one element
_THREADS = 512
_FENCE = 1 << 28  # address space left unmapped on each side
_ALIGNMENT = 256  # what cudaMalloc promises


class _Allocation:
    def __init__(self, size: int) -> None:
        if size >= LARGE:
            make_room(size)
        self.address = int(ok(cu.cuMemAlloc(max(size, 1))))
        weakref.finalize(self, cu.cuMemFree, self.address)


class _Fenced:
    """Whole pages with unmapped address space on both sides."""

    def __init__(self, size: int, device: int) -> None:
        kind, access = cu.CUmemAllocationProp(), cu.CUmemAccessDesc()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (kind, access):
            each.location.type, each.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device
        least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = ok(cu.cuMemGetAllocationGranularity(kind, least))
        self.size = (size // page + 1) * page
        if size >= LARGE:
            make_room(size)
        with ExitStack() as undo:
            reserved = ok(cu.cuMemAddressReserve(self.size + 2 * _FENCE, 0, 0, 0))
            undo.callback(cu.cuMemAddressFree, reserved, self.size + 2 * _FENCE)
            self.address, pages = int(reserved) + _FENCE, ok(cu.cuMemCreate(self.size, kind, 0))
            undo.callback(cu.cuMemRelease, pages)
            ok(cu.cuMemMap(self.address, self.size, 0, pages, 0))
            undo.callback(cu.cuMemUnmap, self.address, self.size)
            undo.callback(cu.cuCtxSynchronize)  # unmapping does not wait for work that is queued
            ok(cu.cuMemSetAccess(self.address, self.size, [access], 1))
            weakref.finalize(self, undo.pop_all().close)


class CudaMemory:
    on_host = False

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu, self._stream, self.gpu_index = gpu, stream, gpu.index
        self._tallies = self.allocate(_PROBES * _TALLY.size)

    def room(self) -> int:
        return int(ok(cu.cuMemGetInfo())[0]) + cached_bytes()

    def over(self, data: Bytes) -> Region | None:
        return data if isinstance(data, Region) else None

    def allocate(self, size: int) -> Region:
        allocation = _Allocation(size)
        return Region(allocation.address, size, allocation)

    def allocate_at_edge(self, size: int, at_end: bool) -> Region | None:
        if not is_killable():
            return None
        try:
            fenced = _Fenced(size, self._gpu.index)
        except CudaError as error:
            if error.code == cu.CUresult.CUDA_ERROR_NOT_SUPPORTED:
                return None
            raise
        pages = Region(fenced.address, fenced.size, fenced)
        self.fill(pages, 0xFF)
        return pages.part((pages.size - size) // _ALIGNMENT * _ALIGNMENT if at_end else 0, size)

    def fill(self, region: Region, byte: int) -> None:
        if region.size:
            ok(cu.cuMemsetD8Async(region.address, byte, region.size, self._stream))

    def copy(self, target: Region, source: Region) -> None:
        if target.size:
            ok(cu.cuMemcpyDtoDAsync(target.address, source.address, target.size, self._stream))

    def upload(self, target: Region, data: NDArray[Any]) -> None:
        if target.size:
            ok(cu.cuMemcpyHtoDAsync(target.address, data.ctypes.data, target.size, self._stream))
            self.wait()

    def download(self, region: Region) -> NDArray[Any]:
        data = np.empty(region.size, np.uint8)
        if region.size:
            ok(cu.cuMemcpyDtoHAsync(data.ctypes.data, region.address, region.size, self._stream))
            self.wait()
        return data

    def wait(self) -> None:
        ok(cu.cuStreamSynchronize(self._stream))

    def scan(self, probes: Sequence[Probe]) -> list[Tally]:
        return [
            tally for start in range(0, len(probes), _PROBES) for tally in self._scan(probes[start : start + _PROBES])
        ]

    def _scan(self, probes: Sequence[Probe]) -> list[Tally]:
        packed = b"".join(_pack(probe, self._tallies.address + i * _TALLY.size) for i, probe in enumerate(probes))
        pieces = max(probe.region.size for probe in probes) // _PIECE
        self.fill(self._tallies, 0)
        self._run("scan", [packed.ljust(_PROBES * _PROBE.size, b"\0")], pieces, len(probes))
        found = _TALLY.iter_unpack(self.download(self._tallies.part(0, len(probes) * _TALLY.size)).data)
        return [Tally(count, 2**64 - 1 - rest if count else 0, value) for count, rest, value in found]

    def sum_errors(self, probe: Probe) -> Sums:
        self.fill(sums := self._tallies.part(0, 8 * len(Sums._fields)), 0)
        self._run("sum_errors", [_pack(probe, sums.address)], probe.region.size // probe.dtype.size)
        return Sums(*self.download(sums).view(np.float64).tolist())

    def digest_chunks(self, digests: Region, source: Region) -> None:
        threads = 32 * (digests.size // 8)
        self._run("digest_chunks", [word(digests.address), word(source.address), word(source.size)], threads)

    def copy_chunks(self, parts: Region, whole: Region, chunks: Region, into_whole: bool) -> None:
        numbers = parts.address, parts.size, whole.address, chunks.address, int(into_whole)
        self._run("copy_chunks", list(map(word, numbers)), parts.size)

    def copy_elements(self, target: Region, layout: Layout, source: Region, source_layout: Layout) -> None:
        """Copy between arrays with as many elements of one size, in row-major order. Gaps stay as they are."""
        count, arrays = math.prod(layout.shape), [_strided(target, layout), _strided(source, source_layout)]
        self._run("copy_elements", [*arrays, word(count), word(layout.itemsize)], count)

    def rewrite(self, target: Region, source: Region, dtype: DType, change: Change) -> None:
        count, available = target.size // dtype.size, source.size // dtype.size
        numbers = map(word, (target.address, count, source.address, available))
        self._run("rewrite", [*numbers, _packed_type(dtype), _CHANGE.pack(*change)], count)

    def add_moves(self, moves: Region, got: Region, before: Region, dtype: DType, weight: float) -> None:
        count = got.size // dtype.size
        numbers = map(word, (moves.address, count, got.address, before.address))
        self._run("add_moves", [*numbers, _packed_type(dtype), struct.pack("d", weight)], count)

    def _run(self, kernel: str, arguments: Sequence[bytes], elements: int, rows: int = 1) -> None:
        grid = min(elements // _THREADS + 1, 4 * self._gpu.sms), rows, 1
        KernelLaunch(self._gpu.kernels[kernel], arguments, self._stream, grid, (_THREADS, 1, 1))()


def _strided(region: Region, layout: Layout) -> bytes:
    axes = [(extent, step) for extent, step in zip(layout.shape, layout.strides, strict=True) if extent > 1]
    numbers = [number for extent, step in axes for number in (extent, step * layout.itemsize)]
    start = region.address + layout.offset * layout.itemsize
    return b"".join(map(word, [start, len(axes), *numbers])).ljust(16 + 16 * _MOST_AXES, b"\0")


def _packed_type(dtype: DType) -> bytes:
    return _TYPE.pack(dtype.size, ord(dtype.kind), dtype.exponent, dtype.fraction, dtype.bias, dtype.specials)


def _pack(probe: Probe, tally: int) -> bytes:
    dtype = probe.dtype
    ones = 0x0101010101010101 >> (64 - 8 * dtype.size)  # times a byte, this repeats it over an element
    operands: tuple[Operand, ...] = (probe.region, probe.other, *(probe.same or (0, 0)))
    words: list[int] = []
    for each in operands:
        words += (each.address, 0) if isinstance(each, Region) else (0, each * ones)
    rtol, atol, moves, *scale = probe.limit
    limit = rtol, atol, moves.address if moves else 0, *scale
    count = probe.region.size // dtype.size
    return _PROBE.pack(*words, count, *limit, tally, probe.test, bool(probe.same), _packed_type(dtype))


def gpu_of(region: Region) -> int:
    """Return the index of the GPU that holds some memory."""
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(ok(cu.cuPointerGetAttribute(attribute, region.address)))


def read_foreign(region: Region) -> NDArray[np.uint8]:
    """Copy memory that another library owns to the host, once all work on its device has ended."""
    data = np.empty(region.size, np.uint8)
    device = ok(cu.cuDeviceGet(gpu_of(region)))
    ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(device))))
    try:
        ok(cu.cuCtxSynchronize())
        ok(cu.cuMemcpyDtoH(data.ctypes.data, region.address, region.size))
    finally:
        cu.cuCtxPopCurrent()
        cu.cuDevicePrimaryCtxRelease(device)
    return data
