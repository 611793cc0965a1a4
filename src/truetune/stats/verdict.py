"""Is one variant really faster than another, and by how much?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from truetune.stats.samples import center
from truetune.stats.score import Mean, score

Samples = Mapping[str, Sequence[float]]  # by workload, in the order taken


@dataclass(frozen=True)
class Gain:
    """A ratio of scores, with an interval that allows for noise and for one tick either way."""

    value: float
    low: float
    high: float

    def is_unproved(self, least: float) -> bool:
        """Return whether it exceeds `least` while its interval does not, so that more samples may yet prove it."""
        return self.low <= least < self.value


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return an interval for the median that assumes no distribution: 99% from 15 values up, else 95%.

    Fewer than six values cannot reach 95%, and give their whole range.

    >>> median_interval(range(1, 10))
    (2, 8)
    """
    count, ordered = len(values), sorted(values)
    one_in = 200 if count >= 15 else 40  # how seldom the median may lie beyond one end
    skipped, tail = 0, 1 + count  # `tail` of the 2**count outcomes would miss, were one more value skipped
    while tail * one_in <= 2**count:
        skipped += 1
        tail += math.comb(count, skipped + 1)
    return ordered[skipped], ordered[count - 1 - skipped]


def gain(
    of: Samples, over: Samples, base: Mapping[str, float], weights: Mapping[str, float], tick: float, mean: Mean = score
) -> Gain:
    """Compare two variants that were timed in the same rounds, pass by pass, so that drift cancels.

    `base` holds the baseline's times, which turn times into speedups. `mean` joins those of the workloads.
    """
    passes = min(len(samples) for side in (of, over) for samples in side.values())

    def ratios(extra_of: float, extra_over: float) -> list[float]:
        sides = (
            pass_scores(side, base, weights, passes, extra, mean)
            for side, extra in ((of, extra_of), (over, extra_over))
        )
        return [a / b for a, b in zip(*sides, strict=True)]

    return Gain(median(ratios(0, 0)), median_interval(ratios(tick, 0))[0], median_interval(ratios(0, tick))[1])


def pass_scores(
    samples: Samples,
    base: Mapping[str, float],
    weights: Mapping[str, float],
    passes: int,
    extra_s: float = 0.0,
    mean: Mean = score,
) -> list[float]:
    """Return a candidate's score in each pass, as if every launch had taken `extra_s` longer."""
    speedups = {name: [base[name] / (time + extra_s) for time in blocks(samples[name], passes)] for name in samples}
    return [mean({name: each[index] for name, each in speedups.items()}, weights) for index in range(passes)]


def blocks(samples: Sequence[float], count: int) -> list[float]:
    """Return the center of each of `count` runs of neighbouring samples."""
    size = len(samples)
    return [center(samples[index * size // count : (index + 1) * size // count]) for index in range(count)]
