"""One worker process, seen from its parent."""

import contextlib
import json
import os
import pickle
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truetune.core.errors import InputError
from truetune.core.faults import require_room, stop_if_printed
from truetune.core.trial import CandidateError, Failure, Status
from truetune.workers import wire
from truetune.workers.printing import Printed
from truetune.workers.programs import may_be_outside

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from truetune.workers.programs import users_values; users_values.update(json.loads(sys.argv[4])); "
    "from truetune.workers.serve import serve; serve(int(sys.argv[2]), int(sys.argv[3]), sys.argv[5:])"
)
# Reads the worker's group. Kills it and removes its folder if the parent dies, which ends `read` without a line.
# A thread in the worker could be stuck behind a running kernel, and a parent-death signal would miss the worker's own
# children. The parentheses make a subshell, because Ray kills the direct children of a process that it ends.
_REAPER = '(read -r group; read -r _ || { [ -z "$group" ] || kill -9 -"$group"; rm -rf -- "$0"; }); :'
_START_LIMIT_S = 300
_LAST_WORDS, _LAST_LINES = 4096, 8  # how many bytes and lines of what a worker printed may explain its death
_LONGEST_S = 2e6  # a socket's timeout must fit a C int, in milliseconds
_CAUSES = {
    signal.SIGSEGV: "a segmentation fault",
    signal.SIGBUS: "a bus error",
    signal.SIGABRT: "an abort",
    signal.SIGFPE: "an arithmetic fault",
    signal.SIGILL: "an illegal instruction",
}


def _paths() -> list[str]:
    return [os.path.abspath(path) for path in sys.path]


class Child:
    """A fresh interpreter with its own process group and temporary folder. It dies with its parent.

    It loads `imports` while it waits to be given its state.
    """

    def __init__(self, environment: Mapping[str, str], niceness: int, imports: Sequence[str] = ()) -> None:
        self.settings, self._is_early = (environment, niceness), bool(imports)
        self._folder = Path(tempfile.gettempdir(), f"truetune-{secrets.token_urlsafe(9)}")
        self._reaper = subprocess.Popen(  # before the folder is made, so that a kill at any moment leaves nothing
            ["/bin/sh", "-c", _REAPER, str(self._folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._ready = False
        self._greeting: threading.Thread | None = None
        try:
            self._start(imports)
        except BaseException:
            self._reaper.communicate()
            raise

    def _start(self, imports: Sequence[str]) -> None:
        assert self._reaper.stdin
        environment, niceness = self.settings
        self._folder.mkdir(0o700)
        self._channel, theirs = socket.socketpair()
        users_values = json.dumps({name: os.environ.get(name) for name in environment})
        with theirs, Printed(_LAST_WORDS) as self._printed:
            arguments = json.dumps(_paths()), str(theirs.fileno()), str(niceness), users_values, *imports
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._printed.writer,
                stderr=self._printed.writer,
                pass_fds=[theirs.fileno()],
                env=self._variables(),
                start_new_session=True,
            )
        os.write(self._reaper.stdin.fileno(), b"%d\n" % self._process.pid)

    def give(self, state: bytes) -> None:
        """Send the state, once. A process that started early also learns what has changed around it since."""
        changes = (self._variables(), _paths(), os.getcwd()) if self._is_early else None
        greeting = threading.Thread(target=self._greet, args=(pickle.dumps(changes), state), daemon=True)
        greeting.start()
        self._greeting = greeting

    def _variables(self) -> dict[str, str]:
        return {**os.environ, **self.settings[0], "TMPDIR": str(self._folder)}

    def _greet(self, *messages: bytes) -> None:
        with contextlib.suppress(OSError):  # `ask` finds the worker dead
            for message in messages:
                wire.send(self._channel, [message])

    def ask(self, request: wire.Message, limit_s: float | None) -> Any:
        """Return the reply to a request. After a fatal `CandidateError`, only `close` may be called."""
        if self._greeting and not self._ready:
            self._greeting.join()
            try:
                self._exchange(None, _START_LIMIT_S)
            except CandidateError as error:
                raise InputError(f"a worker process did not start: {error.failure.detail}") from None
            self._ready = True
        self._printed.forget()
        return self._exchange(request, limit_s)

    def _exchange(self, request: wire.Message | None, limit_s: float | None) -> Any:
        try:
            self._channel.settimeout(limit_s and min(limit_s, _LONGEST_S))
            if request is not None:
                wire.send(self._channel, request)
            succeeded, value = wire.receive(self._channel)
        except TimeoutError:
            raise CandidateError(Failure(Status.TIMEOUT, "it ran past its limit.", limit_s), fatal=True) from None
        except (EOFError, OSError):
            raise CandidateError(self._cause_of_death(), fatal=True) from None
        if not succeeded:
            raise value
        return value

    def _cause_of_death(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        code = self._process.wait()
        if code == -signal.SIGALRM:
            return Failure(Status.TIMEOUT, "it ran past its limit.")
        if code >= 0:
            cause = f"it ended the process with exit status {code}"
        else:
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            cause = f"it died of {_CAUSES.get(getattr(signal, name, signal.SIGKILL), 'a signal')} ({name})"
        printed = self._printed.finish().decode(errors="replace").strip()
        stop_if_printed("\n".join([*printed.splitlines()[-_LAST_LINES:], cause]), "in a worker")
        require_room(self._folder.parent)
        said = "".join(f", after printing: {line}" for line in printed[-300:].splitlines()[-1:])
        return Failure(Status.CRASHED, f"{cause}{said}.", may_be_outside=may_be_outside(code, said))

    def kill(self) -> None:
        """End the process and all that it started. Safe from any thread."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        if self._greeting:
            self._greeting.join()
        self._channel.close()
        self._printed.finish()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._reaper.communicate(b"\n")  # last, so that it finishes the removal if we are killed
