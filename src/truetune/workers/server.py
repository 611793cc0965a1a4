"""The program that imports what workers need, and then forks each of them. It never sees a job.

Each request brings a socket of its own, on which the server sends two numbers: the worker's process id, and later its
exit status. When that socket closes, the server kills the worker's group.
"""

import ctypes
import gc
import mmap
import operator
import os
import random
import select
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from truetune.core.imports import FRAMEWORKS
from truetune.workers import reads, wire
from truetune.workers.preload import Preloaded
from truetune.workers.programs import users_values
from truetune.workers.serve import serve
from truetune.workers.surroundings import Surroundings

NUMBER = struct.Struct("q")
# In place of a process id, the server sends this if a new server is needed, or minus the `errno` of a failed fork.
STALE = 0
START_LIMIT_S = 300

_MALLOC_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}  # glibc reads the variables only once
# The most that a worker's memory is moved by: in pages, in bytes of heap, and in stack frames. There are gaps of three
# sizes, since only a small gap fills a small hole, where a small library would otherwise always be loaded.
_MOST_GAP_PAGES, _MOST_HEAP_GAP, _MOST_FRAMES = (4096, 256, 16), 2**16, 32
_gaps: list[mmap.mmap] = []
# In a worker that `has_workers`: its socket to the server that forked it, by whether that server has frameworks.
shared_servers: dict[bool, socket.socket] = {}


@dataclass(frozen=True)
class WorkerOptions:
    """How to start a worker."""

    imports: Sequence[str] = ()  # installed modules that may be imported before a fork; see `Preloaded.add`
    variables: Mapping[str, str] = field(default_factory=dict)  # added to the caller's, after those imports
    niceness: int = 0
    has_workers: bool = False  # the worker starts workers of its own, which the same server forks

    @property
    def has_frameworks(self) -> bool:
        return any(name in FRAMEWORKS for name in self.imports)


class ForkRequest(NamedTuple):
    """A request for a worker, or only for imports.

    It comes with descriptors: its socket, the working folder and, if it is for a worker, an output and a channel.
    """

    launch: WorkerOptions
    surroundings: Surroundings
    checks_files: bool  # look for changes to imported files. That takes thousands of system calls, so few requests do
    journal: str | None  # in which the worker notes the files that it reads


def main() -> None:
    if forked := _Server().run():
        request, channel = forked
        _become_worker(request)
        _serve_deeper(channel, random.randrange(_MOST_FRAMES))
    os._exit(0)


