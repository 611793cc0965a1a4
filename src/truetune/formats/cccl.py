"""`cccl_meta_bench.db`, the results of CCCL's tuning scripts."""

import math
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.record import Baseline, JobInfo, Record
from truetune.core.text import decoded
from truetune.core.trial import Round, Status, Trial, altered
from truetune.core.workload import COMPILE_TIME, Workload, suite_job_name, suite_workload
from truetune.space.ranges import REGISTRY, count_variants, parse_registry, variant_values

_NOT_AXES = ("ctk", "cccl", "gpu", "variant", "elapsed", "center", "bw", "samples")
# Each table of exit codes, with the code that stands for a timeout there, and the status that any other failure gets.
_ENDINGS = (("builds", "424242", Status.BUILD_FAILED), ("runs", "42", Status.CRASHED))
_UNREADABLE = sqlite3.Error, OSError, UnicodeDecodeError  # the last, if SQLite's message quotes a damaged byte
_PASSED = Trial(Config(), Status.OK)

_State = tuple[str, Config]  # a subbench, and the values of its runtime axes
_Centers = dict[str, tuple[float]]  # each variant's median time, which CCCL calls its center


@dataclass(frozen=True)
class _Job:
    ctk: str
    revision: str
    gpu: str
    point: Config  # the values of its compile-time axes


@dataclass
class _Rows:
    """One job's median times, by state and then by variant, in the file's order. Each median is one sample."""

    centers: dict[_State, _Centers] = field(default_factory=lambda: defaultdict(dict))
    variants: dict[str, str] = field(default_factory=dict)  # interns the names, to save memory


def is_cccl_database(path: Path) -> bool:
    try:
        with closing(_connect(path)) as connection:
            return not _tables(connection).isdisjoint(("subbenches", "builds"))
    except _UNREADABLE:
        return False


def read_cccl(path: Path) -> list[Record]:
    """Return a record for each benchmark, compile-time workload, GPU and version. The file is never changed."""
    try:
        with closing(_connect(path)) as connection:
            return list(_records(connection, _sizes(path.with_name(REGISTRY))))
    except _UNREADABLE as error:
        raise InputError(
            f"{path} cannot be read as CCCL's results ({error}). Copy it again once its run ends."
        ) from None


def _connect(path: Path) -> sqlite3.Connection:
    with path.open("rb") as file:
        has_write_ahead_log = file.read(19)[18:] == b"\2"
    idle = has_write_ahead_log and not os.path.exists(f"{path}-wal")  # opening it as usual would leave side files
    return sqlite3.connect(path.absolute().as_uri() + ("?immutable=1" if idle else "?mode=ro"), uri=True)


