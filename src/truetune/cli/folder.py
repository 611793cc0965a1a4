"""`truetune tune FOLDER`: the jobs of a capture, under one time limit."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from typer import Exit

from truetune.cases.job import Job
from truetune.cli.errors import BAD_INPUT, NO_PICK, show_error, warn
from truetune.cli.flags import Flags
from truetune.cli.jobfile import jobs_in
from truetune.cli.output import stdout_to_stderr
from truetune.cli.progress import progress_display
from truetune.cli.runner import options_from, session_for, show
from truetune.core.config import Config
from truetune.core.errors import InputError, MachineError
from truetune.core.result import Result
from truetune.engine.session.options import Options
from truetune.engine.session.session import Session
from truetune.integrations.programs.files import JOB, Entry, read_index
from truetune.space.space import Space

_DEFAULT_S = 30.0  # for each job, where neither a time limit nor a budget is given
_LEAST_S = 8.0  # a job that got less would end before it had tried much


def _entries_in(folder: Path) -> list[Entry]:
    """Return the jobs that the user has not removed, those with the most to gain first."""
    entries = [each for each in read_index(folder) if (folder / each.folder / JOB).exists()]
    if not entries:
        raise InputError(f"{folder} has no job left in it. Capture the program again.")
    return sorted(entries, key=lambda each: -sum(each.shares.values()))


def job_files_in(folder: Path) -> list[Path]:
    return [folder / each.folder / JOB for each in _entries_in(folder)]


def tune_folder(folder: Path, flags: Flags, db: Path, exact: bool, started: float) -> None:
    """Each job gets a part of the time that is left, by the square root of its share of the device's time.

    None gets more than the one before it, so the time that small spaces leave over is not all spent on a minor kernel.
    """
    entries, options = _entries_in(folder), options_from(flags)
    limit_s = flags.time_limit or (None if flags.budget else _DEFAULT_S * len(entries))
    weights = [math.sqrt(sum(each.shares.values())) or 0.01 for each in entries]
    saved: list[float] = []
    has_picks = has_errors = False
    with session_for(flags, db) as session:
        for index, entry in enumerate(entries):
            if limit_s is not None:
                left_s = started + limit_s - time.monotonic()
                if index and left_s < _LEAST_S / 2:
                    names = ", ".join(each.folder for each in entries[index:])
                    warn(f"no time was left for {names}. Any earlier picks of theirs stay. Raise --time-limit.")
                    break
                part_s = _part_of(max(left_s, 1.0), weights[index:])
                options = replace(options, time_limit=min(part_s, options.time_limit or math.inf))
            try:
                for job, result in _tuned(session, folder / entry.folder / JOB, options, exact):
                    show(result, flags.json)
                    has_picks |= result.is_picked
                    saved += _saved(job, result, entry.shares)
            except MachineError:
                raise
            except (InputError, MemoryError) as error:  # the other jobs are still tuned
                show_error(str(error) or f"{entry.folder}: out of memory")
                has_errors = True
    if saved:
        ending = f"The picks should save {sum(saved):.1%} of the time that was captured. Next: truetune run -- COMMAND"
    else:
        ending = "No pick is faster than the program's own setting."
    if has_picks:
        print(ending, file=sys.stderr if flags.json else sys.stdout)
    if has_errors or not has_picks:
        raise Exit(BAD_INPUT if has_errors else NO_PICK)


def _part_of(left_s: float, weights: Sequence[float]) -> float:
    """Return the first job's time. Up to half of what is left is shared equally, so that small jobs get their turn."""
    equal_s = min(_LEAST_S, left_s / 2 / len(weights))
    weighted_s = (left_s - equal_s * len(weights)) * weights[0] / sum(weights)
    return max(equal_s + weighted_s, min(left_s, _LEAST_S))


def _tuned(session: Session, file: Path, options: Options, exact: bool) -> list[tuple[Job, Result]]:
    found = []
    with jobs_in(file, exact) as jobs:
        for job in jobs:
            limit_s = options.time_limit and options.time_limit / len(jobs)
            with stdout_to_stderr(), progress_display() as progress:
                own = replace(options, time_limit=limit_s, first=_near_default(job.space), progress=progress)
                found += [(job, each) for each in session.tune(job, own)]
    return found


def _near_default(space: Space) -> list[Config]:
    """Return the configs to try first, since the program's own setting is seldom far off.

    The first change one parameter by a step or two. The rest raise one with three stages, as a larger tile often needs.
    """
    if (default := space.default) is None:
        return []

    def moved(steps: int) -> Iterator[Config]:
        for name, values in space.parameters.items():
            if 0 <= (place := list(values).index(default[name]) + steps) < len(values):
                yield Config(default | {name: values[place]})

    single = [each for steps in (1, -1, 2, -2) for each in moved(steps)]
    staged = [Config(each | {"num_stages": 3}) for steps in (1, 2) for each in moved(steps)]
    return [each for each in dict.fromkeys([*single, *staged]) if each in space]


def _saved(job: Job, result: Result, shares: Mapping[str, float]) -> Iterator[float]:
    """Yield the share of the device's time that each faster pick would save, if it gains as much in the program."""
    picks = {each.label: each for each in result.picks}
    for workload in job.workloads:
        pick = picks.get(workload.label, result)
        if pick.verdict == "faster" and pick.speedup and result.verified != "none":
            yield shares.get(workload.values.get("call", ""), 0.0) * (1 - 1 / pick.speedup)
