"""From a record to the result that `tune` returns and `analyze` prints."""

from collections.abc import Mapping, Sequence

from truetune.model.record import Pick, Record
from truetune.model.result import Result
from truetune.model.trial import Trial
from truetune.stats.score import scored_trials

_FEWEST_TICKS = 50  # below this, one tick is over 2% of the time


def summarize(record: Record, trials: Sequence[Trial] | None = None) -> Result:
    """Return a record's result. `trials` are its scored trials, where the caller has them already."""
    pick, baseline = record.pick or Pick(None, "none"), record.baseline
    tick = baseline.tick if baseline else 0.0
    warnings = [*(baseline.warnings if baseline else ()), *pick.warnings, *_too_short(pick.times, tick)]
    return Result(
        job=record.info.name,
        device=record.info.device,
        best=pick.best,
        verdict=pick.verdict,
        speedup=pick.speedup,
        interval=pick.interval,
        ties=list(pick.ties),
        verified=baseline.verified if baseline else "none",
        error=pick.error,
        times=pick.times,
        default_times=pick.default_times,
        tick=tick,
        search=pick.search,
        warnings=list(dict.fromkeys(warnings)),
        trials=scored_trials(record) if trials is None else list(trials),
        reused=len(record.trials),
    )


def _too_short(times: Mapping[str, float], tick: float) -> list[str]:
    if not times or not tick or max(times.values()) >= _FEWEST_TICKS * tick:
        return []
    ticks = max(times.values()) / tick
    return [f"The kernel lasts only {ticks:.0f} timer ticks, too short to rank close configs. Use a larger workload."]
