"""Running other programs, with no shell, so that their whole process tree ends with them or with us."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from truetune.core.errors import InputError
from truetune.core.trial import Failure, Status

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
_NO_LIMIT_S = 1e8
_MOST_OUTPUT = 2**28  # bytes, from the end
_ERROR = re.compile(r"\berror\b|undefined reference|\bfatal\b", re.IGNORECASE)


@dataclass(frozen=True)
class Ending:
    """How a program ended. `failure` is None after exit status 0."""

    failure: Failure | None
    seconds: float
    stdout: bytes
    stderr: bytes

    @property
    def log(self) -> str:
        return (self.stdout + b"\n" + self.stderr).decode(errors="replace")

    def build_failure(self) -> Failure | None:
        """Return the failure of a compiler, told by the first error that it printed."""
        if self.failure is None:
            return None
        if "No space left on device" in self.log:
            raise InputError(f"the disk of {tempfile.gettempdir()} is full. Free some space, or set TMPDIR.")
        first = next((line.strip() for line in self.log.splitlines() if _ERROR.search(line)), self.failure.detail)
        return Failure(Status.BUILD_FAILED, first[:500])


def run_program(
    command: Sequence[str], folder: Path | None = None, limit_s: float = _NO_LIMIT_S, env: Mapping[str, str] = {}
) -> Ending:
    """Run a program to its end or its limit. `env` is added to this process's environment."""
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        with theirs:
            supervisor = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    _SUPERVISOR,
                    str(theirs.fileno()),
                    str(min(limit_s, _NO_LIMIT_S)),
                    *command,
                ],
                cwd=folder,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it must outlive a worker whose group is killed, to clean up
            )
        try:
            answer = ours.recv(256).decode().split()
        finally:
            ours.close()
            supervisor.wait()
        printed = _read(stdout), _read(stderr)
    seconds = float(answer[2]) if answer[:1] == ["exit"] else 0.0
    return Ending(_failure(answer, command[0], limit_s, printed[1] or printed[0]), seconds, *printed)


def _read(file: IO[bytes]) -> bytes:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_OUTPUT))
    return file.read()


def _failure(answer: list[str], program: str, limit_s: float, printed: bytes) -> Failure | None:
    match answer:
        case ["exit", "0", _]:
            return None
        case ["timeout"]:
            return Failure(Status.TIMEOUT, "it ran past its limit.", limit_s)
        case ["error", number]:
            return Failure(Status.LAUNCH_FAILED, f"{program} could not be started: {os.strerror(int(number))}.")
        case ["exit", code, _] if int(code) > 0:
            cause = f"it ended with exit status {code}"
        case ["exit", code, _]:
            cause = "it died of " + next((each.name for each in signal.Signals if each == -int(code)), "a signal")
        case _:
            cause = "it was killed from outside"
    said = printed[-300:].decode(errors="replace").strip().splitlines()[-1:]
    return Failure(Status.CRASHED, cause + "".join(f", after printing: {line.rstrip('.')}" for line in said) + ".")
