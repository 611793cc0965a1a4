"""How an audit samples: every candidate briefly, then at length all that are not far behind."""

from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import TypeVar

from truetune.model.backend import Traits
from truetune.stats import race
from truetune.stats.samples import center

K = TypeVar("K")

_FAR_BEHIND = 1.3


def retime(
    candidates: Iterable[K], measure: Callable[[list[K]], Sequence[float]], depths: Sequence[int] = Traits.depths
) -> dict[K, float]:
    """Return each candidate's seconds. `measure` gives those of one launch of each entry of an order."""
    times: dict[K, float] = {}
    counts, random = dict.fromkeys(candidates, depths[race.HEAT]), Random(0)
    for _ in range(2 * bool(counts)):
        order, samples = race.interleave(counts, random), {key: list[float]() for key in counts}
        for key, seconds in zip(order, measure(order), strict=True):
            samples[key].append(seconds)
        times |= {key: center(each) for key, each in samples.items()}
        best = min(times.values())
        counts = {key: race.depth(race.PROOF, depths, best) for key in times if times[key] < _FAR_BEHIND * best}
    return times
