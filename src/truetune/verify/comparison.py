"""Comparing outputs with their right values: by tolerance, field by field, or by the user's own function."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from truetune.core.accuracy import Accuracy
from truetune.core.arguments import Role
from truetune.core.dtypes import dtype_named, is_known
from truetune.core.errors import InputError
from truetune.core.memory import Limit, Memory, Operand, Probe, Region, Tally, Test
from truetune.verify import findings, records
from truetune.verify.accuracy import accuracy_of, explained
from truetune.verify.buffer import Buffer
from truetune.verify.errors import bias_of, can_hide_bias, is_biased, measure
from truetune.verify.quantized import are_rounded_otherwise
from truetune.verify.spec import SharedView
from truetune.verify.ties import tie_in_input, tie_in_output
from truetune.verify.tolerance import further_names, objection
from truetune.verify.values import as_array
from truetune.verify.yardsticks import Yardsticks

Difference = tuple[Buffer, str]  # an output, and what is wrong with it
_Pair = tuple[Buffer, Region, Region]  # an output, the values found, and the right ones

_MOST_UNEQUAL_INTEGERS = 1e-3  # the share of an integer output that may differ in a lenient comparison
_MOST_SEARCHED_FOR_TIES = 1 << 28  # bytes of an input, which is read on the host for that
_MOST_ONE_STEP_OFF = 0.02  # the share of an output of coarse floats that may be one step off
# This share of the elements may have a scale of up to so many times the ceiling. A right mixture of experts in bfloat16
# had one such element in four million.
_MOST_CANCELLED, _TIMES_THE_CEILING = 1e-5, 2


class JointComparison(ABC):
    """Takes the place of the user's function, but judges all the outputs at once and where they lie."""

    @abstractmethod
    def __call__(self, buffers: Sequence[Buffer], pairs: Sequence[_Pair]) -> Difference | None: ...


