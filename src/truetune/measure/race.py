"""Who is timed how often, in what order, and who is out."""

from collections.abc import Iterable, Mapping, Sequence
from random import Random
from typing import TypeVar

K = TypeVar("K")

HEAT, SECOND, FINAL, PROOF = range(4)
_SECONDS = (0.01, 0.04, 0.15, 0.3)  # a slow variant gets fewer samples, to stay near this much in each stage
_FEWEST = (1, 3, 5, 9)


def depth(stage: int, depths: Sequence[int], seconds: float) -> int:
    """Return how many samples a variant of this speed gets in a stage."""
    return min(depths[stage], max(_FEWEST[stage], int(_SECONDS[stage] / max(seconds, 1e-9))))


def interleave(counts: Mapping[K, int], random: Random) -> list[K]:
    """Return an order of launches in shuffled passes, so that drift falls on all variants alike."""
    passes = max(counts.values())
    order: list[K] = []
    for index in range(passes):
        present = [key for key, count in counts.items() if index * count % passes < count]
        order += random.sample(present, len(present))
    return order


def grouped(order: Iterable[K], samples: Iterable[float]) -> dict[K, list[float]]:
    """Return a round's samples by whose they are, each in the order taken.

    >>> grouped("aba", [1.0, 2.0, 3.0])
    {'a': [1.0, 3.0], 'b': [2.0]}
    """
    found: dict[K, list[float]] = {}
    for key, seconds in zip(order, samples, strict=True):
        found.setdefault(key, []).append(seconds)
    return found


def margin(noise: float, tick: float, seconds: float) -> float:
    """Return the share by which a few samples may read slow, for a variant that is really the best."""
    return 0.03 + 3 * noise + 4 * tick / seconds


def clearly_slower(samples: Sequence[float], best: float, noise: float, tick: float) -> bool:
    """Return whether even a variant's fastest sample is too slow. Noise only ever adds time.

    >>> clearly_slower([1.5, 1.6, 1.5], 1.0, 0.01, 0.0), clearly_slower([1.5, 1.02, 1.5], 1.0, 0.01, 0.0)
    (True, False)
    """
    return min(samples) > best * (1 + margin(noise, tick, best))
