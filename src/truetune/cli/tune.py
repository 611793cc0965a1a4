"""`truetune tune`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truetune.cli.flags import DEFAULT_STORE, Flags, with_flags
from truetune.core.errors import InputError


@with_flags
def tune(
    job: Annotated[Path, Argument(help="A Python file that defines `job` or `jobs`; a T1 job; or a capture's folder.")],
    flags: Flags,
    exact: Annotated[bool, Option("--exact", help="Keep only configs that give the default's very bits.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the space, what is screened, and the time.")] = False,
    arch: Annotated[str | None, Option(metavar="sm_90", help="The GPU to assume in a dry run.")] = None,
) -> None:
    """Tune a job file, or the jobs of a capture."""
    from truetune.cli.preloading import start_server_for_job

    started = time.monotonic()
    if not (dry_run or flags.ray):
        start_server_for_job(job)

    from truetune.cli.jobfile import is_t1, jobs_in
    from truetune.cli.runner import options_from, run_jobs

    options_from(flags)  # so that a bad flag is not blamed on the job's file
    if arch and not dry_run:
        raise InputError("--arch goes with --dry-run. A tuning builds for the GPU that it runs on.")
    db = (flags.db or DEFAULT_STORE).absolute()
    if job.is_dir():
        from truetune.cli.folder import job_files_in, tune_folder  # a job file need not wait for these imports

        if not dry_run:
            tune_folder(job, flags, db, exact, started)
            return
    for file in job_files_in(job) if job.is_dir() else [job]:
        from_t1 = is_t1(file)
        with jobs_in(file, exact) as jobs:
            if from_t1:
                from truetune.cli.t1job import budgeted

                flags = budgeted(flags, file, jobs[0])
            if dry_run:
                from truetune.cli.preview import show_previews

                show_previews(jobs, flags, arch)
            else:
                run_jobs(jobs, flags, db)
