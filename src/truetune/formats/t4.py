"""T4, the open format for tuning results.

A T4 file describes one problem. Ours can hold several, because each result also names its `job`, `device` and
`workload`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.core.notices import Notice
from truetune.core.record import JobInfo, Record
from truetune.core.trial import Status, Trial
from truetune.core.workload import Workload
from truetune.formats.files import are_whole, brief, member, values_of
from truetune.formats.foreign import Observation, record_of, timed, total
from truetune.formats.marks import T4_START
from truetune.stats.score import scored_trials

_STATUSES = {
    "correct": Status.OK,
    "constraints": Status.SCREENED,
    "compile": Status.BUILD_FAILED,
    "runtime": Status.LAUNCH_FAILED,
    "timeout": Status.TIMEOUT,
    "correctness": Status.WRONG,
}
_INVALIDITIES = {status: word for word, status in _STATUSES.items()} | {Status.CRASHED: "runtime"}
_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_UNITS |= {"seconds": 1.0, "milliseconds": 1e-3, "miliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_COSTS = ("compilation", "compilation_time", "framework", "search_algorithm", "validation")


def read_t4(document: dict[str, Any], name: str, device: str, notices: list[Notice]) -> list[Record]:
    """Return a record for each problem in the results. `name` and `device` serve where they give none."""
    metadata = member(document, "metadata", dict, "the file", {})
    unit_s = _unit(member(metadata, "timeunit", str, "metadata", "ms"), "timeunit")
    problems = defaultdict(list)
    for number, result in enumerate(member(document, "results", list, "the file"), 1):
        place = f"result {number}"
        workload = Config(values_of(member(result, "workload", dict, place, {})))
        problem = member(result, "job", str, place, name), member(result, "device", str, place, device), workload
        problems[problem].append(_observation(result, workload, unit_s, place))
    fractional = {axis for *_, workload in problems for axis, value in workload.items() if not are_whole([value])}
    records = []
    for (job, where, given), found in (problems or {(name, device, Config()): []}).items():
        workload = Config({axis: value if axis in fractional else int(value) for axis, value in given.items()})
        label = Workload(workload).label
        records.append(
            record_of(JobInfo(job, where, weights={label: 1.0}, workloads={label: workload}), found, notices)
        )
    return records


def _unit(word: str, place: str) -> float:
    if (unit_s := _UNITS.get(word.strip().lower())) is None:
        raise InputError(f"{place} is {brief(word)}, which is not a unit of time. Use milliseconds, for example.")
    return unit_s


def _observation(result: Any, workload: Config, unit_s: float, place: str) -> Observation:
    values = values_of(member(result, "configuration", dict, place))
    config = Config({name: value for name, value in values.items() if name not in workload})
    times, word = member(result, "times", dict, place, {}), member(result, "invalidity", str, place)
    samples = member(times, "runtimes", list, f"the times of {place}", [])
    if (status := _STATUSES.get(word.strip().lower())) is None:
        raise InputError(f"the invalidity of {place} is {brief(word)}. {suggest(word, _STATUSES)}")
    cost_s = total([*map(times.get, _COSTS), *samples]) * unit_s
    measurement = _time_measurement(result, place)
    time = measurement.get("value")
    if status is Status.OK and str(time).endswith("Config"):  # Kernel Tuner's name for a failure
        status = Status.LAUNCH_FAILED
    if status is not Status.OK:
        detail = member(result, "detail", str, place, f"the file records {time if isinstance(time, str) else word}.")
        return Observation(config, status, detail=detail, cost_s=cost_s)
    own = member(measurement, "unit", str, f"the time of {place}", "")
    scale = _unit(own, f"the unit of {place}") / unit_s if own.strip() else 1
    if isinstance(time, list):
        time = total(time) / max(len(time), 1)
    if isinstance(time, float) or (type(time) is int and abs(time) < 2**63):  # `timed` refuses any other value
        time *= scale
    return replace(timed(config, time, samples, unit_s, place), cost_s=cost_s)


def _time_measurement(result: dict[str, Any], place: str) -> dict[str, Any]:
    """Return the measurement called `time` or, if there is none, an objective that is a time."""
    listed = member(result, "measurements", list, place, [])
    named = {member(each, "name", str, f"a measurement of {place}", "").strip().lower(): each for each in listed[::-1]}
    objectives = [str(each).strip().lower() for each in member(result, "objectives", list, place, [])]
    timelike = [
        name
        for name in objectives
        if name in named and ("time" in name or "duration" in name or str(named[name].get("unit")) in _UNITS)
    ]
    return next((named[name] for name in ("time", *timelike) if name in named), {})


def write_t4(records: Sequence[Record]) -> str:
    """Return the trials as T4: a result for each config and workload, one a line."""
    results = ",\n".join(json.dumps(result) for record in records for result in _results(record))
    return f"{T4_START}\n{results}\n]}}\n"


def _results(record: Record) -> Iterator[dict[str, Any]]:
    info = record.info
    latest = {(round.workload, variant): each for round in record.rounds for variant, each in round.samples.items()}
    verified = (
        record.baseline is not None
        and record.baseline.verified != "none"
        and not (record.pick and record.pick.is_blind)
    )
    for trial in scored_trials(record):
        for label, workload in info.workloads.items():
            outcome = trial.failures.get(label, trial)
            if outcome.status is Status.OK and label not in trial.times:
                continue
            yield {
                "configuration": trial.config | dict(workload if len(info.workloads) > 1 else {}),
                "invalidity": _INVALIDITIES.get(outcome.status, "correctness"),
                "correctness": int(verified and outcome.status is Status.OK),
                "objectives": ["time"],
                "measurements": _measurements(trial, label, outcome.status),
                "times": {"runtimes": [each * 1e3 for each in latest.get((label, trial.variant), ())]},
                "job": info.name,
                "device": info.device,
                "workload": workload,
                "detail": "" if trial.failures and outcome is trial else outcome.detail,
            }


def _measurements(trial: Trial, workload: str, status: Status) -> list[dict[str, Any]]:
    time = trial.times[workload] * 1e3 if workload in trial.times else status.value
    usage = [{"name": name, "value": value, "unit": ""} for name, value in trial.usage.items()]
    further = [("energy", trial.joules, "J"), *((name, values, "") for name, values in trial.metrics.items())]
    figures = [
        {"name": name, "value": each[workload], "unit": unit} for name, each, unit in further if workload in each
    ]
    return [{"name": "time", "value": time, "unit": "ms"}, *usage, *figures]
