"""Any file of results, as records."""

import re
from pathlib import Path

from truetune.core.errors import InputError, placed
from truetune.core.notices import Kind, Notice, sentences
from truetune.core.record import JobInfo, Record
from truetune.formats.cccl import is_cccl_database, read_cccl
from truetune.formats.files import holds_json, read_json, read_text
from truetune.formats.foreign import Observation, record_of
from truetune.formats.kernel_tuner import read_cache
from truetune.formats.recorded import RecordedOutcome, RecordedSpace, names_in, read_recording
from truetune.formats.t4 import read_t4
from truetune.stats.score import scored_trials
from truetune.store import Store

_SQLITE = b"SQLite format 3\0"
_HEAD = 20_000  # bytes that are searched for a CSV header, if the file's name does not tell its format


def read_records(path: Path) -> list[Record]:
    """Return the jobs in a file, the most recently tuned first. The format is told from the content."""
    if path.is_fifo():
        raise InputError(f"{path} is a pipe. Save it to a file and give that; a gzipped one is read as it is.")
    if _is_json(path):
        with placed(path):
            return _from_json(path)
    if _is_csv(path):
        found = read_recording(path)
        rows = [
            Observation(config, each.status, each.seconds, detail="" if each.seconds else "so it was recorded.")
            for config, each in found.outcomes.items()
        ]
        return [record_of(JobInfo(found.kernel, found.device, size=len(rows)), rows)]
    if path.is_file() and is_cccl_database(path):
        return read_cccl(path)
    if path.suffix == ".py" and _is_text(path):
        raise InputError(f"{path} holds no results. Give the store that its tuning wrote, such as truetune.db.")
    with Store(path, read_only=True) as store:
        return [job.record() for job in store.jobs()]


def read_replayable(path: Path) -> tuple[RecordedSpace, list[str]]:
    """Return the one search space in a recorded CSV, a T4 file or a Kernel Tuner cache, with warnings."""
    if not _is_json(path):
        return read_recording(path), []
    with placed(path):
        record, *others = _from_json(path)
        if others:
            raise InputError(f"it holds {len(others) + 1} jobs or workloads, and a replay takes one. Give one of them.")
        if not record.trials:
            raise InputError("it holds no results, so there is nothing to replay.")
    outcomes = {each.config: RecordedOutcome(each.status, *each.times.values()) for each in scored_trials(record)}
    warnings = sentences(record.pick.notices if record.pick else ())
    return RecordedSpace(record.info.name, record.info.device, outcomes), warnings


def _is_text(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE)) != _SQLITE


def _is_csv(path: Path) -> bool:
    if not _is_text(path):
        return False
    try:
        return path.suffix.lower() in (".csv", ".tsv", ".gz") or "time_ms" in read_text(path, _HEAD).lower()
    except InputError:
        return False


def _is_json(path: Path) -> bool:
    """Return whether a file is JSON by its content or, in case its start is damaged, by its name."""
    return _is_text(path) and (holds_json(path) or path.name.lower().endswith((".json", ".json.gz")))


def _from_json(path: Path) -> list[Record]:
    document, cut = read_json(path, growing=("cache", "results"))
    if "cache" not in document and "results" not in document:
        if "ConfigurationSpace" in document:
            raise InputError("it is a T1 job, which holds no results. Run it with truetune tune.")
        raise InputError("it has neither the `results` of a T4 file nor the `cache` of Kernel Tuner. Check the path.")
    name, device = names_in(Path(re.sub(r"\.(t4|cache)\b", "", path.name, flags=re.IGNORECASE)))
    read = read_cache if "cache" in document else read_t4
    return read(document, name, device, [Notice(Kind.FILE_CUT_OFF)] if cut else [])
