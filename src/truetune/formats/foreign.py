"""What another tuner measured, as one of our records."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice
from truetune.core.record import Baseline, JobInfo, Pick, Record
from truetune.core.trial import Round, Status, Trial
from truetune.formats.files import are_whole, brief
from truetune.space.space import require_few_parameters
from truetune.stats.score import rank, scored_trials


@dataclass(frozen=True)
class Observation:
    """One entry of a file. `seconds` is the file's own figure, and `cost_s` what the entry took its tuner."""

    config: Config
    status: Status
    seconds: float | None = None
    samples: Sequence[float] = ()
    detail: str = ""
    cost_s: float = 0.0


def is_time(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 1e-12 < value < 1e15


def total(values: Iterable[Any]) -> float:
    """Return the sum of the values that are times."""
    return float(sum(filter(is_time, values)))


def timed(config: Config, time: Any, samples: Iterable[Any], unit_s: float, place: str) -> Observation:
    """Return an entry that ran. Without a time of its own, it takes the mean of its samples."""
    seconds = [each * unit_s for each in samples if is_time(each)]
    if is_time(time):
        return Observation(config, Status.OK, time * unit_s, seconds)
    if time is None and seconds:
        return Observation(config, Status.OK, fmean(seconds), seconds)
    raise InputError(f"{place} is not marked as failed, but its time is {brief(time)}. It must be a positive number.")


def record_of(info: JobInfo, observations: Sequence[Observation], notices: Sequence[Notice] = ()) -> Record:
    """Return the record of one workload. Scores come from the file's own times, and samples are kept as evidence."""
    (workload,) = info.workloads
    parameters = _parameters(info.parameters, [each.config for each in observations])
    require_few_parameters(len(parameters))
    whole = {name for name, values in parameters.items() if are_whole(values)}
    parameters |= {name: list(map(int, parameters[name])) for name in whole}
    info = replace(info, parameters=parameters)
    merged = [_with_integers(each, whole) for each in _merged(observations)]
    trials = [
        Trial(each.config, each.status, each.detail, elapsed_s=each.cost_s, variant=str(index))
        for index, each in enumerate(merged)
    ]
    times = {str(index): each.seconds for index, each in enumerate(merged) if each.seconds}
    if not times:
        return with_best_as_pick(Record(info, trials=trials), notices)
    first = next(iter(times))  # the file names no default, so its first config that ran is the baseline
    said = [Notice(Kind.FILE_WITHOUT_DEFAULT, config=merged[int(first)].config.label)]
    samples = {str(index): each.samples for index, each in enumerate(merged) if each.samples}
    rounds = [Round(workload, "", first, {variant: [time] for variant, time in times.items()})]
    if samples:
        rounds.append(Round(workload, "", first, samples, confirms=True))
    baseline = Baseline(merged[int(first)].config, first, [workload], "none", notices=said)
    return with_best_as_pick(Record(info, baseline, trials, rounds), notices)


def _with_integers(observation: Observation, names: Collection[str]) -> Observation:
    config = observation.config
    floats = {name: int(value) for name, value in config.items() if type(value) is float and name in names}
    return replace(observation, config=Config(config | floats)) if floats else observation


def with_best_as_pick(record: Record, notices: Sequence[Notice] = ()) -> Record:
    """Make the best config of another tuner's record its pick, with the verdict "unconfirmed"."""
    scored = [trial for trial in scored_trials(record) if trial.score is not None]
    if not scored or record.baseline is None:
        return replace(record, pick=Pick(None, "none", notices=list(notices)))
    best = min(scored, key=rank)
    base = next(each for each in scored if each.variant == record.baseline.variant)
    pick = Pick(
        best.config, "unconfirmed", best.score, times=best.times, default_times=base.times, notices=list(notices)
    )
    return replace(record, pick=pick)


def _merged(observations: Sequence[Observation]) -> list[Observation]:
    """Return each config once, with the total cost up to its first entry. Repeats are averaged, unless one failed."""
    repeats: dict[Config, list[Observation]] = {}
    spent_s = 0.0
    for each in observations:
        spent_s += each.cost_s
        repeats.setdefault(each.config, []).append(replace(each, cost_s=spent_s))
    merged = []
    for group in repeats.values():
        if failed := [each for each in group if each.status is not Status.OK]:
            merged.append(replace(failed[0], cost_s=group[0].cost_s))
        else:
            samples = [sample for each in group for sample in each.samples]
            merged.append(replace(group[0], seconds=fmean(each.seconds or 0 for each in group), samples=samples))
    return merged


def _parameters(declared: Mapping[str, Sequence[Any]], configs: Sequence[Config]) -> dict[str, list[Any]]:
    """Return the values of each parameter: those that the file declares, and any others that its configs use."""
    found = {name: dict.fromkeys(values) for name, values in declared.items()}
    for config in configs:
        for name, value in config.items():
            found.setdefault(name, {})[value] = None
    return {
        name: sorted(values) if all(isinstance(value, int | float) for value in values) else list(values)
        for name, values in found.items()
    }
