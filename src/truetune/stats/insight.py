"""What a job's trials say beyond the pick."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from truetune.core.record import Record
from truetune.core.trial import Trial
from truetune.stats.samples import center
from truetune.stats.score import score
from truetune.stats.verdict import Gain, median_interval


def importance(trials: Sequence[Trial]) -> dict[str, float]:
    """Return, for each parameter that varies, the share of the variance in score that it explains alone.

    The measure is omega squared, which takes off what a parameter with many values would explain by chance.
    """
    scored = [(trial.config, trial.score) for trial in trials if trial.score and trial.config]
    if len(scored) < 2:
        return {}
    mean = fmean(value for _, value in scored)
    total, effects = sum((value - mean) ** 2 for _, value in scored), {}
    for name in scored[0][0]:
        groups = defaultdict(list)
        for config, value in scored:
            groups[config.get(name)].append(value)
        if len(groups) > 1:
            effects[name] = sum(len(group) * (fmean(group) - mean) ** 2 for group in groups.values()), len(groups)
    # Chance is judged by what the strongest parameter leaves, or its effect would drown the others'.
    chance = min(((total - between) / max(len(scored) - count, 1) for between, count in effects.values()), default=0)
    shares = {
        name: max(0.0, (between - (count - 1) * chance) / (total + chance)) if total else 0.0
        for name, (between, count) in effects.items()
    }
    return dict(sorted(shares.items(), key=lambda each: -each[1]))


def score_interval(record: Record, trial: Trial) -> Gain:
    """Return a trial's score, with the interval of its median time and one tick, from its latest samples."""
    assert record.baseline and trial.score
    tick, low, high = record.baseline.tick, dict(trial.speedups), dict(trial.speedups)
    for round in sorted(record.rounds, key=lambda round: not round.confirms):  # confirmations first, so others win
        samples = round.samples.get(trial.variant, ())
        if len(samples) > 1 and round.workload in trial.speedups:
            (fast, slow), time = median_interval(samples), center(samples)
            low[round.workload] = trial.speedups[round.workload] * time / (max(slow, time) + tick)
            high[round.workload] = trial.speedups[round.workload] * time / max(min(fast, time) - tick, time / 2)
    return Gain(trial.score, score(low, record.info.weights), score(high, record.info.weights))


def front(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the Pareto front from left to right: the points that no other point beats, where lower is better.

    >>> front([(2, 5), (1, 9), (3, 5), (4, 1), (1, 10)])
    [(1, 9), (2, 5), (4, 1)]
    """
    kept: list[tuple[float, float]] = []
    for point in sorted(points):
        if not kept or point[1] < kept[-1][1]:
            kept.append(point)
    return kept
