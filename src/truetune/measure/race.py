"""Who is timed how often, in what order, and who is out."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from random import Random
from typing import Generic, TypeVar

from truetune.core.traits import Counts
from truetune.stats.samples import center, noise

K = TypeVar("K")

_FAR_BEHIND = 2  # a candidate whose check was this many times slower than the best starts with one sample
_LEEWAY_AT_A_GLANCE = 0.15  # one sample rules out only those that are this much further behind
_FEWEST_FOR_NOISE = 4  # differences between neighbouring samples


class Stage(Enum):
    """A kind of round. Its value is the seconds that a slow candidate's samples may take, and the fewest it gets."""

    GLANCE = 0.0, 1
    FIRST = 0.01, 1
    SECOND = 0.04, 3
    FINAL = 0.15, 5
    RUN_OFF = 0.03, 1
    CONFIRM = 0.3, 9

    def depth(self, counts: Counts, seconds: float) -> int:
        """Return how many samples a candidate of this speed gets."""
        if self is Stage.GLANCE:
            return 1
        most = 3 * counts.final if self is Stage.RUN_OFF else getattr(counts, self.name.lower())
        allowed_s, fewest = self.value
        return int(min(most, max(fewest, allowed_s / max(seconds, 1e-9))))


class Race(Generic[K]):
    """Rounds of growing length, from which clear losers drop out. It launches nothing itself.

    It ends when one candidate is left, when the standard error of a time is below `precision` (a share), or when no
    stage would give more samples. An `anchor` is timed in every round, however slow, so that the others can be scored
    against it. `known_noise` serves until there are samples enough. `leeway` keeps in those up to that share behind.
    """

    def __init__(
        self,
        candidates: Iterable[K],
        stages: Sequence[Stage],
        counts: Counts,
        tick: float,
        precision: float,
        *,
        anchor: K | None = None,
        known_noise: float = 0.0,
        leeway: float = 0.0,
    ) -> None:
        self._stages, self._counts, self.tick, self._precision = list(stages), counts, tick, precision
        self._anchor, self._known_noise, self._leeway = anchor, known_noise, leeway
        self.running = list(dict.fromkeys([*candidates, *([] if anchor is None else [anchor])]))  # empty once it ends
        self.samples: dict[K, list[float]] = {key: [] for key in self.running}

    def plan(self, seconds: Callable[[K], float], best_s: float = math.inf) -> dict[K, int]:
        """Return how many samples each candidate gets in the next round, given rough times."""
        stage, hopeless_s = self._stages[0], _FAR_BEHIND * best_s + 1e-4

        def count(key: K) -> int:
            is_far_behind = stage is Stage.FIRST and key is not self._anchor and seconds(key) > hopeless_s
            return 1 if is_far_behind else stage.depth(self._counts, seconds(key))

        return {key: count(key) for key in self.running}

    def record(self, round: Mapping[K, Sequence[float]], best_s: float = math.inf) -> None:
        """Take a round's samples, in which a candidate that failed is missing. `best_s` is a time from outside."""
        for key, samples in round.items():
            self.samples[key] += samples
        timed = {key: self.samples[key] for key in round}
        best = min([best_s, *map(center, timed.values())])
        seen = noise(timed.values()) if sum(len(each) - 1 for each in timed.values()) >= _FEWEST_FOR_NOISE else None
        spread = max(seen or 0.0, self._known_noise)
        ended = self._stages.pop(0)
        leeway = max(self._leeway, _LEEWAY_AT_A_GLANCE if ended is Stage.GLANCE else 0.0)
        close = [key for key in timed if not clearly_slower(timed[key], best * (1 + leeway), spread, self.tick)]
        won = len(close) == 1 and len(self.samples) > 1 and not self._leeway
        precise = seen is not None and all(spread < self._precision * math.sqrt(len(timed[key])) for key in close)
        self._stages = [
            stage
            for stage in self._stages
            if any(stage.depth(self._counts, center(timed[key])) > len(round[key]) for key in close)
        ]
        goes_on = self._stages and not (won or precise)
        self.running = [key for key in timed if key in close or key is self._anchor] if goes_on else []

    def run(self, measure: Callable[[list[K]], Sequence[float]]) -> dict[K, list[float]]:
        """Run it to its end, and return all samples. `measure` gives the seconds of each launch in an order."""
        random = Random(0)
        while self.running:
            order = interleave(self.plan(lambda key: center(self.samples[key] or [0.0])), random)
            self.record(grouped(order, measure(order)))
        return self.samples


def interleave(counts: Mapping[K, int], random: Random) -> list[K]:
    """Return an order of launches in shuffled passes, so that drift falls on all candidates alike."""
    passes = max(counts.values())
    order: list[K] = []
    for index in range(passes):
        # A candidate with fewer samples than there are passes has them spread evenly.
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
    """Return the share by which a few samples may read slow, for a candidate that is really the best."""
    return 0.03 + 3 * noise + 4 * tick / seconds


def clearly_slower(samples: Sequence[float], best: float, noise: float, tick: float) -> bool:
    """Return whether even a candidate's fastest sample is too slow. Noise only ever adds time.

    >>> clearly_slower([1.5, 1.6, 1.5], 1.0, 0.01, 0.0), clearly_slower([1.5, 1.02, 1.5], 1.0, 0.01, 0.0)
    (True, False)
    """
    return min(samples) > best * (1 + margin(noise, tick, best))
