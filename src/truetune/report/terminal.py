"""The short table that ends a tuning."""

import textwrap
from collections.abc import Mapping
from functools import partial

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from truetune.core.result import Result
from truetune.core.timer import HOST_CLOCK
from truetune.core.trial import Status
from truetune.core.units import duration
from truetune.report.wording import (
    VERIFIED,
    failures_by_cause,
    further_figures,
    launch_rows,
    name_of,
    named_ties,
    pick_rows,
    shared_by_picks,
    sides_of,
    verdict_sentence,
    work_and_limits,
)

_TIES_SHOWN = 4
_CAUSES_SHOWN = 3  # for each status
_NARROW = 8
_DETAIL_WIDTH = 160
_STAGES = {
    "prepare": "preparing",
    "build": "building (all cores)",
    "load": "loading",
    "check": "checking",
    "time": "timing",
    "energy": "measuring energy",
    "explain": "explaining",
}


def summary(result: Result) -> RenderableType:
    picks = [picks_table(result)] if result.picks else []
    return Group(_table(result, _rows(result)), *picks, *explanation(result, sides_of(result)))


def explanation(result: Result, sides: Mapping[str, str]) -> list[RenderableType]:
    parts: list[RenderableType] = []
    for label, sentences in result.explanation.items():
        header, rows = launch_rows(result, label, sides)
        table = Table(box=None, pad_edge=False, header_style="dim")
        for place, name in enumerate(header):
            table.add_column(name, justify="right" if place > 1 else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(Text, row))
        parts += [Text(f"\n{label}" if label else "", style="bold"), *([table] if rows else [])]
        if figures := work_and_limits(result.roofline[label]):
            parts.append(Text(figures, style="dim"))
        parts.append(Text(" ".join(sentences)))
    return parts


def picks_table(result: Result) -> RenderableType:
    header, rows = pick_rows(result)
    table = Table(box=None, pad_edge=False, header_style="dim")
    for place, name in enumerate(header):  # a long name wraps at its underscores, so that the figures fit
        title = Text(name.replace("_", "_\n") if len(name) > _NARROW else name)
        table.add_column(title, justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return Group(Text(shared_by_picks(result), style="bold"), table)


def comparison(result: Result) -> RenderableType:
    """Return the table that ends `compare`."""
    new = result.trials[-1]
    why = new.detail if new.status is Status.WRONG else f"({new.status}) {new.detail}"
    rows = [("verdict", _compared(result.verdict, result.speedup, result.interval, why))]
    for pick in result.picks:
        label = pick.label
        times = [each[label] for each in (result.times, result.default_times) if label in each]
        parts = ["new {}, old {}".format(*map(duration, times))] if times else []
        if times and result.timer not in ("", HOST_CLOCK):
            parts[0] += f", by {result.timer}"
        if len(result.picks) > 1:
            detail = textwrap.shorten(pick.detail, _DETAIL_WIDTH)  # the verdict has given one in full
            parts.insert(0, _compared(pick.verdict, pick.speedup, pick.interval, detail))
        if parts:
            rows.append((label or "time", "; ".join(parts)))
    if result.verdict != "wrong":
        by_reference = any(each["against"] == "the reference" for each in result.accuracy.values())
        error = f"{result.error:.0%} of the tolerance"
        if result.error > 1:  # a problem's own check has passed it
            error = f"{result.error:,.1f} times truetune's default tolerance"
        known = f"against {'the reference' if by_reference else 'old'}; worst error {error}"
        rows += [("verified", VERIFIED["none"] if result.verified == "none" else known), ("checked", result.checked)]
    return Group(_table(result, rows), *explanation(result, {"pick": "new", "baseline": "old"}))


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
    rows, name = [("verdict", verdict_sentence(result))], partial(name_of, short_names=result.short_names)
    if result.best is not None:
        rows += [("for all", name(result.best))] if result.picks else [("pick", name(result.best)), *_times(result)]
    if result.best is not None or any(each.best is not None for each in result.picks):
        error = f"; worst error {result.error:.0%} of the tolerance" if result.verified != "none" else ""
        rows.append(("verified", VERIFIED[result.verified] + error))
        if result.checked:
            rows.append(("checked", result.checked))
    if result.best is not None and not result.picks:
        usage = next((trial.usage for trial in result.trials if trial.config == result.best), {})
        if usage:
            rows.append(("uses", ", ".join(f"{value:,} {name.replace('_', ' ')}" for name, value in usage.items())))
    if result.ties:
        rows.append(("ties", "\n".join(named_ties(result, result.short_names, _TIES_SHOWN))))
    rows.append(("trials", f"{result.measured:,} measured, {result.reused:,} reused. Search: {result.search}"))
    spent = [f"{label} {duration(result.seconds[name])}" for name, label in _STAGES.items() if result.seconds.get(name)]
    took = [("took", f"{duration(result.seconds['total'])}: {', '.join(spent)}")] if result.seconds else []
    return [*rows, *_failures(result), *took]


def _times(result: Result) -> list[tuple[str, str]]:
    lines = []
    for workload, seconds in result.times.items():
        timer = f", by {result.timer}" if result.timer not in ("", HOST_CLOCK) else ""
        ticks = f" ({seconds / result.tick:,.0f} ticks of {duration(result.tick)}{timer})" if result.tick else ""
        default = result.default_times.get(workload) if result.verdict == "faster" else None
        against = f", default {duration(default)}" if default else ""
        lines.append(f"{workload + ': ' if workload else ''}{duration(seconds)}{ticks}{against}")
    return [("time", "\n".join(lines)), *further_figures(result)]


def _failures(result: Result) -> list[tuple[str, str]]:
    rows = []
    for status, causes in failures_by_cause(result.trials).items():
        lines = []
        for each in causes[:_CAUSES_SHOWN]:
            line = f"{name_of(each[0][0], result.short_names)}: {each[0][1]}"
            lines.append(f"{len(each):,} like {line}" if len(causes) > 1 and len(each) > 1 else line)
        if unshown := causes[_CAUSES_SHOWN:]:
            lines.append(f"and {sum(map(len, unshown)):,} others")
        rows.append((f"{sum(map(len, causes)):,} {status}", "\n".join(lines)))
    return rows
