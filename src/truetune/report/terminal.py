"""The short table that ends a tuning."""

import textwrap
from collections.abc import Mapping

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
    labelled,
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
_NARROW = 8  # characters of a column's name that need no wrapping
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
        parts.append(Text(f"\n{label}" if label else "", style="bold"))
        if rows:
            parts.append(table)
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
        parts = ["new {}, old {}".format(*map(duration, times)) + _by_timer(result)] if times else []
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


def _by_timer(result: Result) -> str:
    return "" if result.timer in ("", HOST_CLOCK) else f", by {result.timer}"


def facts_table(rows: list[tuple[str, str]]) -> Table:
    """Return a table of names and their texts."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, text in rows:
        table.add_row(Text(name), Text(text, style="bold" if name == "pick" else ""))
    return table


def _table(result: Result, rows: list[tuple[str, str]]) -> RenderableType:
    return Group(Text(f"{result.job} on {result.device}", style="bold"), facts_table(rows))


def _rows(result: Result) -> list[tuple[str, str]]:
    rows = [("verdict", verdict_sentence(result))]
    if result.best is not None:
        best = name_of(result.best, result.short_names)
        rows += [("for all", best)] if result.picks else [("pick", best), *_times(result)]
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
        line = labelled(workload, duration(seconds))
        if result.tick:
            line += f" ({seconds / result.tick:,.0f} ticks of {duration(result.tick)}{_by_timer(result)})"
        if result.verdict == "faster" and (default := result.default_times.get(workload)):
            line += f", default {duration(default)}"
        lines.append(line)
    return [("time", "\n".join(lines)), *further_figures(result)]


def _failures(result: Result) -> list[tuple[str, str]]:
    rows = []
    for status, causes in failures_by_cause(result.trials).items():
        lines = []
        for alike in causes[:_CAUSES_SHOWN]:
            config, detail = alike[0]
            line = f"{name_of(config, result.short_names)}: {detail}"
            lines.append(f"{len(alike):,} like {line}" if len(causes) > 1 and len(alike) > 1 else line)
        if unshown := causes[_CAUSES_SHOWN:]:
            lines.append(f"and {sum(map(len, unshown)):,} others")
        rows.append((f"{sum(map(len, causes)):,} {status}", "\n".join(lines)))
    return rows
