"""A job's variants, best first, in the columns of CCCL's tables."""

import heapq
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from truetune.core.config import Config
from truetune.core.record import JobInfo, Record
from truetune.core.result import Result
from truetune.core.trial import Status, Trial
from truetune.report.terminal import facts_table, picks_table
from truetune.report.wording import figure_columns, name_of, named_ties, verdict_sentence
from truetune.space.ranges import variant_name
from truetune.stats.score import loses_too_much, rank, ranker
from truetune.stats.summary import summarize

UNCONFIRMED = "unconfirmed"
DEFAULT_TOP = 7
_TIES_SHOWN = 10
_BASE = Config()  # CCCL's name for the variant that sets no parameter
_TRIALS_PER_PIECE = 200
_encode = json.JSONEncoder(check_circular=False).encode


def analysis(record: Record) -> Result:
    """Return a record's result. If no pick was confirmed, the best config is shown, as unconfirmed."""
    result = summarize(record)
    if record.pick is not None:
        return result
    limit, eligible = record.info.max_slowdown, [each for each in result.trials if each.score and not each.partial]
    if limit is not None:
        eligible = [trial for trial in eligible if not loses_too_much(trial.speedups, limit)]
    best = min(eligible, key=rank, default=None)
    if best is None:
        return result
    default = next((each for each in result.trials if each.config == record.info.default and each.score), None)
    return replace(
        result,
        best=best.config,
        verdict=UNCONFIRMED,
        speedup=best.score if default else None,
        times=best.times,
        metrics=best.metrics,
        default_times=default.times if default else {},
    )


def json_pieces(result: Result, info: JobInfo, top: int | None, superseded: bool) -> Iterator[str]:
    """Yield the line that `analyze --json` prints, some trials at a time: the whole may take hundreds of megabytes."""
    coverage = {"tried": _tried(result, info), "size": info.size}
    head = replace(result, trials=()).to_dict() | {"coverage": coverage, "superseded": superseded}
    del head["trials"]
    yield _encode(head)[:-1] + ', "trials": ['
    trials = sorted(result.trials, key=ranker(result.joules))[:top]
    name = _namer(info.short_names) if info.short_names else None
    for start in range(0, len(trials), _TRIALS_PER_PIECE):
        shown = [trial.to_dict() for trial in trials[start : start + _TRIALS_PER_PIECE]]
        if name:
            for fields in shown:
                fields["variant"] = name(fields["config"])
        yield (", " if start else "") + _encode(shown)[1:-1]
    yield "]}\n"


def ranking(result: Result, info: JobInfo, top: int, superseded: bool) -> RenderableType:
    """Return a job's table, with its verdict and coverage."""
    notes = _notes(result, info)
    if superseded:
        notes.append(("superseded", "by a later tuning, shown above"))
    ranked = table(result, info.short_names, top, info.default)
    picks = [picks_table(result)] if result.picks else []
    return Group(Text(f"{result.job}:", style="bold"), ranked, facts_table(notes), *picks)


def table(
    result: Result, short_names: Mapping[str, str], top: int = DEFAULT_TOP, default: Config | None = _BASE
) -> Table:
    """Return the best `top` trials, and the default's and the pick's wherever they rank."""
    key = ranker(result.joules)
    trials = heapq.nsmallest(top, result.trials, key=key)
    wanted = default, result.best
    always = (trial for trial in result.trials if trial.config in wanted and trial not in trials)
    trials = [*trials, *sorted(always, key=key)]
    rows, further = Table(box=None, pad_edge=False), figure_columns(trials)
    rows.add_column("variant", overflow="fold")
    for name in ("score", "mins", "means", "maxs"):
        rows.add_column(name, justify="right", no_wrap=True)
    for name, _ in further:
        rows.add_column(Text(name), justify="right", overflow="fold")
    rows.add_column("")
    for row, trial in enumerate(trials):
        figures = ["-"] * 4 if trial.score is None else [f"{each:.6f}" for each in (trial.score, *_spread(trial))]
        figures += [cells[row] for _, cells in further]
        rows.add_row(*map(Text, (name_of(trial.config, short_names), *figures, _remark(trial, result, default))))
    return rows


def _namer(short_names: Mapping[str, str]) -> Callable[[Mapping[str, Any]], str]:
    """Return a function like `name_of` for one job. It fills a template, which is quicker for many configs."""
    template, values = variant_name(dict.fromkeys(short_names, "%s"), short_names), itemgetter(*short_names)
    macros = short_names.keys()
    return lambda config: template % values(config) if config.keys() == macros else name_of(config, short_names)


def _spread(trial: Trial) -> tuple[float, ...]:
    speedups = trial.speedups.values()
    return min(speedups), sum(speedups) / len(speedups), max(speedups)


def _remark(trial: Trial, result: Result, default: Config | None) -> str:
    remarks = {
        "base": bool(default) and trial.config == default,
        "pick": trial.config == result.best and result.verdict != UNCONFIRMED,
        "tie": trial.config in result.ties,
        "partial": trial.partial,
        trial.status.value: trial.status is not Status.OK,
    }
    return ", ".join(remark for remark, holds in remarks.items() if holds)


def _tried(result: Result, info: JobInfo) -> int:
    return sum(bool(trial.config) or not info.parameters for trial in result.trials)  # base is outside the space


def _notes(result: Result, info: JobInfo) -> list[tuple[str, str]]:
    verdict = verdict_sentence(result)
    if result.verdict == UNCONFIRMED:
        verdict = "unconfirmed: no fresh run has confirmed the best score, so it has no interval"
    notes = [("device", result.device)]
    if len(info.weights) == 1:
        notes += [("workload", label) for label in info.weights if label]
    notes.append(("verdict", verdict))
    if result.ties:
        notes.append(("ties", ", ".join(named_ties(result, info.short_names, _TIES_SHOWN))))
    notes.append(("verified", result.verified))
    if result.checked:
        notes.append(("checked", result.checked))
    return [*notes, ("coverage", _coverage(result, info))]


def _coverage(result: Result, info: JobInfo) -> str:
    tried = _tried(result, info)
    share = f"{tried:,} of {info.size:,} ({tried / info.size:.1%})" if info.size else f"{tried:,} of an unknown number"
    failures = Counter(trial.status for trial in result.trials if trial.status is not Status.OK)
    return ", ".join([share, *(f"{count:,} {status}" for status, count in failures.most_common())])
