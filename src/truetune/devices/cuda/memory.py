"""A GPU's memory, for the checker."""

import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.memory import Operand, Probe, Region, Tally
from truetune.devices.cuda.context import Gpu
from truetune.devices.cuda.driver import cu, ok
from truetune.devices.cuda.launch import KernelLaunch

# These mirror the structures in kernels.cu.
_PROBE = struct.Struct("<8Q Q 2d Q 5i 4x")
_TALLY = struct.Struct("<2Q d")
_PROBES = 24
_THREADS = 512


class _Allocation:
    def __init__(self, size: int) -> None:
        self.address = int(ok(cu.cuMemAlloc(max(size, 1))))
        weakref.finalize(self, cu.cuMemFree, self.address)


def allocate_from_driver(size: int) -> Region:
    allocation = _Allocation(size)
    return Region(allocation.address, size, allocation)


class DeviceMemory:
    def __init__(self, gpu: Gpu, stream: Any, allocate: Callable[[int], Region] = allocate_from_driver) -> None:
        self._gpu, self._stream, self._allocate = gpu, stream, allocate
        self._tallies = allocate(_PROBES * _TALLY.size)

    def allocate(self, size: int) -> Region:
        return self._allocate(size)

    def fill(self, region: Region, byte: int) -> None:
        if region.size:
            ok(cu.cuMemsetD8Async(region.address, byte, region.size, self._stream))

    def copy(self, target: Region, source: Region) -> None:
        if target.size:
            ok(cu.cuMemcpyDtoDAsync(target.address, source.address, target.size, self._stream))

    def upload(self, target: Region, data: NDArray[Any]) -> None:
        if target.size:
            ok(cu.cuMemcpyHtoDAsync(target.address, data.ctypes.data, target.size, self._stream))
            ok(cu.cuStreamSynchronize(self._stream))

    def download(self, region: Region) -> NDArray[Any]:
        data = np.empty(region.size, np.uint8)
        if region.size:
            ok(cu.cuMemcpyDtoHAsync(data.ctypes.data, region.address, region.size, self._stream))
            ok(cu.cuStreamSynchronize(self._stream))
        return data

    def scan(self, probes: Sequence[Probe]) -> list[Tally]:
        return [
            tally for start in range(0, len(probes), _PROBES) for tally in self._scan(probes[start : start + _PROBES])
        ]

    def _scan(self, probes: Sequence[Probe]) -> list[Tally]:
        packed = b"".join(_pack(probe, self._tallies.address + i * _TALLY.size) for i, probe in enumerate(probes))
        longest = max(probe.region.size // probe.dtype.size for probe in probes)
        grid = min(longest // _THREADS + 1, 4 * self._gpu.sms), len(probes), 1
        self.fill(self._tallies, 0)
        arguments = [packed.ljust(_PROBES * _PROBE.size, b"\0")]
        KernelLaunch(self._gpu.kernels["scan"], arguments, self._stream, grid, (_THREADS, 1, 1))()
        found = _TALLY.iter_unpack(self.download(self._tallies.part(0, len(probes) * _TALLY.size)).data)
        return [Tally(count, 2**64 - 1 - rest if count else 0, value) for count, rest, value in found]


def _pack(probe: Probe, tally: int) -> bytes:
    dtype = probe.dtype
    ones = 0x0101010101010101 >> (64 - 8 * dtype.size)
    operands: tuple[Operand, ...] = (probe.region, probe.other, *(probe.same or (0, 0)))
    words = [
        word for each in operands for word in ((each.address, 0) if isinstance(each, Region) else (0, each * ones))
    ]
    limits = probe.region.size // dtype.size, probe.rtol, probe.atol
    return _PROBE.pack(
        *words, *limits, tally, probe.test, bool(probe.same), dtype.size, ord(dtype.kind), dtype.fraction
    )


def read_foreign(region: Region) -> NDArray[np.uint8]:
    """Copy memory that another library owns to the host, once all work on its device has ended."""
    data = np.empty(region.size, np.uint8)
    index = ok(cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, region.address))
    device = ok(cu.cuDeviceGet(index))
    ok(cu.cuCtxPushCurrent(ok(cu.cuDevicePrimaryCtxRetain(device))))
    try:
        ok(cu.cuCtxSynchronize())
        ok(cu.cuMemcpyDtoH(data.ctypes.data, region.address, region.size))
    finally:
        cu.cuCtxPopCurrent()
        cu.cuDevicePrimaryCtxRelease(device)
    return data
