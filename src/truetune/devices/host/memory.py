"""The CPU's memory."""

import ctypes
import functools
import itertools
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.dtypes import DType
from truetune.core.memory import CHUNK, LARGE, Bytes, Change, Operand, Probe, Region, Sums, Tally, Test
from truetune.devices.host.cpu import available_bytes
from truetune.verify.limits import allowed, error_shares
from truetune.verify.values import decode, encode
from truetune.workers.alarm import is_killable

_LEAST_FENCE, _MOST_FENCE = 1 << 20, 1 << 24  # address space that faults, so that a wild write reaches no other data
_ALIGNMENT = 64  # of an array at the end of its memory: the widest vector
# Elements at a time. With twice as many, glibc maps each temporary afresh, and OpenBLAS starts threads for a product.
_BATCH = 1 << 13


def bytes_of(region: Region) -> NDArray[np.uint8]:
    """Return a view of host memory."""
    if not region.size:
        return np.empty(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_char * region.size).from_address(region.address)), np.uint8)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _fenced(size: int, fence: int) -> Region:
    """Return whole pages with unmapped memory on both sides."""
    pages = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        block = mmap.mmap(-1, pages + 2 * fence, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError:
        raise MemoryError from None
    start = ctypes.addressof(ctypes.c_char.from_buffer(block))
    for address in (start, start + fence + pages):
        _libc().mprotect(ctypes.c_void_p(address), ctypes.c_size_t(fence), 0)
    return Region(start + fence, pages, block)


_starts = itertools.count(0, 1280)  # where large arrays start within a page; each offset is a multiple of 256


def host_bytes(size: int) -> NDArray[np.uint8]:
    """Return new bytes. A kernel can run on large ones in place: they are fenced and aligned.

    Each large array starts at another offset in its page, so that arrays do not compete for the same cache sets.
    """
    if size < LARGE:
        return np.empty(size, np.uint8)
    start = next(_starts) % 4096
    return np.frombuffer(_fenced(start + size, _MOST_FENCE).owner, np.uint8, size, _MOST_FENCE + start)


def probe_moved(probe: Probe, move: Callable[[Region], Region]) -> Probe:
    """Return a probe with each of its regions replaced by `move(region)`, such as a copy on the host."""

    def moved(operand: Any) -> Any:
        return move(operand) if isinstance(operand, Region) else operand

    same = probe.same and (moved(probe.same[0]), moved(probe.same[1]))
    limit = probe.limit._replace(moves=moved(probe.limit.moves))
    return probe._replace(region=moved(probe.region), other=moved(probe.other), same=same, limit=limit)


class HostMemory:
    on_host = True

    def room(self) -> int:
        return available_bytes()

    def over(self, data: Bytes) -> Region | None:
        return data if isinstance(data, Region) else Region(data.ctypes.data, data.nbytes, data)

    def allocate(self, size: int) -> Region:
        return _fenced(size, _MOST_FENCE if size > _LEAST_FENCE else _LEAST_FENCE).part(0, size)

    def allocate_at_edge(self, size: int, at_end: bool) -> Region | None:
        if not is_killable():
            return None
        pages = _fenced(size, _MOST_FENCE)
        self.fill(pages, 0xFF)
        return pages.part((pages.size - size) // _ALIGNMENT * _ALIGNMENT if at_end else 0, size)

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

    def sum_errors(self, probe: Probe) -> Sums:
        total = np.zeros(len(Sums._fields))
        with np.errstate(all="ignore"):
            for _, bits, other, same, moves in _batches(probe):
                got, want = (decode(side, probe.dtype).astype(np.float64) for side in (bits, other))
                limit = allowed(want, probe.limit, moves)
                errors, values = (got - want) / limit, want / limit
                counted = np.isfinite(errors) & ((got != 0) | (want != 0))
                if same is not None:
                    counted &= ~same
                errors, values = errors[counted], values[counted]
                total += len(errors), errors.sum(), errors @ errors, errors @ values, values @ values
        return Sums(*total.tolist())

    def digest_chunks(self, digests: Region, source: Region) -> None:
        sums, (rows, tail) = bytes_of(digests).view(np.uint64), _in_chunks(source)
        np.einsum("ij,j->i", rows.view(np.uint32), _multipliers(), out=sums[: len(rows)])
        if tail.size:
            padded = np.zeros(CHUNK, np.uint8)
            padded[: tail.size] = tail
            sums[-1] = padded.view(np.uint32) @ _multipliers()

    def copy_chunks(self, parts: Region, whole: Region, chunks: Region, into_whole: bool) -> None:
        (part_rows, part_tail), (rows, tail) = _in_chunks(parts), _in_chunks(whole)
        numbers, tail = bytes_of(chunks).view(np.int64)[: len(part_rows)], tail[: part_tail.size]
        if into_whole:
            rows[numbers], tail[:] = part_rows, part_tail
        else:
            part_rows[:], part_tail[:] = rows[numbers], tail

    def rewrite(self, target: Region, source: Region, dtype: DType, change: Change) -> None:
        written, bits = _view(target, dtype), _view(source, dtype)
        for start in range(0, len(written), _BATCH):
            end = min(start + _BATCH, len(written))
            if change.step == 1:
                batch = bits[start:end]
            else:
                batch = bits[np.arange(start, end, dtype=np.int64) * change.step % len(bits)]
            written[start:end] = _changed(batch, start, dtype, change)

    def add_moves(self, moves: Region, got: Region, before: Region, dtype: DType, weight: float) -> None:
        total, sides = bytes_of(moves).view(dtype.wide.name), (_view(got, dtype), _view(before, dtype))
        with np.errstate(all="ignore"):
            for start in range(0, len(total), _BATCH):
                now, then = (decode(side[start : start + _BATCH], dtype).astype(total.dtype) for side in sides)
                part = total[start : start + _BATCH]
                grown = np.hypot(part, weight * (now - then))
                np.copyto(part, grown, where=np.isfinite(grown))


def _in_chunks(region: Region) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the whole chunks as rows, and the bytes after them."""
    data, end = bytes_of(region), region.size - region.size % CHUNK
    return data[:end].reshape(-1, CHUNK), data[end:]


@functools.cache
def _multipliers() -> NDArray[np.uint64]:
    return _mixed(np.arange(1, CHUNK // 4 + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    mixed: NDArray[np.uint64] = numbers * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    return mixed


def _changed(bits: NDArray[Any], first: int, dtype: DType, change: Change) -> NDArray[Any]:
    """Return the bits of some elements after a change. `first` is the index of the first of them in their array."""
    if change.factor == 1 and not change.jiggle:
        return bits
    factor: Any = change.factor
    if change.jiggle:
        start = first + (change.seed << 40)
        is_up = _mixed(np.arange(start, start + len(bits), dtype=np.uint64)).view(np.int64) < 0
        factor = np.array([factor - change.jiggle, factor + change.jiggle]).take(is_up.view(np.uint8))
    with np.errstate(all="ignore"):
        old = decode(bits, dtype).astype(np.float64)
        new = change.pivot + factor * (old - change.pivot) if change.pivot else factor * old + 0.0
        if change.whole:
            new = np.rint(new)
        least, most = float(new.min()), float(new.max())
        if math.isfinite(least + most) and change.low <= least and most <= change.high:
            return encode(new, dtype)
        inside = np.isfinite(new) & (new >= np.minimum(old, change.low)) & (new <= np.maximum(old, change.high))
    return np.where(inside, encode(new, dtype), bits)


def _batches(probe: Probe) -> Iterator[tuple[int, NDArray[Any], NDArray[Any], Any, Any]]:
    """Yield the first index of some elements, the bits of both operands, where `same` holds, and the moves."""
    operands = [_bits(operand, probe) for operand in (probe.region, probe.other, *(probe.same or ()))]
    moves = bytes_of(probe.limit.moves).view(probe.dtype.wide.name) if probe.limit.moves else None
    for start in range(0, len(operands[0]), _BATCH):
        region, other, *pair = (operand[start : start + _BATCH] for operand in operands)
        same = pair[0] == pair[1] if pair else None
        yield start, region, other, same, None if moves is None else moves[start : start + _BATCH]


def _scan(probe: Probe) -> Tally:
    count, first, value = 0, 0, 0.0
    for start, *batch in _batches(probe):
        hits, found = _test(probe, *batch)
        more = int(np.count_nonzero(hits))
        if more and not count:
            first = start + int(np.argmax(hits))
        count += more
        value = value + found if probe.test is Test.SQUARES else max(value, found)
    return Tally(count, first, value)


def _view(region: Region, dtype: DType) -> NDArray[Any]:
    return bytes_of(region).view(f"u{dtype.size}")


def _bits(operand: Operand, probe: Probe) -> NDArray[Any]:
    if isinstance(operand, Region):
        return _view(operand, probe.dtype)
    element = np.full(probe.dtype.size, operand, np.uint8).view(f"u{probe.dtype.size}")
    return np.broadcast_to(element, probe.region.size // probe.dtype.size)


def _test(probe: Probe, bits: NDArray[Any], other: NDArray[Any], same: Any, moves: Any) -> tuple[NDArray[Any], float]:
    """Return which elements of a batch the probe counts, and the batch's part of the tally's value."""
    if probe.test is Test.KEPT:
        return (bits == other) & same, 0.0
    if probe.test is Test.SQUARES:
        values = decode(bits, probe.dtype).astype(np.float64)
        counted = np.isfinite(values) if same is None else np.isfinite(values) & ~same
        return counted, float(np.square(values[counted]).sum())
    differs = bits != other if same is None else (bits != other) & ~same
    if probe.test is Test.CHANGED or not differs.any():
        return differs, 0.0
    if probe.dtype.kind != "f" and not (probe.limit.rtol or probe.limit.atol):
        return differs, math.inf
    got, want = (decode(side, probe.dtype).astype(probe.dtype.wide.name, copy=False) for side in (bits, other))
    share = error_shares(got, want, probe.limit, moves)
    share = share if same is None else np.where(differs, share, 0)
    return share > 1, float(share.max())
