"""`truetune tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truetune.cli.flags import DEFAULT_STORE, Flags, with_flags
from truetune.model.errors import InputError


@with_flags
def tune(
    job: Annotated[Path, Argument(help="A Python file that defines `job`, or a list `jobs`.")],
    flags: Flags,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the space, what is screened, and the time.")] = False,
    arch: Annotated[str | None, Option(metavar="sm_90", help="The GPU to assume in a dry run.")] = None,
) -> None:
    """Tune a job file."""
    from truetune.cli.jobfile import jobs_in

    if arch and not dry_run:
        raise InputError("--arch goes with --dry-run. A tuning builds for the GPU that it runs on.")
    db = (flags.db or DEFAULT_STORE).absolute()
    with jobs_in(job) as jobs:
        if dry_run:
            from truetune.cli.preview import show_previews

            show_previews(jobs, flags, arch)
        else:
            from truetune.cli.runner import run_jobs

            run_jobs(jobs, flags, db)
