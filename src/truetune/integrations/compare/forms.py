"""Which form a comparison's files are in."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from truetune.core.errors import InputError
from truetune.integrations.compare.task import Setup, Task, named
from truetune.workers.guessing import frameworks_of


def files_of(setup: Setup, news: Sequence[str]) -> list[Path]:
    """Return the files that are named. One that is missing is an error."""
    return [named(each)[0] for each in (setup.old, *news, setup.arguments, setup.reference) if each]


def imports_for(setup: Setup, news: Sequence[str]) -> list[str]:
    """Return the modules that the workers will probably need, without running any of the user's code."""
    ours = ["truetune.integrations.compare.models", "truetune.backends.function.runner"]
    return [*ours, *frameworks_of(files_of(setup, news))]


def open_task(setup: Setup, news: Sequence[str]) -> AbstractContextManager[Task]:
    """Read the old side. `news` are the first candidates, and others may follow."""
    if setup.workloads or setup.wants_traces:
        raise InputError("--workloads and --format trace are only for a problem's definition.")
    from truetune.integrations.compare.python_files import python_task

    return python_task(setup, news)
