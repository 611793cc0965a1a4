"""`truetune tune --dry-run`."""

import json
from collections.abc import Iterable

import typer

from truetune.cases.job import Job
from truetune.cli.errors import NO_PICK, show_error, warn
from truetune.cli.flags import Flags
from truetune.cli.output import stdout_to_stderr
from truetune.cli.runner import options_from
from truetune.core.units import duration
from truetune.engine.explore.preview import Preview, preview


def show_previews(jobs: Iterable[Job], flags: Flags, arch: str | None) -> None:
    """Exits with status 1 if, for one of the jobs, no sample build works."""
    all_build = True
    for job in jobs:
        if not callable(job.reference):
            job.reference = None  # it may be a kernel, which would need its device
        with stdout_to_stderr():
            found = preview(job, options_from(flags), arch)
        print(json.dumps(found.to_dict()) if flags.json else "\n".join(_lines(found)))
        for warning in found.warnings:
            warn(warning)
        all_build &= not found.nothing_builds
        if found.nothing_builds:
            show_error(f"every sample build of {found.job} failed, so a tuning may find nothing.")
    if not all_build:
        raise typer.Exit(NO_PICK)


def _lines(found: Preview) -> list[str]:
    size = f"{found.size:,} configs" if found.size else "too many configs to count"
    among = "" if found.examined == found.size else f" of a sample of {found.examined:,}"
    lines = [f"{found.job} for {found.device}: {size}", f"{found.screened:,}{among} screened before any build"]
    lines += [f"  {each.count:,} such as {each.config.label}: {each.detail}" for each in found.reasons]
    lines += [f"A sample build failed. {failure}" for failure in found.failures]
    if found.nothing_builds:
        return lines
    if found.build_s is not None:
        lines.append(f"One build takes about {duration(found.build_s)}, and {found.jobs} run at a time.")
    if found.estimated_s is not None:
        lines.append(
            f"Estimated time: {duration(found.estimated_s)} for {found.builds:,} builds, plus the kernel's own."
        )
    return lines
