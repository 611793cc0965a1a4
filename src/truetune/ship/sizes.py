"""Sizes that stand for all those of a cell, when it is checked or its rules are tested."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from truetune.core.config import Config
from truetune.core.workload import Workload
from truetune.ship.axes import Input
from truetune.ship.cells import Cell, Span

_RUN = 128  # of neighbouring sizes, which meets every remainder that a rule is likely to ask for


def sizes_in(span: Span, many: bool = False) -> list[int]:
    """Return an odd size near the middle and the middle itself. With `many`, add the ends and all kinds of multiple.

    >>> sizes_in(Span(128, 256)), sizes_in(Span(2, 4))
    ([181, 192], [3])
    """
    low = min(0, (span.high or 0) - 1) if span.low is None else span.low
    high = 2 * abs(low) + _RUN if span.high is None else span.high
    middle = math.isqrt(low * high) if low > 0 else (low + high) // 2
    sizes = [middle | 1, (low + high) // 2]
    if many:
        steps = [1 << power for power in range(high.bit_length())]
        sizes += [size for step in steps for size in ((low // step + 1) * step, (high - 1) // step * step)]
        sizes += range(middle - _RUN // 2, middle + _RUN // 2)
    return [size for size in dict.fromkeys(sizes) if low < size < high]


def workloads_in(cell: Cell, inputs: Sequence[Input], like: Mapping[str, Any], many: bool) -> list[Workload]:
    """Return workloads of a cell, in the order of `sizes_in`. Their other values are those of the workload `like`."""
    sizes = {
        inputs[index]: sizes_in(bound, many) if isinstance(bound, Span) else [bound]
        for index, bound in cell.bounds.items()
        if inputs[index].kind is int
    }
    if not all(sizes.values()) or any(each.from_text for each in sizes):
        return []
    found = []
    for turn in range(max(map(len, sizes.values()))):
        values = dict(like)
        for input, own in sizes.items():
            size, old = own[turn % len(own)], values[input.parameter]
            if input.element is not None:
                values[input.parameter] = type(old)((*old[: input.element], size, *old[input.element + 1 :]))
            else:
                values[input.parameter] = size
        found.append(Workload(Config(values)))
    return found
