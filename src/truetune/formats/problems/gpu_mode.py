"""A task of GPU MODE: its files, and the keywords of `generate_input` for each test and benchmark."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.core.errors import InputError, placed
from truetune.core.workload import MAX_WORKLOADS
from truetune.formats.files import brief, read_text
from truetune.formats.problems.members import Members, require_distinct_files

REFERENCE = "reference.py"
_SUBMISSION = "@SUBMISSION@"
_READ = "files", "lang", "tests", "benchmarks", "multi_gpu"
_FOR_THE_SITE = "description", "config", "templates", "gpus", "ranking_by"
_TIMEOUTS = "test_timeout", "benchmark_timeout", "ranked_timeout"

Keywords = Mapping[str, Any]


@dataclass(frozen=True)
class GpuModeTask:
    files: Mapping[str, Path]  # by the name under which they are imported
    tests: tuple[Keywords, ...]
    benchmarks: tuple[Keywords, ...]


def read_task(path: Path) -> GpuModeTask:
    with placed(path):
        return task_from(_parsed(read_text(path, whole=True)), path.absolute().parent)


def _parsed(text: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise InputError("reading a task needs PyYAML. Install truetune[problems].") from None
    try:
        has_alias = any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text))
        if not has_alias:  # a few lines of aliases can stand for gigabytes
            return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        place = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise InputError(f"it is not YAML: {error.problem}{place}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:  # as from `!!bool 2`
        raise InputError(f"it is not YAML: {' '.join(str(error).split())[:200]}.") from None
    raise InputError("it uses an alias (*name), which is not supported. Write the values out.")


def task_from(document: Any, folder: Path) -> GpuModeTask:
    found = Members(document, "the task", (*_READ, *_FOR_THE_SITE, *_TIMEOUTS))
    found.choice("lang", ["py"], "py")
    if found.get("multi_gpu", bool, False):
        raise InputError("the task has multi_gpu, which is not supported.")
    listed = [Members(each, f"file {n}", ("name", "source")) for n, each in enumerate(found.get("files", list), 1)]
    names = [each.path_inside("name") for each in listed]
    require_distinct_files(names, "the files")
    sources = {name: each.get("source", str) for name, each in zip(names, listed, strict=True)}
    submissions = [name for name, source in sources.items() if source == _SUBMISSION]
    if len(submissions) != 1:
        raise InputError(f"exactly one of the files must have the source {_SUBMISSION}.")
    files = {name: folder / source for name, source in sources.items() if source != _SUBMISSION}
    if REFERENCE not in files:
        raise InputError(f"none of the files is named {REFERENCE}.")
    if missing := [name for name, file in files.items() if not os.path.isfile(file)]:
        raise InputError(f"the source of {missing[0]} is {files[missing[0]]}, which is not a file.")
    tests, benchmarks = (_cases(found.get(name, list, []), name) for name in ("tests", "benchmarks"))
    if not (tests or benchmarks):
        raise InputError("the task has neither tests nor benchmarks.")
    return GpuModeTask(files, tests, benchmarks)


def _cases(listed: list[Any], member: str) -> tuple[Keywords, ...]:
    if len(listed) > MAX_WORKLOADS:
        raise InputError(f"there are more than {MAX_WORKLOADS:,} {member}. Keep the ones that matter.")
    return tuple(_keywords(each, f"entry {number} of {member}") for number, each in enumerate(listed, 1))


def _keywords(entry: Any, place: str) -> Keywords:
    """Return the keywords of one test or benchmark. A list becomes a tuple, as it does in GPU MODE's harness."""
    if not isinstance(entry, dict) or not all(isinstance(name, str) and name.isidentifier() for name in entry):
        raise InputError(f"{place} must be the keywords of generate_input, such as {{size: 1024, seed: 1}}.")
    for name, value in entry.items():
        if not all(isinstance(each, int | float | str) for each in (value if isinstance(value, list) else [value])):
            raise InputError(f"{name} in {place} is {brief(value)}. It must be a number, a text or a list of those.")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in entry.items()}
