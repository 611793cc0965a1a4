"""Kernel Tuner's cache files."""

from dataclasses import replace
from typing import Any

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.notices import Kind, Notice
from truetune.core.record import JobInfo, Record
from truetune.core.trial import Status
from truetune.formats.files import member, values_of
from truetune.formats.foreign import Observation, record_of, timed, total
from truetune.space.space import require_few_parameters

_FAILURES = {"InvalidConfig": Status.SCREENED, "CompilationFailedConfig": Status.BUILD_FAILED}
_COSTS = ("compile_time", "verification_time", "benchmark_time", "strategy_time", "framework_time")
_MILLISECOND = 1e-3


def read_cache(document: dict[str, Any], name: str, device: str, notices: list[Notice]) -> list[Record]:
    """Return a cache's one job. `name` and `device` serve where the file gives none."""
    declared = member(document, "tune_params", dict, "the cache", {})
    names = [str(each) for each in member(document, "tune_params_keys", list, "the cache", list(declared))]
    if not names:
        raise InputError("the cache names no parameters. It needs tune_params_keys, as Kernel Tuner writes it.")
    require_few_parameters(len(names))
    objective = member(document, "objective", str, "the cache", "time")
    if objective.strip().lower() != "time":
        notices = [*notices, Notice(Kind.OTHER_OBJECTIVE, objective=objective)]
    parameters = {
        each: [values_of({each: value})[each] for value in member(declared, each, list, "tune_params", [])]
        for each in names
    }
    info = JobInfo(
        member(document, "kernel_name", str, "the cache", name),
        member(document, "device_name", str, "the cache", device),
        parameters=parameters,
    )
    entries = member(document, "cache", dict, "the file")
    found = [_observation(entry, names, objective, f'the entry "{key}"') for key, entry in entries.items()]
    return [record_of(info, found, notices)]


def _observation(entry: Any, names: list[str], objective: str, place: str) -> Observation:
    samples = member(entry, "times", list, place, [])
    if missing := [name for name in names if name not in entry]:
        raise InputError(f"{place} has no value for {missing[0]}. Fill it in, or remove the entry.")
    config = Config(values_of({name: entry[name] for name in names}))
    cost_s = total(map(entry.get, _COSTS)) * _MILLISECOND
    # In place of a figure, a failed entry has a name such as CompilationFailedConfig.
    named = (each for each in (entry.get(objective), entry.get("time")) if str(each).endswith("Config"))
    if failure := entry.get("__error__") or next(named, None):
        status = _FAILURES.get(str(failure), Status.LAUNCH_FAILED)
        return Observation(config, status, detail=f"Kernel Tuner recorded {failure}.", cost_s=cost_s)
    return replace(timed(config, entry.get("time"), samples, _MILLISECOND, place), cost_s=cost_s)
