"""`truetune run`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from truetune.cli.capture import Command
from truetune.cli.errors import warn
from truetune.cli.flags import DEFAULT_STORE
from truetune.core.errors import InputError


def run(
    command: Command,
    picks: Annotated[Path, Option(metavar="FILE", help="A store, or picks exported as JSON.")] = DEFAULT_STORE,
    measure: Annotated[
        bool, Option("--measure", help="Time each pick against the program's own setting, and withdraw any that loses.")
    ] = False,
) -> None:
    """Run a program with the picks for its captured kernels."""
    from truetune.integrations.programs import summary
    from truetune.integrations.programs.command import run_under
    from truetune.integrations.programs.picks import picks_in, withdraw
    from truetune.integrations.programs.task import ProgramTask

    if not (found := picks_in(picks)):
        warn(f"{picks} has no verified pick for a captured kernel, so the program runs as it is written.")
    with tempfile.TemporaryDirectory(prefix="truetune-", ignore_cleanup_errors=True) as folder:
        task = ProgramTask(folder, measures=measure, picks=found)
        status = run_under(task, command)
        journals = task.answers()
    print("", *summary.of_run(task, journals), sep="\n", file=sys.stderr)
    if measure:
        print(*summary.of_measuring(task, journals), sep="\n", file=sys.stderr)
        lost = [found[number] for number, each in summary.measured(journals).items() if each.loses]
        try:
            if lost:
                withdraw(picks, {(each["name"], each["device"], each["call"]) for each in lost})
        except InputError as error:
            warn(f"no pick could be withdrawn: {error}")
    raise Exit(status)
