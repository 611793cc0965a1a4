"""`tt.apply`: what `truetune run` does, from inside a program."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from truetune.core.paths import checked_path
from truetune.integrations.programs import hooks, summary
from truetune.integrations.programs.picks import picks_in
from truetune.integrations.programs.task import ProgramTask


def apply(picks: str | os.PathLike[str] = "truetune.db") -> AbstractContextManager[Any]:
    """Launch this process's Triton kernels, and those of the processes that it starts, with their picks.

    It holds from this call on. Used in a `with` statement, it is undone at the end. Then, or at exit, a summary goes to
    standard error. In a program under `truetune capture` or `truetune run`, or in a child of one that has called this,
    it does nothing.

    Args:
        picks: the store in which a capture was tuned, or a JSON file that `truetune export` made of that.
    """
    undo, pid = ExitStack(), os.getpid()
    if ProgramTask.of_this_process():
        return undo
    found = picks_in(Path(checked_path(picks, "picks")).expanduser())
    task = ProgramTask(tempfile.mkdtemp(prefix="truetune-"), picks=found)
    variables = task.publish()
    before = {name: os.environ.get(name) for name in variables}

    def end() -> None:
        hooks.follow(None)
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if os.getpid() == pid:  # a fork leaves the summary and the folder to its parent
            print(*summary.of_run(task, task.answers()), sep="\n", file=sys.stderr)
            shutil.rmtree(task.folder, ignore_errors=True)

    os.environ.update(variables)
    hooks.follow(task)
    undo.callback(end)
    atexit.register(undo.close)
    return undo
