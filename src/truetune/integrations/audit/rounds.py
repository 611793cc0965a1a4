"""How an audit samples: every candidate briefly, then at length all that are not far behind."""

from collections.abc import Callable, Iterable, Sequence
from random import Random
from typing import TypeVar

from truetune.core.traits import Counts
from truetune.measure import race
from truetune.stats.samples import center

K = TypeVar("K")

_FAR_BEHIND = 1.3


def retime(
    candidates: Iterable[K], measure: Callable[[list[K]], Sequence[float]], depths: Sequence[int] = Counts()
) -> dict[K, float]:
    """Return each candidate's seconds. `measure` gives those of one launch of each entry of an order."""
    random = Random(0)

    def timed(keys: Sequence[K], count: int) -> dict[K, float]:
        order = race.interleave(dict.fromkeys(keys, count), random)
        samples = race.grouped(order, measure(order))
        return {key: center(samples[key]) for key in keys}

    if not (everyone := list(candidates)):
        return {}
    brief = timed(everyone, depths[race.HEAT])
    best = min(brief.values())
    close = [key for key in everyone if brief[key] < _FAR_BEHIND * best]
    return brief | timed(close, race.depth(race.PROOF, depths, best))