def _tables(connection: sqlite3.Connection) -> set[str]:
    return {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _sizes(registry: Path) -> dict[str, int]:
    """Return the size of each benchmark's space, which only the build folder's registry knows."""
    try:
        benchmarks = parse_registry(decoded(registry.read_bytes(), "replace"), str(registry))
    except (OSError, InputError):
        return {}
    return {name: count_variants(ranges) for name, ranges in benchmarks.items() if ranges}


def _records(connection: sqlite3.Connection, sizes: Mapping[str, int]) -> Iterator[Record]:
    tables, subbenches = _tables(connection), defaultdict(list)
    query = "SELECT algorithm, bench FROM subbenches ORDER BY rowid"
    listed = connection.execute(query).fetchall() if "subbenches" in tables else []
    for benchmark, subbench in listed:
        if f"{benchmark}.{subbench}" in tables:
            subbenches[str(benchmark)].append(str(subbench))
    failures = _failures(connection, tables)
    for benchmark, names in sorted(subbenches.items()):
        jobs: dict[_Job, _Rows] = defaultdict(_Rows)
        for subbench in names:
            _read_table(connection, f"{benchmark}.{subbench}", subbench, jobs)
        several_versions = len({(job.ctk, job.revision) for job in jobs}) > 1
        for job, rows in jobs.items():
            device = f"{job.gpu}, CUDA {job.ctk}, CCCL {job.revision}" if several_versions else job.gpu
            failed = failures[job.ctk, job.revision, benchmark]
            yield _record(suite_job_name(benchmark, job.point), device, rows, failed, sizes.get(benchmark))


def _read_table(connection: sqlite3.Connection, table: str, subbench: str, jobs: dict[_Job, _Rows]) -> None:
    """Add a subbench's times to `jobs`. Many rows share a job and a state, so those are worked out only once."""
    columns = [row[1] for row in connection.execute(f"PRAGMA table_info({_quoted(table)})")]
    axes = [name for name in columns if name not in _NOT_AXES]
    chosen = ", ".join(["variant, center, ctk, cccl, gpu", *map(_quoted, axes)])
    places: dict[tuple[str, ...], tuple[dict[str, str], _Centers]] = {}
    for row in connection.execute(f"SELECT {chosen} FROM {_quoted(table)} ORDER BY rowid"):
        place = row[2:]
        if (found := places.get(place)) is None:
            ctk, revision, gpu, *values = map(str, place)
            point = Config(each for each in zip(axes, values, strict=True) if COMPILE_TIME in each[0])
            state = Config(each for each in zip(axes, values, strict=True) if COMPILE_TIME not in each[0])
            rows = jobs[_Job(ctk, revision, gpu, point)]
            found = places[place] = rows.variants, rows.centers[subbench, state]
        variants, centers = found
        name, center = str(row[0]), row[1]
        variant = variants.setdefault(name, name)
        if isinstance(center, (float, int)) and 0 < center < math.inf:
            centers[variant] = (center,)


def _failures(connection: sqlite3.Connection, tables: set[str]) -> dict[tuple[str, str, str], dict[str, Trial]]:
    """Return the failed variants by toolkit, revision and benchmark. The file does not say on which workload."""
    failures: dict[tuple[str, str, str], dict[str, Trial]] = defaultdict(dict)
    for table, timeout, status in _ENDINGS:
        if table not in tables:
            continue
        query = f"SELECT ctk, cccl, bench, code FROM {table} WHERE code != '0'"
        for ctk, revision, label, code in connection.execute(query):
            ending = "ran past its limit" if str(code) == timeout else f"ended with status {code}"
            parts = str(label).split(".")
            for cut in range(len(parts) - 1, 0, -1):  # a benchmark's name has dots too
                variant = ".".join(parts[cut:])
                if (config := variant_values(variant)) is None:
                    break
                trial = Trial(config, Status.TIMEOUT if str(code) == timeout else status, f"its {table[:-1]} {ending}.")
                failures[str(ctk), str(revision), ".".join(parts[:cut])][variant] = trial
    return failures


def _workloads(rows: _Rows) -> dict[_State, Workload]:
    """Return the workloads on which base, the default variant, was measured.

    Weights depend on the order in which axis values were declared. The file lacks that, so the order of its rows is
    used.
    """
    states = [state for state, centers in rows.centers.items() if "base" in centers]
    declared: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for subbench, values in states:
        for name, value in values.items():
            if value not in declared[subbench][name]:
                declared[subbench][name].append(value)
    several = len(declared) > 1
    return {state: suite_workload(state[0] if several else None, state[1], declared[state[0]]) for state in states}


def _record(name: str, device: str, rows: _Rows, failed: Mapping[str, Trial], size: int | None) -> Record:
    workloads = _workloads(rows)
    measured = {workload.label: rows.centers[state] for state, workload in workloads.items()}
    trials = [_trial(variant, measured) for variant in rows.variants]
    trials += [trial for variant, trial in failed.items() if variant not in rows.variants]
    parameters: dict[str, set[int | str]] = defaultdict(set)
    for trial in trials:
        for short, value in trial.config.items():
            parameters[short].add(value)
    info = JobInfo(
        name,
        device,
        parameters={short: sorted(values) for short, values in parameters.items()},
        size=size,
        default=Config(),
        weights={workload.label: workload.weight for workload in workloads.values()},
        workloads={workload.label: workload.values for workload in workloads.values()},
        short_names={short: short for short in parameters},
    )
    rounds = [Round(label, "0", "base", centers) for label, centers in measured.items()]
    return Record(info, Baseline(Config(), "base", list(measured), "none") if measured else None, trials, rounds)


def _trial(variant: str, measured: Mapping[str, _Centers]) -> Trial:
    try:
        config = Config(map(_value, variant.split(".")))
    except ValueError:
        config = Config() if variant == "base" else Config(variant=variant)
    for label, centers in measured.items():
        if variant not in centers:
            return Trial(config, Status.LAUNCH_FAILED, f"it has no time on {label or 'its workload'}, unlike base.")
    return altered(_PASSED, config=config, variant=variant)


@lru_cache(maxsize=4096)
def _value(part: str) -> tuple[str, int]:
    """Return the short name and value in a part of a variant's name, such as `tpb_256`, or raise `ValueError`."""
    (value,) = (variant_values(part) or {}).items()
    return value
