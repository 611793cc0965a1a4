"""Samples of the sizes in a cell or a range, on which configs are checked and rules are tested."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from truetune.core.config import Config
from truetune.core.workload import Workload
from truetune.ship.axes import DispatchInput
from truetune.ship.cells import Cell, SizeSpan

_RUN = 128  # this many consecutive sizes include every remainder that a rule is likely to ask for
_SMALL_FACTORS = 3**3 * 5**2 * 7  # the smaller a size's common divisor with this, the fewer tiles divide the size
_FEWEST_WHOLE = 8  # on an axis of floats, a narrower range is not taken for one of whole numbers


def sizes_in(span: SizeSpan) -> list[int]:
    """Return an odd size near the middle, the middle itself, the ends, and all kinds of multiple.

    >>> sizes_in(SizeSpan(128, 256))[:4], sizes_in(SizeSpan(2, 4))
    ([181, 192, 129, 255], [3])
    """
    low = min(0, (span.high or 0) - 1) if span.low is None else span.low
    high = 2 * abs(low) + _RUN if span.high is None else span.high
    middle = math.isqrt(low * high) if low > 0 else (low + high) // 2
    sizes = [middle | 1, (low + high) // 2]
    steps = [1 << power for power in range(high.bit_length())]
    sizes += [size for step in steps for size in ((low // step + 1) * step, (high - 1) // step * step)]
    sizes += range(middle - _RUN // 2, middle + _RUN // 2)
    return [size for size in dict.fromkeys(sizes) if low < size < high]


def is_nearest(tuned: int, size: int, span: SizeSpan) -> bool:
    """Return whether a server that runs a table's nearest entry gives a size to this end of a span."""
    return all(abs(size - tuned) <= abs(size - end) for end in span if end is not None)


def awkward_between(low: float, high: float, step: int = 1) -> list[float]:
    """Return multiples of `step` strictly between two sizes, those with the fewest small factors first.

    Round ones follow, so that a rule such as `n % TILE == 0` leaves some.

    >>> awkward_between(128, 256)[:3], awkward_between(128, 256, step=16)[:3], awkward_between(0.0, 0.5)
    ([181, 179, 187], [176, 208, 144], [0.215])
    """
    if isinstance(high, float) and high - low < _FEWEST_WHOLE:
        return [low + 0.43 * (high - low)]
    first, last = math.floor(low / step) + 1, math.ceil(high / step) - 1
    middle = math.isqrt((first - 1) * (last + 1)) if first > 1 else (first + last) // 2
    units = [odd << power for odd in (1, 3, 5) for power in range(last.bit_length())]
    counts = {(middle // unit + offset) * unit for unit in units for offset in range(-3, 4)}
    counts.update(range(middle - _RUN // 2, middle + _RUN // 2))

    def roundness(count: int) -> tuple[int, ...]:  # `count & -count` is the largest power of two that divides it
        return count & -count, math.gcd(count, _SMALL_FACTORS), abs(count - middle), count

    return [count * step for count in sorted(counts, key=roundness) if first <= count <= last and count]


def smallest_below(high: float, step: int) -> list[float]:
    """Return positive multiples of `step` below a size, smallest first: all of the first few, and then round ones."""
    counts = {*range(1, _RUN), *(odd << power for odd in (1, 3, 5) for power in range(int(high).bit_length()))}
    return [count * step for count in sorted(counts) if count * step < high]


def size_of(workload: Workload, input: DispatchInput) -> Any:
    value = workload.values[input.parameter]
    return input.kind(value if input.element is None else value[input.element])


def resized(workload: Workload, sizes: Mapping[DispatchInput, Any]) -> Workload:
    """Return a workload with other sizes, each in the form in which the job gave its own."""
    values = dict(workload.values)
    for input, size in sizes.items():
        old = values[input.parameter]
        was_text = isinstance(old if input.element is None else old[input.element], str)
        new = str(size) if was_text else input.kind(size)
        if input.element is not None:
            make = getattr(old, "_make", type(old))  # a named tuple has its own way
            new = make((*old[: input.element], new, *old[input.element + 1 :]))
        values[input.parameter] = new
    return Workload(Config(values))


def workloads_in(cell: Cell, inputs: Sequence[DispatchInput], like: Workload) -> list[Workload]:
    """Return workloads of a cell, in the order of `sizes_in`. Their other values are those of the workload `like`."""
    sizes = {
        inputs[index]: sizes_in(bound) if isinstance(bound, SizeSpan) else [bound]
        for index, bound in cell.bounds.items()
        if inputs[index].kind is int
    }
    if not all(sizes.values()) or any(each.is_exponent for each in sizes):
        return []
    turns = range(max(map(len, sizes.values())))
    return [resized(like, {input: own[turn % len(own)] for input, own in sizes.items()}) for turn in turns]
