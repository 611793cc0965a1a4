"""What a set of timer readings says."""

import itertools
from collections.abc import Iterable, Sequence
from statistics import median

_FLOAT32_SLACK = 1 + 2**-22  # GPU event times arrive rounded to float32
_SHORTEST = 1e-12  # a reading of zero must not divide


def center(samples: Sequence[float]) -> float:
    """Return the mean of the middle half: as robust as a median, but finer than the timer's step.

    >>> center([1.0, 2.0, 90.0]), center([4.0, 4.0, 4.0, 4.0, 5.0, 5.0, 5.0, 90.0])
    (2.0, 4.5)
    """
    count = len(samples)
    if count == 1:  # these two sizes are the commonest, and `analyze` may read a million rounds
        value = samples[0]
    elif count == 3:
        value = sorted(samples)[1]
    else:
        cut = (count + 1) // 4
        value = sum(sorted(samples)[cut : count - cut]) / (count - 2 * cut)
    return _SHORTEST if value < _SHORTEST else value


def noise(groups: Iterable[Sequence[float]]) -> float | None:
    """Return a sample's typical relative deviation, from groups of samples of one variant each."""
    steps = [abs(a - b) / max(a, b, _SHORTEST) for group in groups for a, b in itertools.pairwise(group)]
    return median(steps) if len(steps) >= 2 else None  # close to one standard deviation, for a normal spread


def timer_step(readings: Iterable[float]) -> float:
    """Return the step of a timer from short readings of varied length.

    >>> round(timer_step([1.312e-6, 1.344e-6, 1.344e-6, 1.44e-6]) * 1e9)
    32
    """
    distinct = sorted({0.0, *readings})
    gaps = [high - low for low, high in itertools.pairwise(distinct) if high > low * (1 + 2**-18)]
    return min(gaps, default=0.0)


def regret(pick: float, best: float, tick: float) -> float:
    """Return how many times slower `pick` is than `best`, forgiving one timer tick.

    All three share a unit. Equal kernels can read a tick apart, so that gap scores 1.0.

    >>> regret(6.0, 5.0, tick=1.0), regret(9.0, 5.0, tick=1.0)
    (1.0, 1.5)
    """
    forgiven = best + tick
    return 1.0 if pick <= forgiven * _FLOAT32_SLACK else pick / forgiven
