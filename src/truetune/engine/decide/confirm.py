"""A fresh measurement of a winner beside the baseline, since the winner of a race was also lucky."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from truetune.engine.session.candidate import Candidate
from truetune.stats.samples import center
from truetune.stats.score import Mean, geometric_mean, score
from truetune.stats.verdict import Gain, Samples

_ATTEMPTS = 3


class Metric(Protocol):
    """What a launch costs: seconds or joules."""

    resolution: float  # a gain below this share is no gain

    async def observe(
        self, pick: Candidate, base: Candidate, workloads: Sequence[str], attempt: int
    ) -> Mapping[Candidate, Samples]:
        """Return independent observations of the two, taken in turns. One that fails is left out."""

    def gain(self, of: Samples, over: Samples, mean: Mean = score) -> Gain: ...


class Confirmation(NamedTuple):
    """`gain` is the one to report. A win also needs `geometric` to show it. The costs and `gains` are by workload."""

    gain: Gain
    geometric: Gain
    costs: dict[str, float]
    base_costs: dict[str, float]
    gains: dict[str, Gain]


async def confirm(
    metric: Metric, pick: Candidate, base: Candidate, workloads: Sequence[str], both_ways: bool = False
) -> Confirmation | None:
    """Measure a pick beside the baseline. Return None if either fails.

    More is measured while a gain is likely but unproved. With `both_ways` that holds for a loss too, and the gain is
    the geometric mean, since by the score each of the two can beat the other.
    """
    least = 1 + metric.resolution
    ours, theirs = ({label: list[float]() for label in workloads} for _ in range(2))
    for attempt in range(_ATTEMPTS):
        observed = await metric.observe(pick, base, workloads, attempt)
        if len(observed) < 2:
            return None
        for label in workloads:
            ours[label] += observed[pick][label]
            theirs[label] += observed[base][label]
        geometric = metric.gain(ours, theirs, geometric_mean)
        found = geometric if both_ways else metric.gain(ours, theirs)
        is_unproved_gain = found.is_unproved(least) or geometric.is_unproved(least)
        is_unproved_loss = found.value < 1 / least <= found.high
        if not (is_unproved_gain or (both_ways and is_unproved_loss)):
            break
    return Confirmation(
        found,
        geometric,
        {label: center(ours[label]) for label in workloads},
        {label: center(theirs[label]) for label in workloads},
        {label: metric.gain({label: ours[label]}, {label: theirs[label]}) for label in workloads},
    )
