"""Running other programs, with no shell, so that their whole process tree ends with them or with us."""

import errno
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from truetune.core.errors import InputError
from truetune.core.faults import fault, require_executable, require_room, stop_if_printed, stop_if_raised
from truetune.core.text import printed_text
from truetune.core.trial import Failure, Status
from truetune.workers.printing import Printed

_OUTSIDE_SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_NO_LIMIT_S = 1e8
# How many bytes are kept of the end of what a program prints.
MOST_OUTPUT = 2**28  # of standard output, which may be a command's result
MOST_LOG = 2**24  # of standard error, and of each stream in a log
_LAST_WORDS = 2**14  # of each stream, when looking for the cause of a failure
_ERROR = re.compile(r"\berror\b|undefined reference|\bfatal\b", re.IGNORECASE)
_KILLED = re.compile(
    r"signal terminated program|terminated with signal|internal compiler error: (Killed|Terminated)|died due to signal"
    r"|unable to execute command: |failed due to signal|out of memory|memory exhausted|Cannot allocate memory"
    r"|\*\*\* .*(Killed|Terminated|Error 137)|\bcode=137\b|^Killed$"
)
_NO_MEMORY = re.compile(r"Cannot allocate memory|[Oo]ut of memory|bad_alloc|MemoryError")
_QUOTED_SOURCE = re.compile(r"\s*\d* \| |.*:\d+[:)].*\b(error|warning|note)\b")
# Variables that truetune set for this worker alone, each with the user's own value, or None if there was none.
users_values: dict[str, str | None] = {}


@dataclass(frozen=True)
class Ending:
    """How a program ended. `failure` is None after exit status 0."""

    failure: Failure | None
    seconds: float
    stdout: bytes
    stderr: bytes
    status: int | None = None  # negative for a signal; None if it did not start, or ran past its limit

    @property
    def log(self) -> str:
        return printed_text(self.stdout[-MOST_LOG:] + b"\n" + self.stderr)

    @property
    def is_whole(self) -> bool:
        """Whether `stdout` is all that it printed there, and not just the end."""
        return len(self.stdout) < MOST_OUTPUT

    @property
    def complaints(self) -> str:
        """The end of what it printed on standard error."""
        return printed_text(self.stderr[-_LAST_WORDS:])

    def build_failure(self) -> Failure | None:
        """Return the failure of a build. Its detail is the first error that the compiler printed."""
        if self.failure is None:
            return None
        if crash := compiler_crash(self.status or 0, self.log):
            return Failure(Status.BUILD_FAILED, crash, may_be_outside=True)
        first = next((line.strip() for line in self.log.splitlines() if _ERROR.search(line)), self.failure.detail)
        return Failure(Status.BUILD_FAILED, first[:500])


def compiler_crash(status: int, log: str) -> str:
    """Return the detail of a build that was killed or ran out of memory, or "" for one that failed by itself.

    >>> compiler_crash(-9, ""), compiler_crash(1, "k.c:1:2: error: #error out of memory")
    ('the compiler crashed: it died of SIGKILL.', '')
    """
    said = [line.strip() for line in log.splitlines() if _KILLED.search(line) and not _QUOTED_SOURCE.match(line)]
    if said:
        return f"the compiler crashed: {said[0][:400]}"
    number = -status if status < 0 else status - 128  # a shell reports a child's signal as 128 plus its number
    name = signal_name(number)
    return f"the compiler crashed: it died of {name}." if name else ""


def signal_name(number: int) -> str:
    """Return a name such as SIGKILL, or "" if no signal has this number."""
    return next((each.name for each in signal.Signals if each == number), "")


