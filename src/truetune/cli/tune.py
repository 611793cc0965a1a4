"""`truetune tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truetune.cli.flags import DEFAULT_STORE, Flags, with_flags
from truetune.core.errors import InputError


@with_flags
def tune(
    job: Annotated[Path, Argument(help="A Python file that defines `job` or a list `jobs`; or a T1 job.")],
    flags: Flags,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the space, what is screened, and the time.")] = False,
    arch: Annotated[str | None, Option(metavar="sm_90", help="The GPU to assume in a dry run.")] = None,
) -> None:
    """Tune a job file."""
    from truetune.cli.preloading import start_server_for_job

    if not (dry_run or flags.ray):
        start_server_for_job(job)

    from truetune.cli.jobfile import is_t1, jobs_in
    from truetune.cli.runner import options_from, run_jobs

    options_from(flags)  # so that a bad flag is not blamed on the job's file
    if arch and not dry_run:
        raise InputError("--arch goes with --dry-run. A tuning builds for the GPU that it runs on.")
    db = (flags.db or DEFAULT_STORE).absolute()
    from_t1 = is_t1(job)
    with jobs_in(job) as jobs:
        if from_t1:
            from truetune.cli.t1job import budgeted

            flags = budgeted(flags, job, jobs[0])
        if dry_run:
            from truetune.cli.preview import show_previews

            for each in (each for each in jobs if not callable(each.reference)):
                each.reference = None  # a kernel, which would need its device
            show_previews(jobs, flags, arch)
        else:
            run_jobs(jobs, flags, db)