class Comparison:
    """Finds the first wrong output. A `lenient` comparison is for derived inputs, which the user never saw.

    It lets a few integers differ, as rounding can tip a float over a threshold. It asks the user's function only about
    outputs that are outside the tolerance, since that function may count on the size of the user's own inputs.
    """

    def __init__(
        self, memory: Memory, buffers: Sequence[Buffer], compare: Callable[..., Any] | None, lenient: bool
    ) -> None:
        self._memory, self._buffers, self._compare, self._lenient = memory, buffers, compare, lenient
        self.is_users = compare is not None and not lenient  # the user's function alone decides
        self.worst = 0.0  # the greatest error that passed, as a share of its limit
        self.pass_ = 0  # whose poison the outputs started from
        self.yardsticks = Yardsticks()
        self.is_swapped = False  # as in `yardsticks.BaselineRuns`

    def first_difference(self, pairs: Sequence[_Pair]) -> Difference | None:
        if self.is_users and isinstance(self._compare, JointComparison):
            return self._compare(self._buffers, pairs)
        if self.is_users:
            for pair in pairs:
                if said := self._objection(*pair, pairs):
                    return pair[0], said
            return None
        probes = [self._probe(*pair) for pair in pairs]
        for pair, tally in zip(pairs, self._memory.scan(probes), strict=True):
            if said := self._integer_views_differ(*pair):
                return pair[0], said
            said = self._beyond(*pair, tally, pairs) if tally.count else self._bias(*pair, tally)
            if said and not (self._is_as_accurate(*pair) or self._is_the_other_answer(*pair, pairs)):
                return pair[0], said
            if not (said or tally.count):
                self.worst = max(self.worst, tally.value)
        return None

    def _probe(self, buffer: Buffer, got: Region, want: Region) -> Probe:
        return buffer.error_probe(got, want, buffer.left_out(got, self.pass_))

    def _integer_views_differ(self, buffer: Buffer, got: Region, want: Region) -> str | None:
        """Say how the indices in a storage of floats differ. Read as floats, they are so small that any would pass."""
        if not buffer.spec.mixed or buffer.dtype.kind != "f" or buffer.pool or self._lenient:
            return None
        for view in _index_views(buffer.spec.views):
            dtype, span = dtype_named(view.layout.dtype), view.span
            ours, theirs = got.part(span.start, len(span)), want.part(span.start, len(span))
            if ours.address % dtype.size or theirs.address % dtype.size:  # a GPU cannot read these
                continue
            (tally,) = self._memory.scan([Probe(Test.CHANGED, dtype, ours, theirs)])
            if tally.count:
                return findings.view_difference(view, tally)
        return None

    def _beyond(self, buffer: Buffer, got: Region, want: Region, tally: Tally, pairs: Sequence[_Pair]) -> str | None:
        """Say what is wrong with an output that has elements outside its tolerance, if anything is."""
        if self._compare:
            return self._objection(buffer, got, want, pairs)
        if buffer.layout.record is not None:
            return self._field_difference(buffer, got, want)
        if self._are_one_step_off(buffer, tally.count, got, want) or self._are_few_integers(buffer, tally.count):
            return None
        if are_rounded_otherwise(buffer, self._probe(buffer, got, want), tally.count, self._buffers):
            return None
        if self._are_rare_cancellations(buffer, tally.count, got, want):
            return self._bias(buffer, got, want, tally)
        if buffer.splits_same_total(want, self.pass_) or self._are_tied(buffer, got, want, pairs):
            return None
        return findings.difference(buffer, tally, got, want)

    def _bias(self, buffer: Buffer, got: Region, want: Region, tally: Tally) -> str | None:
        """Say how an output within its tolerance is off as a whole. Derived cases and second passes skip this."""
        if self._lenient or self.pass_ or not (tally.value and want is buffer.expected[0] and can_hide_bias(buffer)):
            return None
        errors = bias_of(buffer, got, want, self._skipped(buffer, got))
        return findings.biased(buffer, errors.gain.value, errors.offset.value) if is_biased(buffer, errors) else None

    def _is_as_accurate(self, buffer: Buffer, got: Region, want: Region) -> bool:
        """Return whether an output that missed its tolerance is about as close to the exact one as the baseline."""
        yardstick = self.yardsticks.floats.get(buffer)
        if not (yardstick and any(want is each for each in buffer.expected)):
            return False
        errors = measure(buffer, self._candidates_side(buffer, got), yardstick.exact, self._skipped(buffer, got))
        passes = yardstick.passes(buffer, errors)
        if passes:
            self.worst = max(self.worst, errors.worst / max(buffer.rtol, yardstick.factor * yardstick.baseline.worst))
        return passes

    def _is_the_other_answer(self, buffer: Buffer, got: Region, want: Region, pairs: Sequence[_Pair]) -> bool:
        """Return whether an integer output that differs from `want` is what the baseline gives in another precision."""
        other = self.yardsticks.integers.get(buffer)
        if not (other and any(want is each for each in buffer.expected)):
            return False
        ours = self._candidates_side(buffer, got)
        (tally,) = self._memory.scan([self._probe(buffer, ours, other)])
        return not (tally.count and self._beyond(buffer, ours, other, tally, pairs))

    def _candidates_side(self, buffer: Buffer, got: Region) -> Region:
        """Return whichever of the two sides is the candidate's."""
        return buffer.expected[self.pass_] if self.is_swapped and buffer.spec.expected is None else got

    def _skipped(self, buffer: Buffer, got: Region) -> tuple[Region, Operand] | None:
        """Return a pair that is equal where no right launch writes. Those elements would dilute the errors."""
        return buffer.left_out(got, self.pass_) or buffer.untouched(self.pass_)

    def accuracy(self, buffer: Buffer, got: Region, against: str, is_refused: bool) -> tuple[Accuracy, str]:
        """Return an output's accuracy, and the same in sentences."""
        yardstick = self.yardsticks.floats.get(buffer)
        if yardstick:
            errors = measure(buffer, self._candidates_side(buffer, got), yardstick.exact, self._skipped(buffer, got))
        else:
            errors = measure(buffer, got, buffer.expected[self.pass_], self._skipped(buffer, got))
        found = accuracy_of(buffer, errors, yardstick, against, is_refused)
        return found, explained(buffer, errors, found)

    def _are_tied(self, buffer: Buffer, got: Region, want: Region, pairs: Sequence[_Pair]) -> bool:
        """Return whether an integer output looks like indices that differ only among equal values."""
        if buffer.dtype.kind not in "iu" or buffer.spec.tolerance or buffer.pool:
            return False
        count = buffer.size // buffer.dtype.size
        scores = [
            each
            for each in self._buffers
            if each.role is Role.IN and is_known(each.layout.dtype) and each.dtype.kind != "b"
            if count <= math.prod(each.layout.shape) and each.spec.size <= _MOST_SEARCHED_FOR_TIES
        ]
        alike = [pair for pair in pairs if pair[0].dtype.kind == "f" and pair[0].layout.shape == buffer.layout.shape]
        if not (scores or alike):
            return False
        ours, theirs = (as_array(buffer.download(side), buffer.layout) for side in (got, want))
        least, most = min(ours.min(), theirs.min()), max(ours.max(), theirs.max())
        scores = [each for each in scores if least >= 0 and most < math.prod(each.layout.shape)]
        if tie_in_input(ours, theirs, [self._first_values(each) for each in scores]):
            return True
        picked = [as_array(each.download(right), each.layout) for each, _, right in alike]
        if tie_in_output(ours, theirs, picked):
            return True
        # On larger inputs a softmax underflows, so every choice after the best ties at a weight of zero.
        weighted = (int(((ours != theirs) & (weights != 0)).sum()) for weights in picked)
        return self._lenient and any(self._are_few_integers(buffer, each) for each in weighted)

    def _first_values(self, buffer: Buffer) -> NDArray[Any]:
        return as_array(self._memory.download(buffer.first_values), buffer.layout)

    def _are_few_integers(self, buffer: Buffer, count: int) -> bool:
        are_few = count * buffer.dtype.size <= _MOST_UNEQUAL_INTEGERS * buffer.size
        return self._lenient and buffer.dtype.kind != "f" and are_few

    def _are_one_step_off(self, buffer: Buffer, count: int, got: Region, want: Region) -> bool:
        """Return whether only a few coarse floats differ, such as MX scales, each as if rounded the other way."""
        dtype = buffer.dtype
        if not dtype.is_coarse or buffer.spec.tolerance or count > _MOST_ONE_STEP_OFF * buffer.finite_squares().count:
            return False
        step = Limit(dtype.epsilon, dtype.smallest)
        both_ways = [buffer.error_probe(*sides)._replace(limit=step) for sides in ((got, want), (want, got))]
        return not any(tally.count for tally in self._memory.scan(both_ways))

    def _are_rare_cancellations(self, buffer: Buffer, count: int, got: Region, want: Region) -> bool:
        """Return whether very few elements are off, each by the rounding of unusually large terms that cancel.

        The ceiling on scales is that of a typical element, and among millions some have far larger terms.
        """
        probe = self._probe(buffer, got, want)
        if buffer.spec.tolerance or not probe.limit.moves or probe.limit.uncapped == 1:  # the ceiling limits nothing
            return False
        if count > _MOST_CANCELLED * buffer.finite_squares().count:
            return False
        raised = probe.limit._replace(ceiling=_TIMES_THE_CEILING * probe.limit.ceiling)
        return not self._memory.scan([probe._replace(limit=raised)])[0].count

    def _field_difference(self, buffer: Buffer, got: Region, want: Region) -> str:
        sides = buffer.download(got), buffer.download(want)
        for field, seen, right, share in records.errors(buffer.layout.record, *sides, buffer.spec.tolerance):
            if (share > 1).any():
                return findings.field_difference(buffer, field, seen, right, share > 1)
            self.worst = max(self.worst, float(share.max()))
        return ""

    def _objection(self, buffer: Buffer, got: Region, want: Region, pairs: Sequence[_Pair]) -> str | None:
        assert self._compare is not None
        if isinstance(self._compare, JointComparison):
            found = self._compare(self._buffers, pairs)
            return found[1] if found else None
        actual, expected = (as_array(buffer.download(side), buffer.layout) for side in (got, want))
        others = self._named_by_compare(buffer, pairs)
        try:
            return objection(functools.partial(self._compare, **others), actual, expected, buffer.name)
        except InputError:
            if not self._lenient:
                raise
            return f"compare raised an error for {buffer.name}."

    def _named_by_compare(self, judged: Buffer, pairs: Sequence[_Pair]) -> dict[str, Any]:
        """Return what the user's function names after its first two parameters. Inputs have their first values."""
        assert self._compare is not None
        sides = {each: (each.expected[0], each.expected[0]) for each in self._buffers if each.role.is_output}
        sides |= {buffer: (got, want) for buffer, got, want in pairs}

        def output(buffer: Buffer, side: int) -> NDArray[Any]:
            return as_array(buffer.download(sides[buffer][side]), buffer.layout)

        known: dict[str, Callable[[], Any]] = {
            "name": lambda: judged.name,
            "outputs": lambda: {each.name: output(each, 0) for each in sides},
            "expected_outputs": lambda: {each.name: output(each, 1) for each in sides},
        }
        known |= {each.name: functools.partial(output, each, 0) for each in sides}
        for each in self._buffers:
            if each.role.is_input:
                known[each.name] = functools.partial(self._first_values, each)
                known |= {view.name: functools.partial(self._view, each, view) for view in each.spec.views}
        return {name: known[name]() for name in further_names(self._compare, known)}

    def _view(self, buffer: Buffer, view: SharedView) -> NDArray[Any]:
        return as_array(self._memory.download(buffer.first_values.part(view.start, view.layout.nbytes)), view.layout)


def _index_views(views: Sequence[SharedView]) -> Iterator[SharedView]:
    """Yield the views whose bytes are surely all integers. One of single bytes may hold rounded floats."""
    floats = [view.span for view in views if dtype_named(view.layout.dtype).kind == "f"]
    for view in views:
        dtype, span = dtype_named(view.layout.dtype), view.span
        has_gaps = len(span) != math.prod(view.layout.shape) * dtype.size
        overlaps_floats = any(other.start < span.stop and span.start < other.stop for other in floats)
        if dtype.kind != "f" and dtype.size > 1 and not (has_gaps or overlaps_floats):
            yield view
