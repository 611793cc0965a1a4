"""From a record to the result that `tune` returns and `analyze` prints."""

import math
from collections.abc import Mapping, Sequence

from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.notices import Kind, Notice, sentences
from truetune.core.record import JobInfo, Pick, Record
from truetune.core.result import Result, WorkloadPick
from truetune.core.trial import Trial
from truetune.core.units import counted
from truetune.stats.score import geometric_mean, loses_too_much, rank, scored_trials

_FEWEST_MEASURED = 5  # with fewer measured configs, a verdict may say little about the space
_SIZES_NAMED = 3
_FEWEST_TICKS = 50  # below this, one tick is over 2% of the time
_NO_GAIN = 1.01  # a speedup up to this counts as none


def summarize(record: Record, trials: Sequence[Trial] | None = None) -> Result:
    """Return a record's result. `trials` are its scored trials, where the caller has them already."""
    pick, baseline = record.pick or Pick(None, "none"), record.baseline
    tick = baseline.tick if baseline else 0.0
    trials = scored_trials(record) if trials is None else list(trials)
    notices = [*(baseline.notices if baseline else ()), *pick.notices, *_too_short(pick.times, tick)]
    if pick.objective == TIME:
        notices += _barred(record.info, pick, trials)
    notices += [*_few_measured(record.info, pick, trials), *unserved(pick)]
    if not pick.each:
        notices += _at_an_edge(record.info, pick, trials)
    return Result(
        job=record.info.name,
        device=record.info.device,
        best=pick.best,
        verdict=pick.verdict,
        speedup=pick.speedup,
        interval=pick.interval,
        ties=list(pick.ties),
        verified=baseline.verified if baseline and not pick.is_blind else "none",
        checked=pick.checked,
        error=pick.error,
        accuracy=pick.accuracy,
        times=pick.times,
        default_times=pick.default_times,
        tick=tick,
        search=pick.search,
        warnings=sentences(notices),
        notices=list(dict.fromkeys(notices)),
        trials=trials,
        reused=len(record.trials),
        short_names=record.info.short_names,
        picks=[_on_workload(record.info, label, each) for label, each in pick.each.items()],
        objective=pick.objective,
        joules=pick.joules,
        default_joules=pick.default_joules,
        metrics=pick.metrics,
        timer=pick.timer,
        kernels=pick.kernels,
        roofline=pick.roofline,
    )


def _on_workload(info: JobInfo, label: str, pick: Pick) -> WorkloadPick:
    times = pick.times.get(label), pick.default_times.get(label)
    metrics = {name: values[label] for name, values in pick.metrics.items() if label in values}
    return WorkloadPick(
        info.workloads[label], pick.best, pick.verdict, pick.speedup, pick.interval, "", *times, metrics
    )


def unserved(pick: Pick) -> list[Notice]:
    """Warn of the untuned sizes on which every config that was tried is broken."""
    workloads = " or ".join(pick.unserved[:_SIZES_NAMED])
    return [Notice(Kind.UNSERVED, workloads=workloads)] if pick.unserved else []


def _few_measured(info: JobInfo, pick: Pick, trials: Sequence[Trial]) -> list[Notice]:
    """Warn where most configs failed or were never tried, so that the verdict says little about the space."""
    timed = len({trial.variant or trial.config for trial in trials if trial.score is not None})
    failed, many = sum(trial.status.never_finished for trial in trials), max(_FEWEST_MEASURED, 2 * timed)
    if not 0 < timed < _FEWEST_MEASURED:
        return []
    measured = counted(timed, "measured config")
    if failed >= many:
        return [Notice(Kind.MOST_FAILED, measured=measured, failed=failed, tried=len(trials))]
    untried = math.inf if info.size is None else info.size - len(trials)
    is_open = pick.verdict == "keep_default" and untried >= many
    return [Notice(Kind.MOST_UNTRIED, measured=measured)] if is_open else []


def _too_short(times: Mapping[str, float], tick: float) -> list[Notice]:
    if not times or not tick or max(times.values()) >= _FEWEST_TICKS * tick:
        return []
    return [Notice(Kind.TOO_SHORT, ticks=max(times.values()) / tick)]


def _barred(info: JobInfo, pick: Pick, trials: Sequence[Trial]) -> list[Notice]:
    """Say why the best score is not the pick, where its losses on some workloads are the reason."""
    if pick.verdict not in ("faster", "keep_default") or not trials:
        return []
    top = min(trials, key=rank)
    if top.config == pick.best or not top.speedups:
        return []
    name = Config({info.short_names.get(each, each): value for each, value in top.config.items()}).label
    score, allowed = top.score or 0.0, info.max_slowdown
    if allowed is not None and loses_too_much(top.speedups, allowed):
        label, speedup = min(top.speedups.items(), key=lambda each: each[1])
        slower = 1 / speedup - 1
        return [Notice(Kind.BEST_TOO_SLOW, config=name, score=score, workload=label, slowdown=slower, allowed=allowed)]
    mean = geometric_mean(top.speedups, info.weights)
    if not (info.each or top.partial) and mean <= _NO_GAIN < score / mean:
        return [Notice(Kind.BEST_UNEVEN, config=name, score=score, mean=mean)]
    return []


def _at_an_edge(info: JobInfo, pick: Pick, trials: Sequence[Trial]) -> list[Notice]:
    """Warn where the pick has a parameter's largest or smallest value, so that one beyond it may do better."""
    edges = []
    for name, value in (pick.best or {}).items():
        tried = {trial.config[name] for trial in trials if trial.score is not None and name in trial.config}
        values = {*info.parameters.get(name, ()), *tried}
        ordered = len(values) >= 3 and all(type(each) in (int, float) for each in values)
        if not ordered or len(tried) < 2 or any(tie.get(name) != value for tie in pick.ties):
            continue
        name = info.short_names.get(name, name)
        if value == max(values):
            edges.append(f"{name}={value} is the largest")
        elif value == min(values) and value not in (0, 1):  # no count or size goes lower
            edges.append(f"{name}={value} is the smallest")
    better = "faster" if pick.objective == TIME else "better"
    return [Notice(Kind.AT_AN_EDGE, edges=", ".join(edges), better=better)] if edges else []
