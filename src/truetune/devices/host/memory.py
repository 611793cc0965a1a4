"""The CPU's memory."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.memory import Operand, Probe, Region, Tally, Test
from truetune.verify.values import decode

_FENCE = 1 << 24  # address space that faults on any access, so that a wild write cannot reach other data
_CHUNK = 1 << 16  # elements at a time, so that the temporaries stay in cache


def bytes_of(region: Region) -> NDArray[np.uint8]:
    """Return a view of host memory."""
    if not region.size:
        return np.empty(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_char * region.size).from_address(region.address)), np.uint8)


class HostMemory:
    def allocate(self, size: int) -> Region:
        pages = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
        block = mmap.mmap(-1, pages + 2 * _FENCE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = ctypes.addressof(ctypes.c_char.from_buffer(block))
        for fence in (start, start + _FENCE + pages):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(_FENCE), 0)
        return Region(start + _FENCE, size, block)

    def fill(self, region: Region, byte: int) -> None:
        ctypes.memset(region.address, byte, region.size)

    def copy(self, target: Region, source: Region) -> None:
        ctypes.memmove(target.address, source.address, target.size)

    def upload(self, target: Region, data: NDArray[Any]) -> None:
        bytes_of(target)[:] = data

    def download(self, region: Region) -> NDArray[Any]:
        return bytes_of(region).copy()

    def scan(self, probes: Sequence[Probe]) -> list[Tally]:
        with np.errstate(all="ignore"):
            return [_scan(probe) for probe in probes]


def _scan(probe: Probe) -> Tally:
    count, first, value = 0, 0, 0.0
    operands = [_bits(operand, probe) for operand in (probe.region, probe.other, *(probe.same or ()))]
    for start in range(0, len(operands[0]), _CHUNK):
        region, other, *pair = (operand[start : start + _CHUNK] for operand in operands)
        hits, found = _test(probe, region, other, pair[0] == pair[1] if pair else None)
        if (more := int(np.count_nonzero(hits))) and not count:
            first = start + int(np.argmax(hits))
        count += more
        value = value + found if probe.test is Test.SQUARES else max(value, found)
    return Tally(count, first, value)


def _bits(operand: Operand, probe: Probe) -> NDArray[Any]:
    unsigned = f"u{probe.dtype.size}"
    if isinstance(operand, Region):
        return bytes_of(operand).view(unsigned)
    element = np.full(probe.dtype.size, operand, np.uint8).view(unsigned)
    return np.broadcast_to(element, probe.region.size // probe.dtype.size)


def _test(probe: Probe, bits: NDArray[Any], other: NDArray[Any], same: Any) -> tuple[NDArray[np.bool_], float]:
    if probe.test is Test.KEPT:
        return (bits == other) & same, 0.0
    if probe.test is Test.SQUARES:
        values = decode(bits, probe.dtype).astype(np.float64)
        counted = np.isfinite(values) if same is None else np.isfinite(values) & ~same
        return counted, float(np.square(values[counted]).sum())
    differs = bits != other if same is None else (bits != other) & ~same
    if probe.test is Test.CHANGED or not differs.any():
        return differs, 0.0
    if probe.dtype.kind != "f" and not (probe.rtol or probe.atol):
        return differs, math.inf
    precision: Any = np.float32 if probe.dtype.kind == "f" and probe.dtype.size <= 4 else np.float64
    got, want = (decode(side, probe.dtype).astype(precision, copy=False) for side in (bits, other))
    share = np.abs(got - want) / (probe.rtol * np.abs(want) + probe.atol)
    if np.isnan(share).any():
        equal = (got == want) | (np.isnan(got) & np.isnan(want))
        share = np.where(equal, 0, np.where(np.isnan(share), np.inf, share))
    share = share if same is None else np.where(differs, share, 0)
    return share > 1, float(share.max())
