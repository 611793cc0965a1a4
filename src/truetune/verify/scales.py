"""Measuring the scale of each output element: the size of the terms that were summed to make it.

Rounding errors grow with those terms, however much they cancel. So the float inputs are each jiggled by a small share,
the kernel runs again, and an element's move divided by that share is its scale. The kernel under test is what runs, so
no reference is needed. But a wrong term moves too, and an exponential by many times its own size. So there is a bound
on the error that any scale excuses. It can be raised for an output that is mostly cancellation, and a kernel that needs
this must then be right on jiggled inputs too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.memory import Change, Limit, Probe, Region, Test
from truetune.verify.buffer import POISON, Buffer
from truetune.verify.changes import Input, changeable_floats, jiggle_for
from truetune.verify.limits import guessed_scale, magnitude
from truetune.verify.samples import sample_of
from truetune.verify.values import decode

JIGGLES = 4  # in a trial, one alone gave false alarms
# By chance, so few can all be small for some element, or all fall on the flat side of a kink such as a ReLU's. So the
# scales are measured with more if only a few elements are off: two and this share, by at most so many times the limit.
MORE_JIGGLES, _MOST_BY_CHANCE, _FURTHEST_BY_CHANCE = 24, 1e-4, 64
_FLOOR = 0.25  # of a typical value. It allows for terms that no input moves, such as the 1 in 1 + erf(x)
_MOST_OF_RMS = 2.0**-8  # the bound on the error that a scale excuses
_CANCELLING = 64  # where the typical move is over so many times the rms, float32's tolerance reaches that bound
_MOST_OF_CHANGE = 2.0**-4  # the raised bound, as a share of what a jiggle typically changes


def measure_scales(
    inputs: Sequence[Input], outputs: Sequence[Buffer], run: Callable[[Callable[[], None]], None], turns: int
) -> None:
    """Set each output's `scale`. `run(change)` prepares the arrays, calls `change`, and launches the kernel."""
    # A type without a fraction holds only powers of two, which no jiggle moves.
    jiggled = changeable_floats([each for each in inputs if each.buffer.dtype.fraction])
    moves, changes = _moves(jiggled, outputs, run, turns) if jiggled else ({}, {})
    sizes = [size for each in jiggled if (size := magnitude(each.sample))]
    for buffer in outputs:
        squares = buffer.finite_squares()
        rms, right = math.sqrt(squares.value / max(squares.count, 1)), _written_sample(buffer)
        if not jiggled:
            buffer.scale = Limit(atol=min(rms, guessed_scale(right) or rms) if rms < math.inf else guessed_scale(right))
            continue
        typical = magnitude(sample_of(buffer.memory, moves[buffer], buffer.dtype.wide))
        floor = _FLOOR * min([magnitude(right) or math.inf, *sizes])
        if buffer.is_judged_by_its_largest:
            from_zero = Probe(Test.BEYOND, buffer.dtype, buffer.expected[0], limit=Limit(atol=1.0))
            floor = buffer.memory.scan([from_zero])[0].value
        floor = floor if floor < math.inf else 0.0
        buffer.scale = Limit(0.0, floor, moves[buffer], typical, rms, highest=_MOST_OF_RMS * rms)
        # The least of the changes, since a wrong exponential that a jiggle lowers changes by no more than its error.
        least_change = min(filter(None, changes[buffer]), default=0.0)
        buffer.raised_bound = _MOST_OF_CHANGE * least_change if typical > _CANCELLING * rms else 0.0


def may_be_off_by_chance(buffer: Buffer) -> bool:
    """Return whether the elements that are off after a second pass could be those with too small a measured scale."""
    if not buffer.scale.moves:
        return False
    (off,) = buffer.memory.scan([buffer.error_probe(buffer.data, buffer.expected[1], buffer.left_out(buffer.data, 1))])
    return 0 < off.count <= 2 + _MOST_BY_CHANCE * buffer.size / buffer.dtype.size and off.value <= _FURTHEST_BY_CHANCE


def bytes_for_scales(outputs: Sequence[Buffer]) -> int:
    """Return the memory that `measure_scales` takes, if it has inputs to jiggle."""
    return sum(each.size + each.size // each.dtype.size * each.dtype.wide.size for each in outputs)


def _moves(
    inputs: Sequence[Input], outputs: Sequence[Buffer], run: Callable[[Callable[[], None]], None], turns: int
) -> tuple[dict[Buffer, Region], dict[Buffer, list[float]]]:
    """Return the root mean square of each element's moves, for a jiggle of 1, and the median change in each turn."""
    memory = outputs[0].memory
    jiggle = jiggle_for([*outputs, *(each.buffer for each in inputs)])
    moves = {each: memory.allocate(each.size // each.dtype.size * each.dtype.wide.size) for each in outputs}
    run(lambda: None)
    for buffer, region in moves.items():
        memory.copy(buffer.earlier, buffer.data)
        memory.fill(region, 0)
    before = {each: sample_of(memory, each.earlier, each.dtype).astype(np.float64) for each in outputs}
    changes: dict[Buffer, list[float]] = {each: [] for each in outputs}
    for turn in range(turns):

        def change(turn: int = turn) -> None:
            for index, each in enumerate(inputs):
                each.buffer.vary(Change(jiggle=jiggle, low=each.low, high=each.high, seed=1 + turn + turns * index))

        run(change)
        for buffer, region in moves.items():
            memory.add_moves(region, buffer.data, buffer.earlier, buffer.dtype, 1 / (jiggle * math.sqrt(turns)))
            with np.errstate(all="ignore"):
                changes[buffer].append(magnitude(sample_of(memory, buffer.data, buffer.dtype) - before[buffer]))
    return moves, changes


def _written_sample(buffer: Buffer) -> NDArray[Any]:
    """Return a sample of the right values, without the elements that were left as they were."""
    right, before = sample_of(buffer.memory, buffer.expected[0], buffer.dtype), buffer.before(0)
    if buffer.unwritten == "in expected":
        before = POISON[1]
    elif not buffer.spec.partial:
        return right
    if isinstance(before, Region):
        old = sample_of(buffer.memory, before, buffer.dtype)
    else:  # poison, which some floats of one byte read as a number
        old = decode(np.full(buffer.dtype.size, before, np.uint8), buffer.dtype)
    return right[right != old]  # type: ignore[no-any-return]
