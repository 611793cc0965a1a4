"""Running a job file."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from truetune.cli.output import aside
from truetune.formats.files import holds_json
from truetune.model.errors import InputError, placed
from truetune.model.job import Job


def is_t1(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".json" or holds_json(path))


@contextmanager
def jobs_in(path: Path) -> Iterator[list[Job]]:
    """Give the jobs that a file defines. Inside the block, paths and imports start from that file's folder."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a Python file that defines `job`, or a T1 job in JSON.")
    file = Path(os.path.abspath(path))
    if is_t1(file):
        from truetune.cli.t1job import job_from

        with placed(path):
            yield [job_from(file)]
        return
    sys.path.insert(0, str(file.parent))
    try:
        with chdir(file.parent), placed(path):
            yield _run(file)
    finally:
        sys.path.remove(str(file.parent))


def _run(file: Path) -> list[Job]:
    try:
        with aside():
            defined = runpy.run_path(str(file), run_name="__truetune_job__")
    except InputError:
        raise
    except SyntaxError as error:
        raise InputError(f"line {error.lineno} of {Path(error.filename or file).name}: {error.msg}.") from None
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        raise InputError(f"{''.join(f'line {n}: ' for n in lines[-1:])}{type(error).__name__}: {error}") from None
    found: Any = defined.get("jobs", defined.get("job"))
    jobs = list(found) if isinstance(found, list | tuple) else [found]
    if not jobs or not all(isinstance(job, Job) for job in jobs):
        raise InputError("it must define `job`, a tt.Job, or `jobs`, a list of them.")
    return jobs
