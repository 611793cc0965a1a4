"""Trials as CSV, with a row for each config and workload."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from truetune.core.record import Record
from truetune.core.trial import Status
from truetune.stats.score import scored_trials

_OWN = ("time_ms", "status", "speedup", "score", "partial", "pick", "workload", "job", "device", "detail")


def write_csv(records: Sequence[Record]) -> str:
    """Parameters come first and then `time_ms` and `status`, so that one job's file is a recorded space."""
    trials = [trial for record in records for trial in record.trials]
    parameters = list(dict.fromkeys(name for trial in trials for name in trial.config))
    usage = list(dict.fromkeys(name for trial in trials for name in trial.usage))
    header = [f"parameter {name}" if name.lower() in (*_OWN, *usage) else name for name in parameters]
    rows = [[*header, *_OWN, *usage], *(row for record in records for row in _rows(record, parameters, usage))]
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _rows(record: Record, parameters: Sequence[str], usage: Sequence[str]) -> Iterator[list[Any]]:
    info, pick = record.info, record.pick
    for trial in scored_trials(record):
        for label in info.workloads:
            failure = trial.failures.get(label, trial)
            if label not in trial.times and failure.status is Status.OK:
                continue
            time_ms = trial.times[label] * 1e3 if label in trial.times else None
            outcome = time_ms, failure.status.value, trial.speedups.get(label), trial.score, trial.partial
            is_pick = pick and trial.config == pick.each.get(label, pick).best
            place = bool(is_pick), label, info.name, info.device, "" if trial.failures and time_ms else failure.detail
            yield [*map(trial.config.get, parameters), *outcome, *place, *map(trial.usage.get, usage)]


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
