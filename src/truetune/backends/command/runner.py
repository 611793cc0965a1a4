"""Running a command: one run is one sample."""

import io
import math
import re
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from truetune.backends.command.outputs import difference, with_other_digits
from truetune.backends.command.program import STDOUT, Program
from truetune.backends.command.templates import BUILD, SCRATCH, fill
from truetune.backends.unpacked import Unpacked
from truetune.core.arguments import Case, Tolerance
from truetune.core.backend import Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.verify.findings import blind
from truetune.verify.tolerance import objection
from truetune.workers.programs import Ending, run_program

_LEFT_OVER = (
    "{} was there before the command ran, so a config that writes only part of it could pass. "
    "Remove it, or write it into {{scratch}}."
)
_ALL_TIMES = (
    "The time pattern matches every number in the output, so none was compared and the pick is not verified. "
    "Add the words beside the time to the pattern."
)


@dataclass(frozen=True)
class _Run:
    seconds: float
    wall_s: float
    output: bytes
    times_printed: int  # how often the time's pattern matched in the output


class CommandRunner(Runner):
    def __init__(self, command: Program, case: Case, tolerance: Tolerance | None) -> None:
        self._command, self._case, self._tolerance = command, case, tolerance
        self._builds = Unpacked(_unpack)
        self._expected: _Run | None = None
        self._passed: set[Config] = set()  # the configs that have given the expected output
        self._unstable: dict[Config, Failure] = {}  # those of them that later gave another
        self._warnings: list[str] = []

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        run = self._run(runnable, limit_s)
        if self._command.output and adopt:
            self._expected, self._passed = run, set()
        elif self._expected and (detail := self._difference(run.output, self._expected.output)):
            return Failure(Status.WRONG, detail)
        self._passed.add(runnable.config)
        return Passed(run.seconds, run.wall_s)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        return [self._timed(runnable, limit_s) for runnable in order]

    def _timed(self, runnable: Runnable, limit_s: float) -> float:
        """A wrong output is remembered, since the engine asks again to learn which config spoilt a round."""
        config, run = runnable.config, self._run(runnable, limit_s)
        if (
            self._expected
            and config in self._passed
            and (detail := self._difference(run.output, self._expected.output))
        ):
            self._unstable[config] = Failure(Status.UNSTABLE, f"its output varies between runs: {detail}")
        if config in self._unstable:
            raise CandidateError(self._unstable[config])
        return run.seconds

    def blind_spots(self) -> list[str] | None:
        if self._expected is None:
            return []
        right = self._expected.output
        if not right.strip():
            return ["The output is empty, so comparing it proves nothing."]
        if self._expected.times_printed > 1 and not re.search(rb"\d", right):
            return [_ALL_TIMES]
        with suppress(InputError):  # a comparison that raises for garbage does not accept it
            if not self._difference(with_other_digits(right), right):
                return [blind("the output", bool(self._case.compare), "its contents changed")]
        return []

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, []
        return taken

    def _difference(self, actual: bytes, expected: bytes) -> str | None:
        compare = self._case.compare
        if compare:
            return objection(compare, actual, expected, "its output")
        return difference(actual, expected, self._tolerance)

    def _run(self, runnable: Runnable, limit_s: float) -> _Run:
        command = self._command
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as cleanup:
            folders = {BUILD: self._builds.folder(runnable.artifact), SCRATCH: scratch}
            values = {**runnable.config, **self._case.workload.values, **folders}
            file = command.folder / fill(command.output, values) if command.output not in (None, STDOUT) else None
            before = _stamp(file)
            env = {name: fill(each, values) for name, each in command.env.items()}
            if file and before is None:  # the next config must not find this one's output, and write only part of it
                cleanup.callback(_remove, file)
            ending = run_program([fill(each, values) for each in command.run], command.folder, limit_s, env)
            if ending.failure:
                raise CandidateError(ending.failure)
            if file and _stamp(file) in (None, before):
                raise CandidateError(Failure(Status.UNWRITTEN, f"it did not write {command.output}."))
            if file:
                if before:
                    self._warnings = [_LEFT_OVER.format(command.output)]
                return _Run(self._seconds(ending), ending.seconds, file.read_bytes(), 0)
            printed = command.pattern.subn(b"", ending.stdout) if command.pattern else (ending.stdout, 0)
            return _Run(self._seconds(ending), ending.seconds, *printed)

    def _seconds(self, ending: Ending) -> float:
        pattern = self._command.pattern
        if pattern is None:
            return ending.seconds
        found = pattern.findall(ending.stdout) or pattern.findall(ending.stderr)
        if not found:
            detail = f"it printed nothing that matches the time pattern {pattern.pattern.decode()}"
            raise CandidateError(Failure(Status.LAUNCH_FAILED, detail))
        try:
            seconds = float(found[-1]) * self._command.unit_s
        except ValueError:
            seconds = math.nan
        if not 0 < seconds < math.inf:
            detail = f"it printed the time {found[-1].decode(errors='replace')!r}, which is not a positive number."
            raise CandidateError(Failure(Status.LAUNCH_FAILED, detail))
        return seconds


def _stamp(file: Path | None) -> tuple[int, int] | None:
    """Return what changes when a file is written, so that an earlier run's output cannot pass for this one's."""
    return (file.stat().st_ino, file.stat().st_ctime_ns) if file and file.is_file() else None


def _remove(file: Path) -> None:
    with suppress(OSError):  # it was not written
        file.unlink()


def _unpack(code: bytes, folder: Path) -> None:
    if code:
        with tarfile.open(fileobj=io.BytesIO(code)) as tar:
            tar.extractall(folder, filter="data")
