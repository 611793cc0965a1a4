"""Large arrays by their chunks: digests that show which have changed, and copies of only those."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.dtypes import dtype_named
from truetune.core.memory import CHUNK, Bytes, Memory, Probe, Region, Test

Chunks = NDArray[np.int64]  # their numbers, in rising order

NO_CHUNKS: Chunks = np.empty(0, np.int64)
_MOST_SHARE = 1 / 8  # of an array. If more of it changes, whole copies are simpler and cost little more
_MOST_DOWNLOADED = 1 << 16  # bytes. `digest_of` first reduces anything larger on its device


def are_few(chunks: Chunks, size: int) -> bool:
    """Return whether some chunks are a small part of an array of `size` bytes."""
    return len(chunks) * CHUNK <= _MOST_SHARE * size


def size_of(data: Bytes) -> int:
    return data.size if isinstance(data, Region) else data.nbytes


def write(memory: Memory, target: Region, data: Bytes | int) -> None:
    """Fill a region with bytes from the device or the host, or with one byte."""
    if isinstance(data, int):
        memory.fill(target, data)
    elif isinstance(data, Region):
        memory.copy(target, data)
    else:
        memory.upload(target, data)


def copy_of(memory: Memory, data: Bytes) -> Region:
    region = memory.allocate(size_of(data))
    write(memory, region, data)
    return region


def in_memory(memory: Memory, data: Bytes) -> Region:
    """Return bytes in this memory, copied only if they lie elsewhere."""
    return memory.over(data) or copy_of(memory, data)


def chunk_digests(memory: Memory, region: Region) -> Region:
    digests = memory.allocate(8 * -(-region.size // CHUNK))
    memory.digest_chunks(digests, region)
    return digests


def digest_of(memory: Memory, region: Region) -> str:
    """Return a hash of some bytes that is the same on every device. They are read where they lie."""
    size = region.size
    while region.size > _MOST_DOWNLOADED:
        region = chunk_digests(memory, region)
    return hashlib.sha256(b"%d:" % size + memory.download(region).tobytes()).hexdigest()[:32]


def differing(memory: Memory, digests: Region, others: Region) -> Chunks:
    """Return the chunks whose digests differ."""
    if not memory.scan([Probe(Test.CHANGED, dtype_named("uint64"), digests, others)])[0].count:
        return NO_CHUNKS
    return np.flatnonzero(memory.download(digests).view(np.uint64) != memory.download(others).view(np.uint64))


class Selection:
    """Some chunks of an array of `size` bytes. Copied out, they lie one after another, and take `nbytes`."""

    def __init__(self, memory: Memory, chunks: Chunks, size: int) -> None:
        self._memory, self.chunks = memory, chunks
        self._numbers = copy_of(memory, chunks.view(np.uint8))
        self.nbytes = len(chunks) * CHUNK
        if len(chunks):  # the array's last chunk may be short
            self.nbytes -= max(0, (int(chunks[-1]) + 1) * CHUNK - size)

    def gather(self, whole: Region, parts: Region | None = None) -> Region:
        parts = parts or self._memory.allocate(self.nbytes)
        if self.nbytes:
            self._memory.copy_chunks(parts, whole, self._numbers, into_whole=False)
        return parts

    def scatter(self, whole: Region, parts: Region) -> None:
        if self.nbytes:
            self._memory.copy_chunks(parts, whole, self._numbers, into_whole=True)

    def byte_in_whole(self, byte: int) -> int:
        return int(self.chunks[byte // CHUNK]) * CHUNK + byte % CHUNK

    def laid_over(self, whole: NDArray[Any], parts: NDArray[Any]) -> NDArray[Any]:
        """Write the parts into a copy of the array on the host, and return that."""
        for position, chunk in enumerate(self.chunks.tolist()):
            whole[chunk * CHUNK : (chunk + 1) * CHUNK] = parts[position * CHUNK : (position + 1) * CHUNK]
        return whole
