"""The HTML report: one file, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from truetune.core.config import Config
from truetune.core.record import Record
from truetune.core.result import Result
from truetune.core.trial import Status, Trial
from truetune.core.units import duration
from truetune.report import charts
from truetune.report.wording import (
    VERIFIED,
    failures_by_cause,
    figure_columns,
    further_figures,
    labelled,
    launch_rows,
    pick_rows,
    shared_by_picks,
    sides_of,
    verdict_sentence,
)
from truetune.stats.insight import importance, score_interval
from truetune.stats.score import rank, ranker
from truetune.stats.summary import summarize

# A job's charts take about half a second. So if there are more than a few jobs, only some get charts.
_FEW_JOBS, _DETAILED_OF_MANY = 10, 4
_FINALISTS = 8
_MOST_BARS = 40
_MOST_PANELS = 4
_FIRST_PANELS = ("registers", "spill_bytes", "occupancy_percent")
_FAILED = ("none", "default_failed")
_OVERVIEW_COLUMNS = ("job", "verdict", "pick", "time", "passed", "verified", "warnings")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(records: Sequence[Record]) -> str:
    results = [summarize(record) for record in records]
    titles = [_title(record) for record in records]
    detailed = _most_notable(results)
    with charts.styled():
        articles = [_article(index, records[index], results[index]) for index in detailed]
    several = len(records) > 1
    overview = _overview(titles, results, detailed) if several else ""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>truetune: {escape(f'{len(records)} jobs' if several else titles[0])}</title>"
        f"<style>{files('truetune.report').joinpath('page.css').read_text()}</style></head><body>"
        f"{overview}{''.join(articles)}</body></html>\n"
    )


def _article(index: int, record: Record, result: Result) -> str:
    return f'<article id="job-{index}">{_header(_title(record), result)}{"".join(_sections(record, result))}</article>'


def _most_notable(results: Sequence[Result]) -> list[int]:
    """Return which jobs get charts: failures first and then the greatest speedups, taking each kernel in turn."""
    if len(results) <= _FEW_JOBS:
        return list(range(len(results)))
    order = sorted(range(len(results)), key=lambda i: (results[i].verdict not in _FAILED, -(results[i].speedup or 0)))
    seen, turn = Counter[str](), {}
    for index in order:
        turn[index] = seen[results[index].job]
        seen[results[index].job] += 1
    return sorted(sorted(order, key=turn.__getitem__)[:_DETAILED_OF_MANY])


def _overview(titles: Sequence[str], results: Sequence[Result], detailed: Sequence[int]) -> str:
    rows = []
    for index, (title, result) in enumerate(zip(titles, results, strict=True)):
        passed = sum(trial.status is Status.OK for trial in result.trials)
        warnings = "".join(f"<p>{escape(warning)}</p>" for warning in result.warnings)
        cells = [
            f'<a href="#job-{index}">{escape(title)}</a>' if index in detailed else escape(title),
            escape(verdict_sentence(result)),
            escape(result.best.label) if result.best else "",
            duration(*result.times.values()) if len(result.times) == 1 else "",
            f"{passed:,} of {len(result.trials):,}",
            escape(result.verified),
            warnings and f"<details><summary>{len(result.warnings)}</summary>{warnings}</details>",
        ]
        rows.append(f"<tr><td>{'</td><td>'.join(cells)}</td></tr>")
    note = ", ".join(f"{count:,} {name}" for name, count in Counter(each.verdict for each in results).most_common())
    if len(detailed) < len(results):
        note += f". Charts follow for {len(detailed)}: failures first, then the greatest speedups of each kernel"
        note += ". Choose others with --job or --device"
    columns = "".join(f"<th>{name}</th>" for name in _OVERVIEW_COLUMNS)
    table = f'<div class="scrolls"><table><tr>{columns}</tr>{"".join(rows)}</table></div>'
    return f"<nav>{_section(f'{len(results):,} jobs', f'{note}.', table)}</nav>"


def _title(record: Record) -> str:
    info = record.info
    only = next(iter(info.weights)) if len(info.weights) == 1 else ""
    return f"{info.name} on {info.device}, {only}" if only else f"{info.name} on {info.device}"


def _header(title: str, result: Result) -> str:
    facts: list[tuple[str, str]] = []
    if result.best is not None and result.picks:
        facts.append(("for all", result.best.label))
    elif result.best is not None:
        facts += [("pick", result.best.label), ("time", _times(result)), *further_figures(result)]
    if gains := [each.speedup for each in result.picks if each.speedup]:
        facts.append(("for each", f"{min(gains):.2f}x to {max(gains):.2f}x the default: {shared_by_picks(result)}"))
    if result.best is not None or result.checked:
        facts.append(("verified", VERIFIED[result.verified]))
    if result.checked:
        facts.append(("checked", result.checked))
    passed = sum(trial.status is Status.OK for trial in result.trials)
    tied = f", {len(result.ties):,} tied with the pick" if result.ties else ""
    facts.append(("trials", f"{len(result.trials):,} tried, {passed:,} passed{tied}"))
    listed = "".join(f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in facts)
    warnings = "".join(f'<p class="warning">{escape(warning)}</p>' for warning in result.warnings)
    return (
        f'<header class="{escape(result.verdict)}"><h1>{escape(title)}</h1>'
        f'<p class="verdict">{escape(verdict_sentence(result))}</p><dl>{listed}</dl>{warnings}</header>'
    )


def _times(result: Result) -> str:
    parts = []
    for label, seconds in list(result.times.items())[:_FINALISTS]:
        default = result.default_times.get(label) if result.verdict != "keep_default" else None
        before = f", from {duration(default)}" if default else ""
        parts.append(labelled(label, f"{duration(seconds)}{before}"))
    if len(result.times) > _FINALISTS:
        parts.append("…")
    return "\n".join(parts)


def _section(title: str, note: str, body: str = "", wide: bool = False) -> str:
    opening = '<section class="wide">' if wide else "<section>"
    return f'{opening}<h2>{escape(title)}</h2><p class="note">{escape(note)}</p>{body}</section>'


def _table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
    def row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', header)}{''.join(row('td', cells) for cells in rows)}</table>"


def _sections(record: Record, result: Result) -> Iterator[str]:
    ranked = sorted((trial for trial in result.trials if trial.score and not trial.partial), key=rank)
    if result.picks:
        yield from _picks(result)
    yield from _explanation(result)
    if measured := [each for each in ranked if each.joules and each.joules.keys() == each.times.keys()]:
        yield _energy(result, measured, record.info.default)
    if ranked:
        note = f"Each config's score{' by time' if result.joules else ''}, and the best up to then."
        yield _section("Best so far", note, charts.progress(result.trials))
        chart, table = _finalists(record, result, ranked)
        if not result.joules:  # the chart is of time, and would show a pick by energy as a loser
            yield chart
        yield from _parameters(result)
        yield table
        yield _workloads(result, ranked, record.info.weights)
    chart, table = _failures(result)
    yield chart
    if ranked:
        yield _usage(result, ranked)
    yield table


def _picks(result: Result) -> Iterator[str]:
    if timed := [each for each in result.picks if each.time]:
        note = "Solid: each workload's pick. Dashed: the default. Both are from the confirmation."
        yield _section("Time against size", note, charts.sizes(timed), wide=True)
    table = f'<div class="scrolls">{_table(*pick_rows(result))}</div>'
    yield _section("The pick for each workload", f"{shared_by_picks(result)}.", table, wide=True)


def _explanation(result: Result) -> Iterator[str]:
    known = dict([(label, each) for label, each in result.roofline.items() if each["share"]][:_MOST_BARS])
    if with_operations := {label: each for label, each in known.items() if each["rate"]}:
        yield _section("Roofline", "The line is the most that this device can do.", charts.roofline(with_operations))
    if known:
        note = "The least time that the memory or the arithmetic allows, over the time taken."
        yield _section("Distance to the limit", note, charts.shares_of_limit(known))
    sides = sides_of(result)
    for label, sentences in list(result.explanation.items())[:_MOST_PANELS]:
        header, rows = launch_rows(result, label, sides)
        kernels = {name: [e for e in result.kernels[side] if e["workload"] == label] for side, name in sides.items()}
        body = f'{charts.timeline(kernels)}<div class="scrolls">{_table(header, rows)}</div>' if rows else ""
        title = "Launches" if rows else "What is left"
        yield _section(f"{title} on {label}" if label else title, " ".join(sentences), body, wide=bool(rows))


def _energy(result: Result, measured: Sequence[Trial], default: Config | None) -> str:
    note = f"The {len(measured):,} configs whose energy was measured. None beats those on the front in both."
    if len(measured[0].joules) > 1:
        note += " Each figure is a sum over the workloads."
    chart = charts.energy_front(measured, result.best, default)
    return _section("Time against energy", note, chart, wide=True)


def _finalists(record: Record, result: Result, ranked: Sequence[Trial]) -> tuple[str, str]:
    """Return two sections: the chart of the best configs, and their table."""
    distinct = {trial.variant: trial for trial in reversed(ranked)}
    distinct |= {trial.variant: trial for trial in ranked if trial.config == result.best}
    ordered = sorted(distinct.values(), key=ranker(result.joules))
    shown = ordered[:_FINALISTS] + [trial for trial in ordered[_FINALISTS:] if trial.config == result.best]
    scores = [score_interval(record, trial) for trial in shown]
    picked = next((row for row, trial in enumerate(shown) if trial.config == result.best), None)
    names = [name for name, values in record.info.parameters.items() if len(values) > 1]
    further = figure_columns(shown)
    rows = [
        [
            f"#{row + 1} {_standing(trial, result)}",
            *(trial.config.get(name, "") for name in names),
            f"{each.value:.3f}x",
            f"{each.low:.3f} to {each.high:.3f}" if round(each.low, 3) < round(each.high, 3) else "",
            *(cells[row] for _, cells in further),
        ]
        for row, (trial, each) in enumerate(zip(shown, scores, strict=True))
    ]
    note = "With intervals for noise and one tick."
    if result.interval:
        note += " The verdict is from a fresh run after this race."
    listing = "Configs that build to the same code are listed once."
    if result.joules:
        listing += " The least energy comes first, and speedups are of time."
    table = _table(["", *names, "speedup", "interval", *(name for name, _ in further)], rows)
    return (
        _section("Finalists", note, charts.finalists(scores, picked)),
        _section("The finalists' configs", listing, table, wide=True),
    )


def _standing(trial: Trial, result: Result) -> str:
    if trial.config == result.best:
        return "pick"
    return "tie" if trial.config in result.ties else ""


def _parameters(result: Result) -> Iterator[str]:
    shares = dict(list(importance(result.trials).items())[:_MOST_BARS])
    if shares:
        note = "Each by itself, over the configs that passed."
        yield _section("Which parameters matter", note, charts.importance(shares))
    if len(shares) > 1:
        across, up, *_ = shares
        chart = charts.heat_map([trial for trial in result.trials if trial.config], across, up, result.best)
        yield _section(f"{across} and {up}", "The pick is framed. A blank was not tried, or failed.", chart)


def _workloads(result: Result, ranked: Sequence[Trial], in_order: Iterable[str]) -> str:
    shown = next((trial for trial in ranked if trial.config == result.best), ranked[0])
    confirmed = {label: seconds / result.times[label] for label, seconds in result.default_times.items()}
    labels = [label for label in in_order if label in shown.speedups][:_MOST_BARS]
    picked = {label: confirmed.get(label, shown.speedups[label]) for label in labels}
    lead = {
        label: max(each.speedups.get(label, 0.0) for each in result.trials) / shown.speedups[label] for label in labels
    }
    best = {label: picked[label] * lead[label] for label in labels}
    if shown.config != result.best:
        whose = "leader"
    elif result.picks:
        whose = "best config for all"
    else:
        whose = "pick"
    note = f"Bars: the {whose}. Diamonds: the fastest config for each."
    if len(shown.speedups) > _MOST_BARS:
        note += f" The first {_MOST_BARS} are shown."
    return _section("Speedup on each workload", note, charts.workloads(picked, best))


def _usage(result: Result, ranked: Sequence[Trial]) -> str:
    known = dict.fromkeys(name for trial in ranked for name in trial.usage)
    names = sorted(known, key=lambda name: name not in _FIRST_PANELS)[:_MOST_PANELS]
    if not names:
        return ""
    workload = max(ranked[0].times, key=ranked[0].times.__getitem__)
    place = f" on {workload}" if workload else ""
    note = f"The time of each config{place}. The large dot is the pick."
    return _section("Resources against time", note, charts.usage(ranked, names, workload, result.best), wide=True)


def _failures(result: Result) -> tuple[str, str]:
    """Return two sections: the chart of the failures, and their table."""
    if not (found := failures_by_cause(result.trials)):
        return _section("Failures by cause", "No config failed."), ""
    chart = charts.failures({status: sum(map(len, causes)) for status, causes in found.items()})
    rows = []
    for status, causes in found.items():
        for alike in causes[:_FINALISTS]:
            config, detail = alike[0]
            rows.append([status, f"{len(alike):,}", config.label, detail])
    table = _table(["cause", "configs", "first", "why"], rows)
    return (
        _section("Failures by cause", "None can be picked where it failed.", chart),
        _section("Why they failed", "The first of each kind.", table, wide=True),
    )
