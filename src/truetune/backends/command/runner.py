"""Running a command: one run is one sample."""

import io
import math
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from truetune.backends.command.outputs import difference
from truetune.backends.command.program import STDOUT, Program
from truetune.backends.command.templates import BUILD, SCRATCH, fill
from truetune.backends.unpacked import Unpacked
from truetune.core.arguments import Case, Tolerance
from truetune.core.backend import Passed, Runnable, Runner
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.verify.findings import blind
from truetune.verify.tolerance import objection
from truetune.workers.programs import Ending, run_program


@dataclass(frozen=True)
class _Run:
    seconds: float
    wall_s: float
    output: bytes


class CommandRunner(Runner):
    def __init__(self, command: Program, case: Case, tolerance: Tolerance | None) -> None:
        self._command, self._case, self._tolerance = command, case, tolerance
        self._builds = Unpacked(_unpack)
        self._expected: bytes | None = None

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        run = self._run(runnable, limit_s)
        if self._command.output and adopt:
            self._expected = run.output
        elif self._expected is not None and (detail := self._difference(run.output, self._expected)):
            return Failure(Status.WRONG, detail)
        return Passed(run.seconds, run.wall_s)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        return [self._run(runnable, limit_s).seconds for runnable in order]

    def blind_spots(self) -> list[str] | None:
        right, compare = self._expected, self._case.compare
        if right is not None and not right.strip():
            return ["The output is empty, so comparing it proves nothing."]
        if right and compare:
            with suppress(InputError):  # a comparison that raises for garbage does not accept it
                digits_changed = right.translate(bytes.maketrans(b"0123456789", b"5678901234"))
                if not self._difference(digits_changed if digits_changed != right else b"?" * len(right), right):
                    return [blind("the output", True, "its contents changed")]
        return []

    def _difference(self, actual: bytes, expected: bytes) -> str | None:
        compare = self._case.compare
        if compare:
            return objection(compare, actual, expected, "its output")
        return difference(actual, expected, self._tolerance)

    def _run(self, runnable: Runnable, limit_s: float) -> _Run:
        command = self._command
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            folders = {BUILD: self._builds.folder(runnable.artifact), SCRATCH: scratch}
            values = {**runnable.config, **self._case.workload.values, **folders}
            file = command.folder / fill(command.output, values) if command.output not in (None, STDOUT) else None
            before = _stamp(file)
            env = {name: fill(each, values) for name, each in command.env.items()}
            ending = run_program([fill(each, values) for each in command.run], command.folder, limit_s, env)
            if ending.failure:
                raise CandidateError(ending.failure)
            if file and _stamp(file) in (None, before):
                raise CandidateError(Failure(Status.UNWRITTEN, f"it did not write {command.output}."))
            printed = command.pattern.sub(b"", ending.stdout) if command.pattern else ending.stdout
            return _Run(self._seconds(ending), ending.seconds, file.read_bytes() if file else printed)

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


def _unpack(code: bytes, folder: Path) -> None:
    if code:
        with tarfile.open(fileobj=io.BytesIO(code)) as tar:
            tar.extractall(folder, filter="data")
