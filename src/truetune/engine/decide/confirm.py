"""A fresh measurement of the pick against the baseline, since the winner of a race was also lucky."""

from collections.abc import Sequence
from typing import NamedTuple

from truetune.core.traits import Sampling
from truetune.engine.explore.standings import Standings
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.measure.race import Stage
from truetune.stats.samples import center
from truetune.stats.verdict import Gain, blocks, gain

_BRIEF_S = 2e-5  # below this, a launch that starts a microsecond late can hide a large gain
_AT_EACH_PLACE = 4, 8, 8  # for each attempt: samples of a brief launch, enough that a late one does not count


class Confirmation(NamedTuple):
    gain: Gain
    times: dict[str, float]  # by workload
    base_times: dict[str, float]
    gains: dict[str, Gain]  # by workload, with `both_ways`


async def confirm(
    engine: Engine,
    worker: DeviceWorker,
    standings: Standings,
    sampling: Sampling,
    pick: Candidate,
    base: Candidate,
    workloads: Sequence[str],
    both_ways: bool = False,
) -> Confirmation | None:
    """Return None if either fails. It measures more while a gain, or with `both_ways` a loss, is likely but unproved.

    Where code and data lie in memory can change a time by several percent, and more samples at one place do not average
    that out. So the samples of each place count as one observation.
    """
    board, least, pair = standings.board, 1 + sampling.resolution, (pick, base)
    scale = board.times[base.variant], standings.weights, standings.baseline.tick
    seen: dict[Candidate, dict[str, list[float]]] = {each: {name: [] for name in workloads} for each in pair}
    for at_each_place in _AT_EACH_PLACE:
        seconds = {name: max(engine.seconds(each, name) for each in pair) for name in workloads}
        depths = {name: Stage.CONFIRM.depth(sampling.counts, seconds[name]) for name in workloads}
        if sampling.placements > 1 and sum(seconds.values()) < _BRIEF_S:
            depths = dict.fromkeys(workloads, at_each_place * sampling.placements)
        times = await engine.measure(
            worker, {name: dict.fromkeys(pair, depths[name]) for name in workloads}, base, True
        )
        if len(times) < len(pair):
            return None
        for candidate, by_workload in times.items():
            for name, samples in by_workload.items():
                places = min(sampling.placements, len(samples))
                seen[candidate][name] += blocks(samples, places) if places > 1 else samples
        found = gain(seen[pick], seen[base], *scale)
        if not (found.is_unproved(least) or (both_ways and found.value < 1 / least <= found.high)):
            break
    ours, theirs = ({name: center(each) for name, each in seen[side].items()} for side in pair)
    each_alone = workloads if both_ways else ()
    gains = {name: gain({name: seen[pick][name]}, {name: seen[base][name]}, *scale) for name in each_alone}
    return Confirmation(found, ours, theirs, gains)