class _Server:
    def __init__(self) -> None:
        self._callers = [socket.socket(fileno=os.dup(0))]  # workers that have workers are added later
        self._callers[0].setblocking(True)
        self._null = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._null, 0)
        self._preloaded: Preloaded | None = None
        self._watched: dict[socket.socket, int] = {}  # each request's socket that is still open, with its worker's id
        self._running: dict[int, socket.socket] = {}  # by process id: where to send its exit status
        self._dropped: set[int] = set()  # killed, and still to be reaped
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, signal.SIGALRM])

    def run(self) -> tuple[ForkRequest, int] | None:
        """Answer requests. A fork returns its request and channel; the server returns None once nobody needs it."""
        while self._callers or self._watched or self._dropped:
            for ready in select.select([self._woken, *self._watched, *self._callers], [], [])[0]:
                if ready is self._woken:
                    self._woken.recv(4096)
                elif ready in self._watched:
                    self._drop(ready)
                elif not (descriptors := socket.recv_fds(ready, 1, 4)[1]):
                    self._callers.remove(ready)
                    ready.close()
                elif forked := self._answer(*descriptors):
                    return forked
            self._note_deaths()
        return None

    def _answer(
        self, own: int, folder: int, output: int | None = None, channel: int = -1
    ) -> tuple[ForkRequest, int] | None:
        """Answer one request, given its descriptors. A fork returns its request and channel, and the server None."""
        replies, process = socket.socket(fileno=own), STALE
        replies.setblocking(True)
        os.fchdir(folder)
        os.close(folder)
        if output is not None:
            _print_to(output)  # so what the imports say can explain a failure to start
            os.close(output)
        try:
            request: ForkRequest = wire.receive(replies)
            if self._prepare(request) and output is not None:
                process = self._fork(request.launch)
                if process == 0:
                    self._close_in_fork(replies)
                    return request, channel
        except EOFError:  # the caller no longer wants it
            pass
        except OSError as error:
            process = -(error.errno or 0)
        _reply(replies, process)
        if process > 0:
            self._watched[replies], self._running[process] = process, replies
        else:
            replies.close()
        if output is not None:
            os.close(channel)
        _print_to(self._null)
        os.chdir("/")  # so that the caller's folder can be unmounted
        return None

    def _fork(self, launch: WorkerOptions) -> int:
        if not launch.has_workers:
            return os.fork()
        ours, theirs = socket.socketpair()
        self._callers.append(ours)
        with theirs:
            process = os.fork()
            if process == 0:
                shared_servers[launch.has_frameworks] = theirs.dup()
        return process

    def _prepare(self, request: ForkRequest) -> bool:
        """Import what a request needs. Return False if this server is too old for it."""
        surroundings = request.surroundings
        if preloaded := self._preloaded:
            is_current = not request.checks_files or preloaded.is_current(surroundings.paths)
            if not (is_current and preloaded.suits(surroundings)):
                return False
        self._preloaded = preloaded or Preloaded(surroundings)
        surroundings.enter()
        signal.alarm(START_LIMIT_S)
        self._preloaded.add(request.launch.imports)
        signal.alarm(0)
        if not self._preloaded.is_forkable:
            os._exit(1)
        _flush()
        gc.freeze()  # a collection in a worker would copy each page that it walks, perhaps while it is timing
        return True

    def _note_deaths(self) -> None:
        """Send the exit status of each worker that has ended.

        A worker is reaped only after its socket has closed, so that its id is not reused while the caller may kill it.
        """
        for process in list(self._running):
            if ended := os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                status = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
                _reply(self._running.pop(process), status)
        self._dropped = {process for process in self._dropped if not os.waitpid(process, os.WNOHANG)[0]}

    def _drop(self, replies: socket.socket) -> None:
        """Kill the worker whose socket the caller has closed."""
        process = self._watched.pop(replies)
        kill(process)
        self._running.pop(process, None)
        self._dropped.add(process)
        replies.close()

    def _close_in_fork(self, replies: socket.socket) -> None:
        """Close the server's descriptors, and undo its signal handling."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in (replies, self._woken, self._wake, *self._callers, *self._watched):
            each.close()
        os.close(self._null)


def kill(process: int) -> None:
    """Kill a worker and its group. One that has just been forked has no group yet."""
    for target in (process, -process):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)


def _reply(replies: socket.socket, number: int) -> None:
    with suppress(OSError):
        replies.sendall(NUMBER.pack(number))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def _print_to(descriptor: int) -> None:
    _flush()
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _become_worker(request: ForkRequest) -> None:
    """Make a fork differ from the server, and from other forks, as a new process would."""
    os.setsid()
    os.nice(request.launch.niceness)
    variables, libc = request.launch.variables, ctypes.CDLL(None)
    users_values.update({name: os.environ.get(name) for name in variables if name != "TMPDIR"})
    os.environ.update(variables)
    tempfile.tempdir = None
    if request.journal:
        reads.start(request.journal)
    for name, option in _MALLOC_OPTIONS.items():
        if name in variables and hasattr(libc, "mallopt"):
            libc.mallopt(option, int(variables[name]))

    if numpy_random := sys.modules.get("numpy.random"):  # Python's own `random` is seeded anew by the fork
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()

    # Speed depends on addresses. Gaps of random sizes move all that the worker loads or allocates from now on.
    libc.malloc(random.randrange(_MOST_HEAP_GAP))
    with suppress(OSError):
        for most in _MOST_GAP_PAGES:
            _gaps.append(mmap.mmap(-1, random.randint(1, most) * mmap.PAGESIZE, mmap.MAP_PRIVATE, prot=0))


def _serve_deeper(channel: int, frames: int) -> None:
    """Serve from `frames` calls further down, to move the stack too. `operator.call` makes each use the C stack."""
    if frames:
        operator.call(_serve_deeper, channel, frames - 1)
    else:
        serve(channel)
