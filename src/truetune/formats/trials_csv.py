"""Trials as CSV, with a row for each config and workload."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from truetune.core.record import Record
from truetune.core.trial import Status, Trial
from truetune.formats.marks import TRIAL_COLUMNS
from truetune.stats.score import scored_trials


def write_csv(records: Sequence[Record]) -> str:
    """Return the CSV. Parameters come first, then `time_ms` and `status`, so one job's file is a recorded space."""
    trials = [trial for record in records for trial in record.trials]
    parameters = list(dict.fromkeys(name for trial in trials for name in trial.config))
    usage = list(dict.fromkeys(name for trial in trials for name in trial.usage))
    metrics = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    has_energy = any(record.energy for record in records)
    own = [*TRIAL_COLUMNS, *usage, *(["joules"] if has_energy else [])]
    header = [f"parameter {name}" if name.lower() in own else name for name in parameters] + own
    header += [f"metric {name}" if name.lower() in own or name in header else name for name in metrics]
    rows: list[list[Any]] = [header]
    for record in records:
        for trial, label, outcome in _outcomes(record):
            joules = [trial.joules.get(label)] if has_energy else []
            figures = (trial.metrics.get(name, {}).get(label) for name in metrics)
            rows.append([*map(trial.config.get, parameters), *outcome, *map(trial.usage.get, usage), *joules, *figures])
    text = io.StringIO()
    csv.writer(text).writerows(map(_escaped, row) for row in rows)
    return text.getvalue()


def _outcomes(record: Record) -> Iterator[tuple[Trial, str, list[Any]]]:
    """Yield each trial on each workload, with its cells under `TRIAL_COLUMNS`."""
    info, pick = record.info, record.pick
    for trial in scored_trials(record):
        for label in info.workloads:
            failure = trial.failures.get(label, trial)
            if label not in trial.times and failure.status is Status.OK:
                continue
            time_ms = trial.times[label] * 1e3 if label in trial.times else None
            outcome = time_ms, failure.status.value, trial.speedups.get(label), trial.score, trial.partial
            is_pick = bool(pick and trial.config == pick.each.get(label, pick).best)
            detail = "" if trial.failures and time_ms else failure.detail  # the trial's own is about other workloads
            yield trial, label, [*outcome, is_pick, label, info.name, info.device, detail]


def _escaped(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
