"""The one score: the weighted mean, over workloads, of a variant's speedup over the baseline."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping

from truetune.core.record import Baseline, Record
from truetune.core.trial import SECONDS, Round, Status, Trial, altered
from truetune.stats.samples import center

Mean = Callable[[Mapping[str, float], Mapping[str, float]], float]  # of speedups, by their weights

_HEADROOM = 1.5  # on a workload not yet run, a variant might beat the best seen there by this much


def score(speedups: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Return the weighted mean of the speedups, over the workloads that have one.

    >>> score({"small": 1.0, "large": 2.0}, {"small": 1.0, "large": 3.0, "skipped": 5.0})
    1.75
    """
    total = divisor = 0.0
    for name, weight in weights.items():
        if name in speedups:
            total += weight * speedups[name]
            divisor += weight
    return total / divisor


def geometric_mean(speedups: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Return the weighted geometric mean of the speedups. Unlike the score, it is inverted when the sides swap.

    >>> speedups, weights = {"small": 4.0, "large": 0.25}, {"small": 1.0, "large": 1.0}
    >>> score(speedups, weights), geometric_mean(speedups, weights)
    (2.125, 1.0)
    """
    if len(speedups) == 1:  # exactly, with no rounding
        return next(iter(speedups.values()))
    return math.exp(score({name: math.log(speedup) for name, speedup in speedups.items()}, weights))


def loses_too_much(speedups: Mapping[str, float], max_slowdown: float | None) -> bool:
    """Return whether some workload takes more than `max_slowdown` (a share) longer than the baseline."""
    return max_slowdown is not None and any(speedup * (1 + max_slowdown) < 1 for speedup in speedups.values())


class Scoreboard:
    """Turns rounds, in the order they were run, into scores.

    A variant's speedup on a workload comes from its latest round there, which is also its most careful one.
    Where the `anchors` of all rounds are known beforehand, only their times are kept for each device.
    """

    def __init__(self, baseline: Baseline, weights: Mapping[str, float], anchors: Container[str] | None = None) -> None:
        self._anchors = anchors
        self.baseline = baseline.variant
        self.weights = {name: weight for name, weight in weights.items() if name in baseline.workloads}
        self.speedups: dict[str, dict[str, float]] = defaultdict(dict)
        self.times: dict[str, dict[str, float]] = defaultdict(dict)
        self._greatest: dict[str, float] = {}  # the best speedup seen on each workload
        # By device and workload, and then by variant: its latest speedup and time there.
        self._on_device: dict[tuple[str, str], dict[str, tuple[float, float]]] = defaultdict(dict)

    def add(self, round: Round) -> None:
        """Score a round's variants: each gets the anchor's speedup, times its own gain over the anchor."""
        if round.confirms or round.metric != SECONDS or round.workload not in self.weights:
            return
        workload, anchor, here = round.workload, round.anchor, self._on_device[round.device, round.workload]
        baseline, anchors, speedups, times = self.baseline, self._anchors, self.speedups, self.times
        anchor_speedup, anchor_time = here.get(anchor, (1.0, times[baseline].get(workload, 0.0)))
        if anchor in round.samples:
            anchor_time = center(round.samples[anchor])
        greatest = self._greatest.get(workload, 1.0)
        for variant, samples in round.samples.items():
            time = center(samples)
            speedup = 1.0 if variant == baseline else anchor_speedup * (anchor_time / time)
            if anchors is None or variant in anchors:
                here[variant] = speedup, time
            if variant != anchor or variant == baseline:
                speedups[variant][workload] = speedup
                times[variant][workload] = time
                if speedup > greatest:
                    greatest = speedup
        self._greatest[workload] = greatest

    def score(self, variant: str) -> float | None:
        speedups = self.speedups.get(variant)
        return score(speedups, self.weights) if speedups else None

    def is_complete(self, variant: str) -> bool:
        return len(self.speedups.get(variant, ())) == len(self.weights)

    def best_possible(self, variant: str) -> float:
        """Return the most that a variant can plausibly score once it has run the remaining workloads."""
        unrun = {name: _HEADROOM * self._greatest.get(name, 1.0) for name in self.weights}
        return score(unrun | self.speedups.get(variant, {}), self.weights)

    def scored(self, trial: Trial) -> Trial:
        """Return the trial with its score. Its speedups and times are not copies, so a later round changes them."""
        speedups = self.speedups.get(trial.variant)
        if trial.status is not Status.OK or not speedups:
            return trial
        times = self.times[trial.variant]
        if trial.failures:  # it may have been timed before it failed
            speedups = {label: each for label, each in speedups.items() if label not in trial.failures}
            times = {label: times[label] for label in speedups}
            if not speedups:
                return trial
        partial = len(speedups) < len(self.weights)
        return altered(trial, score=score(speedups, self.weights), partial=partial, speedups=speedups, times=times)


def scoreboard(record: Record, is_final: bool = False) -> Scoreboard | None:
    """Return the scores of a record, or None if no config of it ever passed. A final one takes no more rounds."""
    if record.baseline is None:
        return None
    anchors = {round.anchor for round in record.rounds} if is_final else None
    board = Scoreboard(record.baseline, record.info.weights, anchors)
    for round in record.rounds:
        board.add(round)
    return board


def scored_trials(record: Record) -> list[Trial]:
    """Return a record's trials, in the order tried, with their scores."""
    board = scoreboard(record, is_final=True)
    return with_joules(map(board.scored, record.trials), latest_joules(record.energy)) if board else list(record.trials)


def latest_joules(rounds: Iterable[Round]) -> dict[str, dict[str, float]]:
    """Return the energy of a launch by variant and workload. As for time, the latest round is the most careful."""
    joules: dict[str, dict[str, float]] = defaultdict(dict)
    for round in (each for each in rounds if not each.confirms):
        for variant, samples in round.samples.items():
            joules[variant][round.workload] = center(samples)
    return joules


def with_joules(trials: Iterable[Trial], joules: Mapping[str, Mapping[str, float]]) -> list[Trial]:
    return [
        altered(trial, joules=joules[trial.variant]) if trial.variant in joules and trial.times else trial
        for trial in trials
    ]


def ranker(joules: Mapping[str, float]) -> Callable[[Trial], tuple[float, ...]]:
    """Return a sort key. With the `joules` of a pick, trials that have theirs come first, the least first."""

    def by_energy(trial: Trial) -> tuple[float, ...]:
        is_known = trial.joules.keys() >= joules.keys()
        energy = sum(trial.joules[name] / each for name, each in joules.items()) if is_known else math.inf
        return energy, *rank(trial)

    return by_energy if joules else rank


def rank(trial: Trial) -> tuple[bool, bool, float]:
    """Sort key: best first, then partial scores, then failures."""
    return trial.score is None, trial.partial, -(trial.score or 0.0)
