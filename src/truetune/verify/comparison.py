"""Comparing outputs with their right values: by tolerance, field by field, or by the user's own function."""

from collections.abc import Callable, Sequence
from typing import Any

from truetune.core.errors import InputError
from truetune.core.memory import Limit, Memory, Region
from truetune.verify import findings, records
from truetune.verify.buffer import Buffer
from truetune.verify.tolerance import objection
from truetune.verify.values import as_array

Difference = tuple[Buffer, str]  # an output, and what is wrong with it
_Pair = tuple[Buffer, Region, Region]  # an output, the values found, and the right ones

_FLIPPED = 1e-3  # the share of an integer output that may differ in a lenient comparison
_TIPPED = 0.02  # the share of an output of coarse floats that may be one step off


class Comparison:
    """A `lenient` one is for inputs that the user never saw.

    It lets a few integers differ, as rounding can tip a float over a threshold. It asks the user's function only about
    outputs that are outside the tolerance, since that function may count on the size of the user's own inputs.
    """

    def __init__(self, memory: Memory, compare: Callable[[Any, Any], Any] | None, lenient: bool) -> None:
        self._memory, self._compare, self._lenient = memory, compare, lenient
        self.is_users = compare is not None and not lenient
        self.worst = 0.0  # the greatest error that passed, as a share of its limit
        self.pass_ = 0  # whose poison the outputs started from

    def first_difference(self, pairs: Sequence[_Pair]) -> Difference | None:
        if self.is_users:
            return next(((pair[0], said) for pair in pairs if (said := self._objection(*pair))), None)
        tallies = self._memory.scan([buffer.error_probe(got, want) for buffer, got, want in pairs])
        for (buffer, got, want), tally in zip(pairs, tallies, strict=True):
            if not tally.count:
                self.worst = max(self.worst, tally.value)
            elif self._compare:
                if said := self._objection(buffer, got, want):
                    return buffer, said
            elif buffer.layout.record is not None:
                if said := self._field_difference(buffer, got, want):
                    return buffer, said
            elif self._are_tipped(buffer, tally.count, got, want):
                continue
            elif not (self._are_few(buffer, tally.count) or buffer.splits_same_total(want, self.pass_)):
                return buffer, findings.difference(buffer, tally, got, want)
        return None

    def _are_few(self, buffer: Buffer, count: int) -> bool:
        return self._lenient and buffer.dtype.kind != "f" and count * buffer.dtype.size <= _FLIPPED * buffer.size

    def _are_tipped(self, buffer: Buffer, count: int, got: Region, want: Region) -> bool:
        """Return whether coarse floats, such as MX scales, differ only as a few that were rounded the other way do."""
        dtype = buffer.dtype
        if not dtype.is_coarse or buffer.spec.tolerance or count > _TIPPED * buffer.finite_squares().count:
            return False
        step = Limit(dtype.epsilon, dtype.smallest)
        both_ways = [buffer.error_probe(*sides)._replace(limit=step) for sides in ((got, want), (want, got))]
        return not any(tally.count for tally in self._memory.scan(both_ways))

    def _field_difference(self, buffer: Buffer, got: Region, want: Region) -> str:
        sides = buffer.download(got), buffer.download(want)
        for field, seen, right, share in records.errors(buffer.layout.record, *sides, buffer.spec.tolerance):
            if (share > 1).any():
                return findings.field_difference(buffer, field, seen, right, share > 1)
            self.worst = max(self.worst, float(share.max()))
        return ""

    def _objection(self, buffer: Buffer, got: Region, want: Region) -> str | None:
        assert self._compare is not None
        actual, expected = (as_array(buffer.download(side), buffer.layout) for side in (got, want))
        try:
            return objection(self._compare, actual, expected, buffer.name)
        except InputError:
            if not self._lenient:
                raise
            return f"compare raised an error for {buffer.name}."
