"""`truetune capture`."""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from truetune.cli.errors import warn
from truetune.core.errors import InputError

Command = Annotated[list[str], Argument(metavar="-- COMMAND ...", help="Any command that runs Python.")]


def capture(
    command: Command,
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="For the jobs.")] = Path("captured"),
) -> None:
    """Run a program, rank its kernels, and write jobs for those that can be tuned."""
    from truetune.integrations.programs import folder, summary
    from truetune.integrations.programs.command import run_under
    from truetune.integrations.programs.task import ProgramTask

    target = output.resolve()
    folder.require_replaceable(output)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(f"{output} cannot be made: {error.strerror}. Choose another folder with -o.") from None
    with scratch as name:
        task = ProgramTask(name, captures=True)
        status = run_under(task, command)
        found = folder.merged(task.answers(), Path(name))
        if not (found.kinds or found.others):
            warn("no kernel was seen. The command must launch some from Python 3.11 or later, without -E, -I or -S.")
            raise Exit(status)
        (draft := Path(name, "jobs")).mkdir(mode=0o700)
        folder.write_jobs(found, Path(name), draft)
        if any(each.job for each in found.kinds):
            try:
                folder.require_replaceable(output)
            except InputError as error:  # it has changed while the program ran, and neither may be lost
                target = output = Path(tempfile.mkdtemp(prefix=f"{target.name}-", dir=target.parent))
                warn(f"{error} The jobs go to {output}.")
            if target.exists():
                shutil.rmtree(target)
            draft.rename(target)
    print("", *summary.of_capture(found, shlex.quote(str(output))), sep="\n", file=sys.stderr)
    raise Exit(status)