def run_program(
    command: Sequence[str],
    folder: Path | None = None,
    limit_s: float = _NO_LIMIT_S,
    env: Mapping[str, str] = {},
    holding: Sequence[int] = (),
) -> Ending:
    """Run a program to its end or its limit. It gets the user's environment, with `env` added.

    The descriptors in `holding` stay open until all its processes have ended, even if this one is killed.

    Raises:
        MachineError: it failed through a fault of the machine.
    """
    variables = {name: value for name, value in {**os.environ, **users_values, **env}.items() if value is not None}
    if with_nul := [word for word in (*command, *variables.values()) if "\0" in word]:
        raise InputError(f"{command[0]} cannot be given {with_nul[0]!r}, which holds a NUL character.")
    ours, theirs = socket.socketpair()
    with ours:
        with theirs, Printed(MOST_OUTPUT) as stdout, Printed(MOST_LOG) as stderr:
            settings = str(theirs.fileno()), str(min(limit_s, _NO_LIMIT_S)), variables.get("LC_CTYPE", "")
            supervisor = subprocess.Popen(
                [sys.executable, "-I", "-S", _SUPERVISOR, *settings, *command],
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout.writer,
                stderr=stderr.writer,
                pass_fds=[theirs.fileno(), *holding],
                start_new_session=True,  # it must outlive a worker whose group is killed, to clean up
            )
        try:
            answer = ours.recv(256).decode().split()
        finally:
            ours.close()
            supervisor.wait()
            printed = stdout.finish(), stderr.finish()
    match answer:
        case ["timeout"]:
            return Ending(Failure(Status.TIMEOUT, "it ran past its limit.", limit_s), 0.0, *printed)
        case ["error", number]:
            return Ending(_failure_to_start(command[0], int(number)), 0.0, *printed)
        case ["exit", "0", seconds]:
            return Ending(None, float(seconds), *printed, 0)
        case ["exit", code, seconds]:
            return _crashed(command[0], int(code), float(seconds), *printed)
        case _:  # the supervisor itself was killed
            return _crashed(command[0], -signal.SIGKILL.value, 0.0, *printed, cause="it was killed from outside")


def _failure_to_start(program: str, number: int) -> Failure:
    """Return the failure for an `errno`, or raise `MachineError` if the machine is the cause."""
    stop_if_raised(OSError(number, os.strerror(number)), f"{program} could not be started")
    if os.path.isabs(program) and os.path.isfile(program):
        require_executable(os.path.dirname(program))
    return Failure(Status.LAUNCH_FAILED, f"{program} could not be started: {os.strerror(number)}.")


def _crashed(program: str, status: int, seconds: float, stdout: bytes, stderr: bytes, cause: str = "") -> Ending:
    """Return the ending for a bad exit status, or raise `MachineError` if the machine is the cause."""
    stop_if_machine_failed(program, status, stdout[-_LAST_WORDS:] + b"\n" + stderr[-_LAST_WORDS:])
    if not cause and status > 0:
        cause = f"it ended with exit status {status}"
    elif not cause:
        cause = f"it died of {signal_name(-status) or 'a signal'}"
    said = last_words(printed_text((stderr or stdout)[-_LAST_WORDS:]))
    failure = Failure(Status.CRASHED, f"{cause}{said}.", may_be_outside=may_be_outside(status, said))
    return Ending(failure, seconds, stdout, stderr, status)


def stop_if_machine_failed(program: str, status: int, printed: bytes) -> None:
    """Raise `MachineError` if a program that ended with a bad status met a fault of the machine."""
    stop_if_printed(printed_text(printed), program)
    if status in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ):
        raise fault(errno.EFBIG, f"{program} died of SIGXFSZ")
    require_room()


def last_words(printed: str) -> str:
    """Return a clause that quotes the last line that a process printed, or "" if it printed nothing."""
    lines = printed.strip()[-300:].splitlines()
    return f", after printing: {lines[-1].rstrip('.')}" if lines else ""


def may_be_outside(status: int, printed: str) -> bool:
    """Return whether a process was killed or lacked memory, which need not be the config's fault.

    A shell reports a child's signal as 128 plus its number.
    """
    return any(status in (-each, 128 + each) for each in _OUTSIDE_SIGNALS) or bool(_NO_MEMORY.search(printed))
