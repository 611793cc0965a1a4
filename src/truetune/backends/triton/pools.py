"""A large tensor of which a kernel changes little, such as a cache of keys and values.

The kernel runs on one whole copy. The checker keeps several copies of an output, so it sees only the changed chunks.
"""

from dataclasses import replace
from typing import Any

import torch

from truetune.capture.call import Span
from truetune.core.arguments import Layout, Role
from truetune.core.dtypes import dtype_named
from truetune.core.memory import Memory, Operand, Probe, Region, Test
from truetune.core.timer import Step
from truetune.devices.torch.memory import as_tensor
from truetune.verify.buffer import GUARD, Spec

LEAST_POOL_BYTES = 64 << 20
_CHUNK, _SLAB = 2048, 1 << 14  # bytes in a chunk, and chunks that are compared at once
_MOST_SHARE = 1 / 32  # of the chunks; if more change, the tensor is checked whole


def _chunks(region: Region) -> Any:
    return as_tensor(region.part(0, region.size // _CHUNK * _CHUNK)).view(torch.int64).view(-1, _CHUNK // 8)


class Pool:
    """The checker's array holds the changed chunks in order, and then the bytes after the last whole chunk."""

    def __init__(self, span: Span, memory: Memory) -> None:
        self._live, self._memory = span.live, memory
        self.whole = memory.allocate(span.live.size + 3 * GUARD).part(GUARD + span.live.address % 256, span.live.size)
        self._changed = torch.zeros(1, dtype=torch.int64, device=self.whole.owner.device)
        self._tail, self._is_read = span.live.size % _CHUNK, False

    def narrowed(self, spec: Spec) -> Spec:
        """Return how the changed chunks are checked, given how the whole would be."""
        if spec.role is Role.IN_OUT and not self._is_read:
            self._memory.copy(self.whole, self._live)
        self._is_read, old = spec.role is Role.IN_OUT, spec.layout
        initial = self._memory.allocate(len(self._changed) * _CHUNK + self._tail)
        self.gather(initial, self._live)
        layout = Layout(old.dtype, old.itemsize, (initial.size // old.itemsize,), (1,), 0)
        return replace(spec, layout=layout, initial=initial, misalignment=0, shown=f"{spec.shown}'s written parts")

    def gather(self, parts: Region, whole: Region | None = None) -> None:
        whole = whole or self.whole
        torch.index_select(_chunks(whole), 0, self._changed, out=_chunks(parts))
        self._memory.copy(self._end(parts), self._end(whole))

    def scatter(self, parts: Region) -> None:
        _chunks(self.whole).index_copy_(0, self._changed, _chunks(parts))
        self._memory.copy(self._end(self.whole), self._end(parts))

    def _end(self, region: Region) -> Region:
        return region.part(region.size - self._tail, self._tail)

    def survey(self, launch: Step) -> bool | None:
        """Find the chunks that a launch changes. Return whether any is new, or None if they are too many."""
        known = len(self._changed)
        starts: list[Operand] = (
            [self._live] if self._is_read else [0xFF, 0x40]
        )  # a write may leave one of two as it was
        for before in starts:
            if isinstance(before, int):
                self._memory.fill(self.whole, before)
            launch()
            (tally,) = self._memory.scan([Probe(Test.CHANGED, dtype_named("uint8"), self.whole, before)])
            if tally.count > _MOST_SHARE * self.whole.size:
                return None
            self._changed = torch.cat([self._changed, self._differing(before)]).unique()
            if len(self._changed) * _CHUNK > _MOST_SHARE * self.whole.size:
                return None
        return len(self._changed) > known

    def _differing(self, before: Operand) -> Any:
        slabs = _chunks(self.whole).split(_SLAB)
        if isinstance(before, Region):
            old = _chunks(before).split(_SLAB)
        else:
            old = [int.from_bytes(bytes([before]) * 8, signed=True)] * len(slabs)
        return torch.cat([(now != then).any(1) for now, then in zip(slabs, old, strict=True)]).nonzero().flatten()
