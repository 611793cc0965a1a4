"""A large array of which launches change little or nothing, such as weights or a cache of keys and values."""

from collections.abc import Callable

from truetune.core.memory import Memory, Region
from truetune.verify.chunks import NO_CHUNKS, Chunks, Selection, chunk_digests, differing


class Pool:
    """The only copy of the array on the device. Between launches it holds its first values, as digests can confirm.

    The first values of the chunks that launches are known to write are kept apart. Any other chunk can be put back only
    through `source`.
    """

    def __init__(self, memory: Memory, whole: Region, source: Callable[[], None] | None) -> None:
        """`source` writes all the first values again, if they are to be had elsewhere."""
        self._memory, self.whole, self.source = memory, whole, source
        self._digests = chunk_digests(memory, whole)
        self._latest = memory.allocate(self._digests.size)
        self.keep(NO_CHUNKS)

    def keep(self, chunks: Chunks) -> None:
        """Take these as the chunks that launches write, and copy their first values."""
        self.written = Selection(self._memory, chunks, self.whole.size)
        self.initial = self.written.gather(self.whole)

    def fill(self, byte: int) -> None:
        """Take one byte, repeated, as the first values."""
        self._memory.fill(self.whole, byte)
        self._memory.fill(self.initial, byte)
        self._memory.digest_chunks(self._digests, self.whole)

    def restore(self) -> None:
        """Put back the chunks that launches are known to write."""
        self.written.scatter(self.whole, self.initial)

    def strays(self) -> Chunks:
        """Restore the chunks that launches are known to write, and return any others that have changed."""
        self.restore()
        self._memory.digest_chunks(self._latest, self.whole)
        return differing(self._memory, self._latest, self._digests)
