"""Deriving further cases from the one given, without breaking what a kernel may assume of its inputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.core.arguments import Role
from truetune.core.backend import Extra
from truetune.core.dtypes import is_known
from truetune.core.memory import Change, Probe, Test
from truetune.verify.buffer import Buffer
from truetune.verify.samples import SAMPLE, sample_of, scattering_step
from truetune.verify.values import decode

_SHRINK, _GROWTH = 0.7, 16.0  # the factors of rescaled and of larger inputs
_SCRAMBLING = 0.5  # the share by which each scrambled value grows or shrinks
_LEAST_JIGGLE, _MOST_JIGGLE = 2.0**-8, 0.25
_EPSILONS = 8  # of the coarsest type in a jiggle, which must stand out from the rounding of inputs and outputs
_MASKED = -8192.0  # so far below any score that an additive mask hides it, and finite in float16
_FEWEST_TO_JUDGE = 32  # elements; in fewer, order cannot be told from chance


class Input:
    """An array that the kernel reads, with what a sample of it shows."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.count = buffer, buffer.spec.size // buffer.dtype.size
        self.sample = sample_of(buffer.memory, buffer.first_values, buffer.dtype)
        finite = self.sample[np.isfinite(self.sample)].astype(np.float64)
        self.low, self.high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        self.is_float = buffer.dtype.kind == "f"
        lowest, largest = (buffer.dtype.lowest, buffer.dtype.largest) if self.is_float else (-math.inf, math.inf)
        least, most = buffer.spec.range or (lowest, largest)
        self.least, self.most = max(least, lowest), min(most, largest)  # what a derived case may give it
        self.is_whole = bool((finite == np.rint(finite)).all())  # it may hold indices, counts or flags

    def looks_random(self) -> bool:
        """Return whether no structure shows that a shuffle would break: an order, zeros, a symmetry or padding."""
        layout, count = self.buffer.layout, self.count
        if count < _FEWEST_TO_JUDGE or count != math.prod(layout.shape) or not np.isfinite(self.sample).all():
            return False
        if not self.is_whole and np.mean(self.sample == 0) > 0.01:
            return False
        start = self._read(0, min(count, SAMPLE))
        ranks = np.unique(start, return_inverse=True)[1].astype(np.float64)
        steps, chance = np.diff(ranks), 0.05 + 3 / math.sqrt(len(ranks))
        if not steps.any() or abs(np.sign(steps).mean()) > chance:  # constant, or mostly rising or falling
            return False
        if np.square(steps).mean() < 2 * ranks.var() * (1 - chance):  # neighbours are alike
            return False
        side = layout.shape[-1]
        is_square = len(layout.shape) > 1 and layout.shape[-2] == side > 2
        is_symmetric = is_square and all(self._read(at * side, 1)[0] == self._read(at, 1)[0] for at in (1, 2))
        return not is_symmetric

    def is_all_ones_or_zeros(self) -> bool:
        """Return whether it is only read, and holds what a norm's weight or a bias starts as."""
        buffer = self.buffer
        if not (self.is_float and buffer.role is Role.IN and self.low == self.high and self.low in (0, 1)):
            return False
        # The sample may have missed the few other values of a sparse array.
        (squares,) = buffer.memory.scan([Probe(Test.SQUARES, buffer.dtype, buffer.first_values)])
        return squares.count == self.count and squares.value == self.low * self.count

    def _read(self, first: int, count: int) -> NDArray[Any]:
        buffer, size = self.buffer, self.buffer.dtype.size
        return decode(buffer.memory.download(buffer.first_values.part(first * size, count * size)), buffer.dtype)


def inputs_among(buffers: Sequence[Buffer]) -> list[Input]:
    """Return the inputs whose elements all have one known type."""
    return [
        Input(each)
        for each in buffers
        if each.role.is_input and each.initial and each.spec.size and not each.spec.mixed and each.dtype.kind != "b"
        if is_known(each.layout.dtype)
    ]


def changeable_floats(inputs: Sequence[Input]) -> list[Input]:
    """Return the float inputs. Those of whole numbers may be indices, and count only if there are no others."""
    floats = [each for each in inputs if each.is_float and (each.low or each.high)]
    return [each for each in floats if not each.is_whole] or floats


def jiggle_for(buffers: Sequence[Buffer]) -> float:
    """Return the small share by which to move inputs, so that the move shows in all these float arrays."""
    epsilon = max((2.0**-each.dtype.fraction for each in buffers), default=0.0)
    return min(max(_EPSILONS * epsilon, _LEAST_JIGGLE), _MOST_JIGGLE)


def changes_for(extra: Extra, inputs: Sequence[Input], may_fault: bool) -> dict[Input, Change]:
    """Return how each input changes. Unless a launch `may_fault`, whatever may be an index stays as it is."""
    floats = [each for each in changeable_floats(inputs) if may_fault or not each.is_whole]
    if extra is Extra.RESCALED:
        varied = inputs if may_fault and not floats else floats
        return {each: _rescaled(each) for each in varied if each.low < each.high}
    if extra is Extra.SHUFFLED:
        chosen = [each for each in (inputs if may_fault else floats) if each.looks_random()]
        return {each: Change(scattering_step(each.count)) for each in chosen}
    if extra is Extra.SCRAMBLED:
        return {e: Change(scattering_step(e.count), jiggle=_SCRAMBLING, low=e.low, high=e.high) for e in floats}
    if extra is Extra.JIGGLED:
        jiggle = jiggle_for([each.buffer for each in floats])
        return {each: Change(jiggle=jiggle, low=each.low, high=each.high, seed=n) for n, each in enumerate(floats)}
    if extra is Extra.CONSTANTS:
        constants = [each for each in inputs if may_fault and each.least < each.most and each.is_all_ones_or_zeros()]
        # Ones become 0.5 or 0.75, and zeros -0.25 or -0.5, so a gate or its logarithm stays in its range.
        return {
            each: Change(factor=0.625, jiggle=0.125, pivot=each.low - 1, low=each.least, high=each.most, seed=index)
            for index, each in enumerate(constants)
        }
    if extra is Extra.SIGNS:
        one_signed = [each for each in floats if (each.low >= 0 or each.high <= 0) and each.least < 0 < each.most]
        return {
            each: Change(factor=0.0, jiggle=1.0, low=each.least, high=each.most, seed=index)
            for index, each in enumerate(one_signed)
        }
    return {each: Change(factor=_GROWTH, low=each.least, high=each.most) for each in floats if each.least < each.most}


def as_masks(each: Input) -> list[Change]:
    """Return the ways to make a mask of an input of ones or zeros: as flags, and for zeros also as added scores."""
    others = [0.0] if each.low else [1.0, _MASKED]
    return [Change(factor=0.5, jiggle=0.5, pivot=other, low=each.least, high=each.most) for other in others]


def _rescaled(each: Input) -> Change:
    """Shrink towards zero, or the end of the range nearest to it. That keeps the range, order, zeros and symmetry."""
    return Change(factor=_SHRINK, pivot=min(max(0.0, each.low), each.high), whole=each.is_whole)
