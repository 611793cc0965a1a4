"""How an audit samples: every candidate briefly, then at length all that are not far behind."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from truetune.core.traits import Counts
from truetune.measure.race import Race, Stage
from truetune.stats.samples import center

K = TypeVar("K")

_LEEWAY = 0.25  # a pick that is this far behind must still be timed well, to give its regret


def retime(
    candidates: Iterable[K], measure: Callable[[list[K]], Sequence[float]], counts: Counts | None = None
) -> dict[K, float]:
    """Return each candidate's seconds. `measure` gives those of one launch of each entry of an order."""
    race = Race(candidates, [Stage.FIRST, Stage.CONFIRM], counts or Counts(), tick=0.0, precision=0.0, leeway=_LEEWAY)
    return {key: center(samples) for key, samples in race.run(measure).items()}
