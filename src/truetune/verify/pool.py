"""A large array of which launches change little or nothing, such as weights or a cache of keys and values."""

from collections.abc import Callable

from truetune.core.memory import Memory, Region
from truetune.verify.chunks import NO_CHUNKS, Chunks, Selection, chunk_digests, differing


class Pool:
    """It exists once, and holds its first values between launches. Digests show where it no longer does.

    Of the chunks that launches are known to write, it keeps the first values. For the rest it needs `source`.
    """

    def __init__(self, memory: Memory, whole: Region, source: Callable[[], None] | None) -> None:
        """`source` writes all the first values again, if they are to be had elsewhere."""
        self._memory, self.whole, self.source = memory, whole, source
        self._digests = chunk_digests(memory, whole)
        self._latest = memory.allocate(self._digests.size)
        self.keep(NO_CHUNKS)

    def keep(self, chunks: Chunks) -> None:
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
        """Return the other chunks that have changed."""
        self.restore()
        self._memory.digest_chunks(self._latest, self.whole)
        return differing(self._memory, self._latest, self._digests)
