"""What every form of comparison has in common: an old side that is opened once, and judges any number of candidates."""

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune.core.errors import InputError
from truetune.core.paths import similar_file

if TYPE_CHECKING:
    from truetune.cases.job import Job
    from truetune.core.result import Result

Compare = Callable[["Job"], Awaitable["Result"]]


@dataclass(frozen=True)
class CompareSetup:
    """All that a comparison is told, apart from its candidates. The fields are the command's flags."""

    old: str
    arguments: str | None = None
    reference: str | None = None
    backward: bool = False
    tolerance: float | tuple[float, float] | None = None
    value_range: tuple[float, float] | None = None
    precision: str | None = None
    is_eval: bool = False
    overwrite_inputs: bool = False
    workloads: str | None = None  # a file of them, for a problem's definition
    wants_traces: bool = False
    folder: Path = field(default_factory=Path.cwd)  # for relative paths, since users' code may change directory

    def job_settings(self) -> dict[str, Any]:
        """Return the keywords of `Job` that were given, and that replace what the files say."""
        given = {"tolerance": self.tolerance, "ranges": self.value_range}
        return {name: value for name, value in given.items() if value is not None}


class Task(ABC):
    """An old side whose files have been read. Several calls of `judge` may be under way at once."""

    @abstractmethod
    async def judge(self, new: str, compare: Compare) -> "Result":
        """Read a candidate as it is now, and have `compare` run one job or more. Its code may run only in workers."""

    def traces(self, new: str, result: "Result") -> list[dict[str, Any]]:
        """Return the records that `--format trace` prints for a candidate that has just been judged."""
        return []

    def identity(self) -> str:
        """Return a hash of the old side's code. If a candidate shares its file, this tells which of them was edited."""
        return ""


def named(text: str, folder: Path = Path()) -> tuple[Path, str]:
    """Return the file and the function of `file.py:function`. The function is empty if none is named."""
    file, name = text, ""
    if ":" in text and not os.path.isfile(folder / text):
        file, _, name = text.rpartition(":")
    if not os.path.isfile(folder / file):
        raise InputError(f"{file} is not a file.{similar_file(Path(file)) or ' Give file.py:function.'}")
    return Path(os.path.abspath(folder / file)), name
