"""One worker process, seen from its parent."""

import contextlib
import signal
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from truetune.core.errors import InputError, MachineError
from truetune.core.faults import faults_explained, require_room, stop_if_printed
from truetune.core.text import printed_text
from truetune.core.trial import CandidateError, Failure, Status
from truetune.workers import wire
from truetune.workers.printing import Printed
from truetune.workers.programs import last_words, may_be_outside, signal_name
from truetune.workers.reaper import Reaper
from truetune.workers.server import START_LIMIT_S, WorkerOptions
from truetune.workers.warm import Fork

_LAST_WORDS, _LAST_LINES = 4096, 8  # how many bytes and lines of what a worker printed may explain its death
_LONGEST_S = 2e6  # a socket's timeout must fit a C int, in milliseconds
_CAUSES = {
    "SIGSEGV": "a segmentation fault",
    "SIGBUS": "a bus error",
    "SIGABRT": "an abort",
    "SIGFPE": "an arithmetic fault",
    "SIGILL": "an illegal instruction",
}


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    """Turn an `OSError` in the block into a `MachineError`."""
    try:
        with faults_explained("a worker process could not be started"):
            yield
    except OSError as error:
        raise MachineError(f"a worker process could not be started: {error}.") from None


class Child:
    """A fork of the server, with its own process group and temporary folder. It dies with this process.

    It starts and loads its state in the background. With `checks_files`, a new server is started first if any file that
    the present one has imported has changed.
    """

    def __init__(self, state: bytes, launch: WorkerOptions, checks_files: bool = True) -> None:
        self._ready = False
        self._error: Exception | None = None  # why the worker did not start
        with _starting(), contextlib.ExitStack() as undo:
            self._start(state, launch, checks_files, undo)
            undo.pop_all()

    def _start(self, state: bytes, launch: WorkerOptions, checks_files: bool, undo: contextlib.ExitStack) -> None:
        self._reaper = undo.enter_context(contextlib.closing(Reaper()))
        variables = {**launch.variables, "TMPDIR": str(self._reaper.folder)}
        self._process = Fork(replace(launch, variables=variables), checks_files)
        undo.callback(self._process.close)
        self._channel, theirs = map(undo.enter_context, socket.socketpair())
        self._printed = undo.enter_context(Printed(_LAST_WORDS))
        self._starter = threading.Thread(
            target=self._fork_and_send_state, args=(theirs, state), name="truetune", daemon=True
        )
        self._starter.start()

    def _fork_and_send_state(self, theirs: socket.socket, state: bytes) -> None:
        try:
            with _starting(), theirs, self._printed.writer as output:
                self._process.start(output.fileno(), theirs.fileno())
        except MachineError as error:
            self._error = error
        with contextlib.suppress(OSError):  # the worker has died, which `ask` reports
            if self._process.pid:
                self._reaper.watch(self._process.pid)
                wire.send(self._channel, [state])
            else:
                self._channel.shutdown(socket.SHUT_RDWR)  # a busy server may still hold the other end

    def ask(self, request: wire.Message, limit_s: float | None) -> Any:
        """Return the reply to a request. After a fatal `CandidateError`, only `close` may be called."""
        if not self._ready:
            self._wait_until_ready()
        self._printed.forget()
        return self._exchange(request, limit_s)

    def _wait_until_ready(self) -> None:
        """Wait until the worker has loaded its state. It reports a failure to do so only once, so that is kept."""
        self._starter.join()
        if self._error is None:
            try:
                self._exchange(None, START_LIMIT_S)
            except CandidateError as error:
                self._error = InputError(f"a worker process did not start: {error.failure.detail}")
            except Exception as error:
                self._error = error
        if self._error:
            raise self._error
        self._ready = True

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
        code = self._process.wait(5)
        if code == -signal.SIGALRM:
            return Failure(Status.TIMEOUT, "it ran past its limit.")
        if code >= 0:
            cause = f"it ended the process with exit status {code}"
        else:
            name = signal_name(-code) or f"signal {-code}"
            cause = f"it died of {_CAUSES.get(name, 'a signal')} ({name})"
        printed = printed_text(self._printed.finish()).strip()
        stop_if_printed("\n".join([*printed.splitlines()[-_LAST_LINES:], cause]), "in a worker")
        require_room(self._reaper.folder.parent)
        said = last_words(printed)
        return Failure(Status.CRASHED, f"{cause}{said}.", may_be_outside=may_be_outside(code, said))

    def kill(self) -> None:
        """End the process and all that it started. Safe from any thread."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._starter.join()
        self._process.wait(0)
        self._channel.close()
        self._printed.finish()
        self._reaper.close()
        self._process.close()
