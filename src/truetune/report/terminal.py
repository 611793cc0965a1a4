"""The short table that ends a tuning."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from truetune.core.config import Config
from truetune.core.result import Result
from truetune.core.trial import Status
from truetune.core.units import duration
from truetune.core.workload import Workload

_TIES_SHOWN = 4
VERIFIED = {
    "reference": "against the reference",
    "default": "against the default's output",
    "agreement": "against the output on which two configs agree",
    "none": "no: nothing shows that the output's values are right",
}
_STAGES = {
    "prepare": "preparing",
    "build": "building (all cores)",
    "load": "loading",
    "check": "checking",
    "time": "timing",
}


def verdict_sentence(result: Result) -> str:
    if result.verdict == "faster" and result.speedup and result.interval:
        low, high = result.interval
        return f"faster: {result.speedup:.3f}x the default (interval {low:.3f} to {high:.3f})"
    if result.verdict == "unconfirmed" and result.speedup:
        return f"unconfirmed: {result.speedup:.3f}x the baseline, by the recorded times"
    if result.best is None and any(trial.status is Status.OK for trial in result.trials):
        return "none: the tuning was cut short before it confirmed a pick"
    return {
        "keep_default": "keep_default: nothing beats the default by more than noise and one tick",
        "default_failed": "default_failed: the default does not work, and the pick is the fastest that does",
    }.get(result.verdict, "none: no config passed")


def summary(result: Result) -> RenderableType:
    return _table(result, _rows(result))


def comparison(result: Result) -> RenderableType:
    """Return the table that ends `compare`."""
    new = result.trials[-1]
    rows = [("verdict", _compared(result.verdict, result.speedup, result.interval, f"({new.status}) {new.detail}"))]
    for pick in result.picks:
        label = Workload(Config(pick.workload)).label
        times = [each[label] for each in (result.times, result.default_times) if label in each]
        took = ["new {}, old {}".format(*map(duration, times))] if times else []
        own = [_compared(pick.verdict, pick.speedup, pick.interval, pick.detail)] * (len(result.picks) > 1)
        rows += [(label or "time", "; ".join(own + took))] * bool(own or took)
    if result.verdict != "wrong":
        known = f"against old; worst error {result.error:.0%} of the tolerance"
        rows += [("verified", VERIFIED["none"] if result.verified == "none" else known), ("checked", result.checked)]
    return _table(result, rows)


def _compared(verdict: str, speedup: float | None, interval: tuple[float, float] | None, detail: str) -> str:
    if not (speedup and interval):
        return f"{verdict}: {detail}"
    return f"{verdict}: {speedup:.3f}x the speed of old (interval {interval[0]:.3f} to {interval[1]:.3f})"


def _table(result: Result, rows: list[tuple[str, str]]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in rows:
        table.add_row(Text(name), Text(text, style="bold" if name == "pick" else ""))
    return Group(Text(f"{result.job} on {result.device}", style="bold"), table)


def _rows(result: Result) -> list[tuple[str, str]]:
    rows = [("verdict", verdict_sentence(result))]
    if result.best is not None:
        error = f"; worst error {result.error:.0%} of the tolerance" if result.verified != "none" else ""
        rows += [("pick", result.best.label), *_times(result), ("verified", VERIFIED[result.verified] + error)]
        rows += [("checked", result.checked)] * bool(result.checked)
        usage = next((trial.usage for trial in result.trials if trial.config == result.best), {})
        rows += [("uses", ", ".join(f"{value:,} {name.replace('_', ' ')}" for name, value in usage.items()))] * bool(
            usage
        )
    ties = [tie.label for tie in result.ties[:_TIES_SHOWN]]
    ties += [f"and {len(result.ties) - _TIES_SHOWN} more"] * (len(result.ties) > _TIES_SHOWN)
    rows += [("ties", "\n".join(ties))] * bool(ties)
    rows.append(("trials", f"{result.measured:,} measured, {result.reused:,} reused. Search: {result.search}"))
    spent = [f"{label} {duration(result.seconds[name])}" for name, label in _STAGES.items() if result.seconds.get(name)]
    took = [("took", f"{duration(result.seconds['total'])}: {', '.join(spent)}")] if result.seconds else []
    return [*rows, *_failures(result), *took]


def _times(result: Result) -> list[tuple[str, str]]:
    lines = []
    for workload, seconds in result.times.items():
        ticks = f" ({seconds / result.tick:,.0f} ticks of {duration(result.tick)})" if result.tick else ""
        default = result.default_times.get(workload) if result.verdict == "faster" else None
        against = f", default {duration(default)}" if default else ""
        lines.append(f"{workload + ': ' if workload else ''}{duration(seconds)}{ticks}{against}")
    return [("time", "\n".join(lines))]


def _failures(result: Result) -> list[tuple[str, str]]:
    by_cause = defaultdict(list)
    for trial in result.trials:
        if trial.status is not Status.OK:
            by_cause[trial.status].append(trial)
    return [
        (f"{len(trials):,} {status}", f"{trials[0].config.label}: {trials[0].detail}")
        for status, trials in sorted(by_cause.items(), key=lambda each: -len(each[1]))
    ]
