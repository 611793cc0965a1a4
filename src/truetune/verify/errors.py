"""Measuring an output's errors: its worst one, their root mean square, and their bias."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from truetune.core.dtypes import DTYPES
from truetune.core.memory import Operand, Probe, Region, Sums
from truetune.verify import findings
from truetune.verify.buffer import Buffer

MOST_BIAS = DTYPES["bfloat16"].epsilon  # one constant that is rounded to bfloat16 causes half of this
_LARGEST_SHARE = 1e30  # stands for an infinite error in the search for the worst element
_STANDARD_ERRORS = 6  # a bias within so many of these may be chance
# A candidate may have this many times the baseline's errors. In a trial of 19 rewrites, right ones had up to 1.0 times.
_TIMES_THE_BASELINE = 2
_FEW_ELEMENTS = 4  # among n elements that factor grows by this over sqrt(n), since small samples' errors vary more
_FAR_CLOSER = 1000  # times less error than the baseline has, which no bias of a real output allows
_MOST_BASELINE_RMS = 0.15  # a larger error is more than rounding, even to eight bits, and so is no yardstick


class Bias(NamedTuple):
    value: float
    noise: float  # how far chance alone could take it


@dataclass(frozen=True)
class Measured:
    """An output's errors. `unit` is its tolerance, which turns shares of the allowed error into relative errors."""

    probe: Probe
    unit: float
    share: float  # the worst error over what the tolerance allows
    sums: Sums
    worst_at: str = ""

    @property
    def worst(self) -> float:
        return self.share * self.unit

    @property
    def rms(self) -> float:
        return self.unit * math.sqrt(self.sums.squared_errors / max(self.sums.count, 1))

    @property
    def gain(self) -> Bias:
        """The slope of the values against the right ones, less one."""
        sums = self.sums
        if not sums.squared_values:
            return Bias(0.0, 0.0)
        slope = sums.errors_times_values / sums.squared_values
        scatter = math.sqrt(max(sums.squared_errors - slope * sums.errors_times_values, 0.0))
        return Bias(slope, self._noise(scatter / (self.unit * sums.squared_values)))

    @property
    def offset(self) -> Bias:
        """The mean error, with its sign."""
        count = max(self.sums.count, 1)
        mean = self.sums.errors / count
        scatter = math.sqrt(max(self.sums.squared_errors - mean * self.sums.errors, 0.0))
        return Bias(self.unit * mean, self._noise(self.unit * scatter / count))

    def _noise(self, standard_error: float) -> float:
        """Return how large a bias chance could cause. Among few elements, each may also be rounded the other way."""
        return _STANDARD_ERRORS * standard_error + self.probe.dtype.epsilon / math.sqrt(max(self.sums.count, 1))


def measure(buffer: Buffer, got: Region, want: Region, skip: tuple[Region, Operand] | None) -> Measured:
    probe, memory, worst_at = buffer.error_probe(got, want, skip), buffer.memory, ""
    if share := memory.scan([probe])[0].value:
        # A scan reports the first element beyond its limit, so a limit just under the worst error finds that element.
        just_under = 0.999 * min(share, _LARGEST_SHARE)
        limit = probe.limit._replace(rtol=probe.limit.rtol * just_under, atol=probe.limit.atol * just_under)
        worst_at = findings.place(buffer, memory.scan([probe._replace(limit=limit)])[0])
    unit = buffer.rtol or buffer.atol
    return Measured(probe, unit, share, memory.sum_errors(probe) if unit else Sums(), worst_at)


def bias_of(buffer: Buffer, got: Region, want: Region, skip: tuple[Region, Operand] | None) -> Measured:
    """Measure all but the worst error, which is known to be within the tolerance."""
    probe = buffer.error_probe(got, want, skip)
    return Measured(probe, buffer.rtol, 1.0, buffer.memory.sum_errors(probe))


def can_hide_bias(buffer: Buffer) -> bool:
    """Return whether an output has a default tolerance so wide that a bias over all of it could pass."""
    is_default = buffer.dtype.kind == "f" and not buffer.spec.tolerance and not buffer.dtype.is_coarse
    return is_default and buffer.rtol > MOST_BIAS


def bias_limit(buffer: Buffer) -> float:
    return max(MOST_BIAS, buffer.drift)


def is_biased(buffer: Buffer, ours: Measured, baseline: Measured | None = None) -> bool:
    """Return whether an output is off as a whole. A bias passes if it is near zero, the baseline's own, or between."""
    pairs = (ours.gain, baseline and baseline.gain), (ours.offset, baseline and baseline.offset)
    for bias, theirs in pairs:
        low, high = sorted((0.0, theirs.value if theirs else 0.0))
        if max(low - bias.value, bias.value - high) > bias_limit(buffer) + bias.noise:
            return True
    return False


@dataclass(frozen=True)
class Yardstick:
    """The most exact values that can be had for an output, and the baseline's errors against them."""

    exact: Region
    against: str  # what messages call them
    baseline: Measured
    is_rounding: bool  # the baseline's errors are known to come from its rounding, and from no fault
    is_lenient: bool = False  # for a derived case, which may be so ill-conditioned that rounding spoils the baseline

    @property
    def factor(self) -> float:
        """How many times the baseline's errors a candidate may have. Zero if those errors may be more than rounding."""
        own = self.baseline
        if not (self.is_rounding and math.isfinite(own.worst) and (self.is_lenient or own.rms <= _MOST_BASELINE_RMS)):
            return 0.0
        return _TIMES_THE_BASELINE * (1 + _FEW_ELEMENTS / math.sqrt(max(own.sums.count, 1)))

    def is_matched_by(self, ours: Measured) -> bool:
        return ours.worst <= self.factor * self.baseline.worst and ours.rms <= self.factor * self.baseline.rms

    def passes(self, buffer: Buffer, ours: Measured) -> bool:
        is_close = ours.share <= 1 or self.is_matched_by(ours)
        # Where the exact answer is zero, even a wider type gives noise, beside which true zeros look biased.
        is_far_closer = self.is_rounding and _FAR_CLOSER * ours.worst < self.baseline.worst < math.inf
        has_bias = not is_far_closer and is_biased(buffer, ours, self.baseline if self.factor else None)
        return is_close and (self.is_lenient or not has_bias)
