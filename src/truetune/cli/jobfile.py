"""Running a job file."""

import inspect
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import truetune
from truetune.cases.job import Job
from truetune.cli.output import stdout_to_stderr
from truetune.core.errors import InputError, nearest, placed, suggest
from truetune.core.imports import on_import_path
from truetune.core.paths import similar_file
from truetune.formats.files import holds_json
from truetune.toolchain.sources import SUFFIXES
from truetune.workers.guessing import import_frameworks_of
from truetune.workers.users_file import UsersFile

_EXPORTED = "jobs", "job"
_WANTED = "Give a Python file that defines `job`, or a T1 job in JSON."


def is_t1(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".json" or holds_json(path))


@contextmanager
def jobs_in(path: Path, exact: bool = False) -> Iterator[list[Job]]:
    """Give the jobs that a file defines. Inside the block, paths and imports start from that file's folder."""
    with _defined_in(path) as jobs:
        yield [each._exact() for each in jobs] if exact else jobs


@contextmanager
def _defined_in(path: Path) -> Iterator[list[Job]]:
    if not path.is_file():
        hint = "" if path.is_dir() else similar_file(path)
        raise InputError(f"{path} is not a file.{hint or f' {_WANTED}'}")
    if path.suffix in SUFFIXES:
        raise InputError(f"{path} is a kernel, not a job. {_WANTED} It names the kernel, its space and its arguments.")
    if not is_t1(path) and b"\0" in path.read_bytes():
        raise InputError(f"{path} is not text. {_WANTED} A store goes after --db.")
    file = Path(os.path.abspath(path))
    if is_t1(file):
        from truetune.cli.t1job import job_from

        with placed(path):
            yield [job_from(file)]
        return
    with (
        on_import_path(str(file.parent), first=not _hides_a_module(file)),
        chdir(file.parent),
        placed(path),
        closing(UsersFile(file, "__truetune_job__", _EXPORTED)) as opened,
    ):
        yield _run(opened)


def _hides_a_module(file: Path) -> bool:
    """Return whether the job file, or one beside it, is named like a module that truetune or its workers may import."""
    beside = {module.name for module in pkgutil.iter_modules([str(file.parent)])}
    return not beside.isdisjoint(sys.modules) or PathFinder.find_spec(file.stem) is not None


def _run(opened: UsersFile) -> list[Job]:
    file = opened.path
    try:
        with stdout_to_stderr():
            import_frameworks_of(file)
            defined = opened.variables()
    except InputError:
        raise
    except SyntaxError as error:
        raise InputError(f"line {error.lineno} of {Path(error.filename or file).name}: {error.msg}.") from None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"line {lines[-1]}: " if lines else ""
        raise InputError(f"{place}{type(error).__name__}: {error}{_respelling(error)}") from None
    found: Any = defined.get("jobs", defined.get("job"))
    jobs = list(found) if isinstance(found, list | tuple) else [found]
    if not jobs or not all(isinstance(job, Job) for job in jobs):
        others = [name for name, value in defined.items() if isinstance(value, Job) and name != "job"]
        hint = f" Add the line: job = {others[0]}" if others and found is None else ""
        raise InputError(f"it must define `job`, a tt.Job, or `jobs`, a list of them.{hint}")
    return jobs


def _respelling(error: BaseException) -> str:
    """Return a hint if the error comes from a misspelt name or keyword of truetune's."""
    if isinstance(error, AttributeError) and error.obj is truetune and error.name:
        hint = nearest(error.name, dir(truetune))
        return f".{hint}" if hint else ""
    keyword = re.fullmatch(r"(\w+)\.__init__\(\) got an unexpected keyword argument '(\w+)'", str(error))
    if keyword and keyword[1] in dir(truetune):
        return f". {suggest(keyword[2], inspect.signature(getattr(truetune, keyword[1])).parameters)}"
    return ""
