"""Telling which form a comparison's files are in, and opening the `Task` for that form."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path

from truetune.core.errors import InputError
from truetune.integrations.compare.task import CompareSetup, Task, named
from truetune.workers.guessing import frameworks_of, source_of

_DEFINITION, _GPU_MODE = (".json",), (".yml", ".yaml")  # the endings of OLD
_NAMES_TRITON = re.compile(rb"\bimport triton\b")


def files_of(setup: CompareSetup, news: Sequence[str]) -> list[Path]:
    """Return the files that are named. One that is missing is an error."""
    return [named(each)[0] for each in (setup.old, *news, setup.arguments, setup.reference) if each]


def imports_for(setup: CompareSetup, news: Sequence[str]) -> list[str]:
    """Return the modules that the workers will probably need, without running any of the user's code."""
    ours = ["truetune.integrations.compare.models", "truetune.backends.function.runner"]
    files = files_of(setup, news)
    if not setup.old.lower().endswith((*_DEFINITION, *_GPU_MODE)):
        return [*ours, *frameworks_of(files)]
    # A solution's JSON holds its source as a string, with its line breaks escaped.
    uses_triton = any(_NAMES_TRITON.search(source_of(each).replace(b"\\n", b" ")) for each in files)
    return [*ours, "torch", "triton"] if uses_triton else [*ours, "torch"]


def open_task(setup: CompareSetup, news: Sequence[str]) -> AbstractContextManager[Task]:
    """Read the old side. `news` are the first candidates, and others may follow."""
    old = setup.old.lower()
    if (setup.workloads or setup.wants_traces) and not old.endswith(_DEFINITION):
        raise InputError("--workloads and --format trace are only for a problem's definition.")
    if not old.endswith((*_DEFINITION, *_GPU_MODE)):
        from truetune.integrations.compare.python_files import python_task

        return python_task(setup, news)
    if not find_spec("torch"):
        raise InputError(f"{setup.old} needs torch, which is not installed.")
    from truetune.integrations.problems.definitions import definition_task
    from truetune.integrations.problems.gpu_mode import gpu_mode_task
    from truetune.integrations.problems.judging import refuse_other_flags

    refuse_other_flags(setup)
    return definition_task(setup) if old.endswith(_DEFINITION) else gpu_mode_task(setup)
