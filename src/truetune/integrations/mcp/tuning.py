"""Tuning a job file in a process that ends with it."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.cli.jobfile import jobs_in
from truetune.cli.preloading import imports_for_job
from truetune.cli.progress import describe
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session
from truetune.integrations.mcp.answers import of_tuning
from truetune.workers.tuner import TunerProcess, TunerState, Waiting


def tune_file(job: str, db: str, options: Options, waiting: Waiting) -> list[dict[str, Any]]:
    with closing(TunerProcess([__name__, *imports_for_job(Path(job))])) as process:
        try:
            return process.call(waiting, _tune, Path(job), Path(db).absolute(), options)
        except CandidateError as error:
            raise InputError(f"while {job} was run, {error.failure.detail}") from None


def _tune(inside: TunerState, path: Path, db: Path, options: Options) -> list[dict[str, Any]]:
    options = replace(options, progress=lambda progress: inside.tell(f"{progress.job}: {describe(progress)}"))
    with jobs_in(path) as jobs, open_session(db) as session:
        return [of_tuning(result) for job in jobs for result in session.tune(job, options)]
