"""What a `tt.Command` runs, read from its arguments."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from truetune.backends.command.templates import BUILD, CommandLine, names_in, split
from truetune.core.errors import InputError, suggest
from truetune.core.paths import checked_path, locate, locate_all

STDOUT = "stdout"
_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class Program:
    """The settings of a `Command`, which documents them."""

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
        self.run = split(run, "run")
        self.build = [] if build is None else split(build, "build")
        self.env = _environment({} if env is None else env)
        self.pattern = None if time is None else _pattern(time)
        if not isinstance(unit, str) or unit not in _UNITS:
            raise InputError(f"{unit!r} is not a unit of time. {suggest(str(unit), _UNITS)}")
        self.unit_s = _UNITS[unit]
        self.output = None if output is None else checked_path(output, "output")
        self.sources = locate_all(sources, "sources")
        self.name = name or Path(self.run[0]).name
        if missing := [path for path in self.sources if not os.path.exists(path)]:
            raise InputError(f"the source {missing[0]} does not exist. Paths are relative to the job's file.")
        if self.build and BUILD not in names_in([*self.build, *self.env.values()]):
            raise InputError("build must write into the folder {build}, as in -o {build}/program: builds run at once.")
        if not self.build and BUILD in names_in(self.run):
            raise InputError("run uses {build}, but there is no build command. Give one with build=.")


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
