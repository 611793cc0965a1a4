"""`tt.Command`, as a user writes it."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from truetune.backends.command.templates import BUILD, CommandLine, names_in, split
from truetune.core.arguments import Case
from truetune.core.backend import Backend
from truetune.core.errors import InputError, suggest
from truetune.core.paths import checked_path, locate, locate_all
from truetune.inputs.job import Job
from truetune.space.space import Space

STDOUT = "stdout"
_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class Command:
    """A program, run in the folder of the job's file and never through a shell.

    `{NAME}` stands for a parameter or a workload axis, `{build}` for the folder that holds one config's build,
    and `{scratch}` for an empty folder that lasts for one run.

    Args:
        run: the command to time, as a string or a list of arguments.
        build: a command that writes all that `run` needs into `{build}`.
        env: environment variables for both commands, such as `{"OMP_NUM_THREADS": "{threads}"}`.
        time: a regular expression whose group finds the time in what the program prints. Without it, the
            wall clock counts.
        unit: of the printed time.
        output: "stdout", or a file that the program writes. It must match the default config's.
        sources: files and folders that the commands read without naming them, so that an edit is noticed.
        name: what results call the job. By default, the program's name.
    """

    def __init__(
        self,
        run: CommandLine,
        *,
        build: CommandLine | None = None,
        env: Mapping[str, object] | None = None,
        time: str | None = None,
        unit: Literal["s", "ms", "us", "ns"] = "s",
        output: str | os.PathLike[str] | None = None,
        sources: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
        name: str | None = None,
    ) -> None:
        self.folder = locate(".")
        self.run, self.build = split(run, "run"), [] if build is None else split(build, "build")
        self.env = _environment({} if env is None else env)
        self.pattern = None if time is None else _pattern(time)
        if not isinstance(unit, str) or unit not in _UNITS:
            raise InputError(f"{unit!r} is not a unit of time. {suggest(str(unit), _UNITS)}")
        self.unit_s = _UNITS[unit]
        self.output = None if output is None else checked_path(output, "output")
        self.sources = locate_all(sources, "sources")
        self.name = name or Path(self.run[0]).name
        for missing in (path for path in self.sources if not os.path.exists(path)):
            raise InputError(f"the source {missing} does not exist. Paths are relative to the job's file.")
        if self.build and BUILD not in names_in([*self.build, *self.env.values()]):
            raise InputError("build must write into the folder {build}, as in -o {build}/program: builds run at once.")
        if not self.build and BUILD in names_in(self.run):
            raise InputError("run uses {build}, but there is no build command. Give one with build=.")

    def space(self) -> Space:
        raise InputError("a command declares no parameters of its own. Give the job space=tt.Space(...).")

    def backend(self, job: Job, cases: Sequence[Case]) -> Backend:
        from truetune.backends.command.backend import CommandBackend

        if job.reference or job.arguments:
            raise InputError("a command takes no arguments= or reference=. Use placeholders, and output= to compare.")
        if self.output is None and (job.compare or job.tolerance is not None):
            raise InputError('the job has a tolerance or compare, but its command has no output. Give output="stdout".')
        return CommandBackend(self, job)


def _environment(env: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(env, Mapping) or not all(isinstance(name, str) and re.fullmatch("[^=\0]+", name) for name in env):
        raise InputError(f'env must map variables to values, such as {{"THREADS": "{{threads}}"}}, not {env!r}.')
    return {name: str(value) for name, value in env.items()}


def _pattern(text: str) -> re.Pattern[bytes]:
    try:
        pattern = re.compile(str(getattr(text, "pattern", text)).encode(), re.MULTILINE)
    except re.error as error:
        raise InputError(f"time is not a regular expression: {error}.") from None
    if pattern.groups != 1:
        raise InputError(f"time must have one group, around the number, as in r'took (\\S+) s'. It is {text!r}.")
    return pattern
