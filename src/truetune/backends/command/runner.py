"""Running a command: one run is one sample."""

import functools
import io
import math
import os
import re
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from truetune.backends.command.old_output import cleared
from truetune.backends.command.outputs import difference, with_other_digits
from truetune.backends.command.program import STDOUT, Program
from truetune.backends.command.templates import BUILD, SCRATCH, fill
from truetune.backends.unpacked import Unpacked
from truetune.core.arguments import Case, Tolerance
from truetune.core.backend import Passed, Runnable, Runner
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.faults import faults_explained, require_room, require_whole, stop_if_printed
from truetune.core.notices import Kind, Notice
from truetune.core.trial import CandidateError, Failure, Status
from truetune.verify.findings import blind
from truetune.verify.tolerance import objection
from truetune.workers.programs import Ending, run_program

_INVERTED = bytes(range(255, -1, -1))


@dataclass(frozen=True)
class _Run:
    seconds: float
    ending: Ending
    output: bytes
    times_printed: int  # how often the time's pattern matched in the output


class CommandRunner(Runner):
    def __init__(self, command: Program, case: Case, tolerance: Tolerance | None) -> None:
        self._command, self._case, self._tolerance = command, case, tolerance
        self._builds = Unpacked(_unpack)
        self._expected: _Run | None = None
        self._passed: set[Config] = set()  # the configs that have given the expected output
        self._unstable: dict[Config, Failure] = {}  # those of them that later gave another
        self._start: bytes | None = None  # what the output file holds when a run starts; None if there is no file
        self._has_run = False
        self._old: bytes | None = None  # the user's file at that place, read if a first run fails without it

    def check(self, runnable: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        if adopt:
            self._has_run = False
        run = self._run(runnable, limit_s)
        if self._command.output and adopt:
            self._expected, self._passed = run, set()
        elif self._expected and (detail := self._mismatch(run, self._expected)):
            return Failure(Status.WRONG, detail)
        self._passed.add(runnable.config)
        return Passed(run.seconds, run.ending.seconds)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        return [self._timed(runnable, limit_s) for runnable in order]

    def _timed(self, runnable: Runnable, limit_s: float) -> float:
        """Time one run, and compare its output too.

        A wrong output is remembered, since the engine asks again to learn which config spoilt a round.
        """
        config, run = runnable.config, self._run(runnable, limit_s)
        if self._expected and config in self._passed and (detail := self._mismatch(run, self._expected)):
            self._unstable[config] = Failure(Status.UNSTABLE, f"its output varies between runs: {detail}")
        if config in self._unstable:
            raise CandidateError(self._unstable[config])
        return run.seconds

    def blind_spots(self) -> list[Notice] | None:
        if self._expected is None:
            return []
        right = self._expected.output
        if not right.strip():
            return [Notice(Kind.OUTPUT_EMPTY)]
        if self._command.output == STDOUT and not self._expected.ending.is_whole:
            return [Notice(Kind.OUTPUT_TOO_LONG)]
        if right == self._start:
            return [Notice(Kind.OUTPUT_UNCHANGED, file=str(self._command.output))]
        if self._expected.times_printed > 1 and not re.search(rb"\d", right):
            return [Notice(Kind.OUTPUT_ALL_TIMES)]
        with suppress(InputError):  # a comparison that raises for garbage does not accept it
            if not self._difference(with_other_digits(right), right):
                return [blind("the output", bool(self._case.compare), "its contents changed")]
        return []

    def _mismatch(self, run: _Run, expected: _Run) -> str | None:
        """Describe how two outputs differ, but stop if either run printed a fault of the machine.

        A script may go on after such a fault, and still exit with 0.
        """
        if detail := self._difference(run.output, expected.output):
            stop_if_printed(f"{expected.ending.complaints}\n{run.ending.complaints}", self._command.name)
        return detail

    def _difference(self, actual: bytes, expected: bytes) -> str | None:
        compare = self._case.compare
        if compare:
            return objection(compare, actual, expected, "its output")
        return difference(actual, expected, self._tolerance)

    def _run(self, runnable: Runnable, limit_s: float) -> _Run:
        """Run a config. The first run also finds out whether the program needs the output file to exist already."""
        if self._has_run:
            return self._run_from(self._start, runnable, limit_s)
        self._start = self._old = None
        try:
            run = self._run_from(None, runnable, limit_s)
        except CandidateError as error:
            if self._old is None or error.failure.status is Status.TIMEOUT:
                raise
            run = self._run_in_place(self._old, runnable, limit_s)
        self._has_run = True
        return run

    def _run_in_place(self, old: bytes, runnable: Runnable, limit_s: float) -> _Run:
        """Run a program that updates its output file, on a copy of the user's.

        If the file's contents make no difference, later runs start from garbage, so that unwritten parts show.
        """
        run, garbage = self._run_from(old, runnable, limit_s), old.translate(_INVERTED)
        self._start = old
        with suppress(CandidateError):
            if not difference(self._run_from(garbage, runnable, limit_s).output, run.output, self._tolerance):
                self._start = garbage
        return run

    def _run_from(self, start: bytes | None, runnable: Runnable, limit_s: float) -> _Run:
        command = self._command
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            folders = {BUILD: self._builds.folder(runnable.artifact), SCRATCH: scratch}
            values = {**runnable.config, **self._case.workload.values, **folders}
            words = [fill(each, values) for each in command.run]
            env = {name: fill(each, values) for name, each in command.env.items()}
            run = functools.partial(run_program, words, command.folder, limit_s, env)
            if command.output not in (None, STDOUT):
                return self._writing(command.folder / fill(command.output, values), start, run)
            ending = run()
            if os.listdir(scratch):
                require_room(scratch, 1)
            if ending.failure:
                raise CandidateError(ending.failure)
            printed = command.pattern.subn(b"", ending.stdout) if command.pattern else (ending.stdout, 0)
            return _Run(self._seconds(ending), ending, *printed)

    def _writing(self, file: Path, start: bytes | None, run: Callable[..., Ending]) -> _Run:
        """Run a program whose output is a file, so that nothing from an earlier run can pass for its own work."""
        with faults_explained(file), cleared(file) as (old, holding):
            if start is not None:
                file.write_bytes(start)
                os.utime(file, ns=(0, 0))  # so that any write shows
            ending = run(holding=holding)
            require_whole(file)
            if ending.failure or not file.is_file() or (start is not None and not file.stat().st_mtime_ns):
                stop_if_printed(ending.complaints, self._command.name)
                if old and not self._has_run:
                    self._old = old.read_bytes()
                unwritten = Failure(Status.UNWRITTEN, f"it did not write {self._command.output}.")
                raise CandidateError(ending.failure or unwritten)
            return _Run(self._seconds(ending), ending, file.read_bytes(), 0)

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


def _unpack(code: bytes, folder: Path) -> None:
    if code:
        with tarfile.open(fileobj=io.BytesIO(code)) as tar:
            tar.extractall(folder, filter="data")
