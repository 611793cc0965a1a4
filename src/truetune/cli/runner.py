"""What every tuning command does once it has its jobs."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Literal

import typer

from truetune.cases.job import Job
from truetune.cli.errors import NO_PICK, warn
from truetune.cli.flags import Flags
from truetune.cli.output import show_plainly, stdout_to_stderr
from truetune.cli.progress import progress_display
from truetune.core.errors import InputError
from truetune.core.result import Result
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session, open_session


def run_jobs(jobs: Iterable[Job], flags: Flags, db: Path | None, after: Callable[[Result], None] | None = None) -> None:
    """Tune each job and print its result. Exits with status 1 if one of them has no pick."""
    options, all_picked = options_from(flags), True
    with session_for(flags, db) as session:
        for job in jobs:
            with stdout_to_stderr(), progress_display() as progress:
                results = session.tune(job, replace(options, progress=progress))
            for result in results:
                show(result, flags.json)
                if after and not flags.json:
                    after(result)
                all_picked &= result.is_picked
    if not all_picked:
        raise typer.Exit(NO_PICK)


@contextmanager
def session_for(flags: Flags, db: Path | None) -> Iterator[Session]:
    with ExitStack() as stack:
        with stdout_to_stderr():  # Ray's processes inherit the streams
            session = stack.enter_context(open_session(db, flags.ray))
        yield session


def options_from(flags: Flags) -> Options:
    """Each option comes from the flag of its name."""
    shared = {each.name: getattr(flags, each.name) for each in fields(Options) if hasattr(flags, each.name)}
    shared["devices"] = _devices(flags.devices)
    return Options(**shared)


def _devices(text: str | None) -> list[int] | Literal["all"] | None:
    if text is None:
        return None
    if text == "all":
        return "all"
    if not all(each.strip().isdecimal() for each in text.split(",")):
        raise InputError(f"--devices must be all, or numbers such as 0,1,2, not {text!r}.")
    return [int(each) for each in text.split(",")]


def show(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()), flush=True)
    else:
        from truetune.report.terminal import summary

        show_plainly(summary(result))
    for warning in result.warnings:
        warn(warning)
