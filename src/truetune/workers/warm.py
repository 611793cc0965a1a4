"""This process's servers, which fork its workers. One starts when it is first needed, and outlives the job.

Jobs that use a framework have their own server, since torch brings an OpenMP library that would change a C kernel.
"""

import atexit
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

from truetune.workers import reads, wire
from truetune.workers.server import NUMBER, STALE, START_LIMIT_S, ForkRequest, WorkerOptions, kill, shared_servers
from truetune.workers.surroundings import Surroundings

_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from truetune.workers.server import main; main()"


class _ServerHandle:
    """Starts a server, and holds the socket to it. If it does not `preload`, each worker makes its own imports."""

    def __init__(self, surroundings: Surroundings, output: int, preloads: bool) -> None:
        self.preloads, self.has_forked = preloads, False
        self.requests, theirs = socket.socketpair()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, json.dumps(surroundings.paths)],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=surroundings.variables,
                start_new_session=True,
            )
        except BaseException:
            self.requests.close()
            raise
        finally:
            theirs.close()


class _SharedServerHandle(_ServerHandle):
    """The server that forked this process. It has no `process` here, since whoever started it also ends it."""

    def __init__(self, requests: socket.socket) -> None:
        self.preloads, self.has_forked, self.requests = True, True, requests


_lock = threading.Lock()
_current: dict[bool, _ServerHandle] = {}  # by whether it is for frameworks
_started: list[_ServerHandle] = []  # one that was replaced lives until its last worker is closed


class Fork:
    """A worker's process. It gets the surroundings and the working folder of the thread that made this object."""

    def __init__(self, launch: WorkerOptions, checks_files: bool) -> None:
        with _lock:
            self._request = ForkRequest(launch, Surroundings.current(), checks_files, reads.journal)
        self._folder = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        self._replies: socket.socket | None = None
        self._is_killed = False
        self._status: int | None = None
        self.pid: int | None = None

    def start(self, output: int, channel: int) -> None:
        """Wait until it has been forked. If it is killed first, or if no server can run, `pid` stays None."""
        refused, preloads = None, True
        while not self._is_killed:
            server = self.send([output, channel], refused, preloads)
            answer = None if self._is_killed else self._receive(START_LIMIT_S)
            if answer and answer < 0:
                raise OSError(-answer, os.strerror(-answer))
            if answer:
                self.pid, server.has_forked = answer, True
                if self._is_killed:
                    kill(answer)
                return
            refused = server
            # A server that ends before its first fork cannot fork after one of its imports, so the next makes none.
            preloads = answer == STALE or server.has_forked
            if not (preloads or server.preloads or self._is_killed):  # even that did not help: no server can run
                server.process.kill()
                self._status = server.process.wait()
                return

    def send(
        self, descriptors: Sequence[int], refused: _ServerHandle | None = None, preloads: bool = True
    ) -> _ServerHandle:
        """Send the request to the current server, and return it. Start one if there is none, or it has `refused`."""
        request = self._request
        kind = request.launch.has_frameworks
        if self._replies:
            self._replies.close()
        self._replies, theirs = socket.socketpair()
        with theirs, _lock:
            if kind in shared_servers:
                _current[kind] = _SharedServerHandle(shared_servers.pop(kind))
            server = _current.get(kind)
            if server is None or server is refused:
                if server:
                    _current.pop(kind).requests.close()
                output = descriptors[0] if descriptors else subprocess.DEVNULL
                server = _ServerHandle(request.surroundings, output, preloads)
                _current[kind] = server
                _started[:] = [*(each for each in _started if each.process.poll() is None), server]
            with suppress(ConnectionError):  # it has died, and so gives no answer
                socket.send_fds(server.requests, [b"."], [theirs.fileno(), self._folder, *descriptors])
        if not server.preloads:
            request = request._replace(launch=replace(request.launch, imports=()))
        with suppress(ConnectionError):
            wire.send(self._replies, [pickle.dumps(request)])
        return server

    def _receive(self, limit_s: float | None) -> int | None:
        assert self._replies
        with suppress(OSError):
            self._replies.settimeout(limit_s)
            if data := self._replies.recv(NUMBER.size):
                return int(NUMBER.unpack(data)[0])
        return None

    def wait(self, limit_s: float) -> int:
        """Return its exit status, having killed it if it has not ended in time. A signal's is negative."""
        if self._status is None and self.pid:
            self._status = self._receive(limit_s)
            self.kill()
            if self._status is None:
                self._status = self._receive(None)
        return -signal.SIGKILL if self._status is None else self._status  # None if its server has died

    def kill(self) -> None:
        """End the process and all that it started, or stop waiting for it to start. Safe from any thread."""
        self._is_killed = True
        if self.pid:
            kill(self.pid)
        elif self._replies:
            with suppress(OSError):
                self._replies.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.pid = None  # from now on, the id may be given to another process
        self.kill()
        if self._replies:
            self._replies.close()
        os.close(self._folder)


def start_server(imports: Sequence[str]) -> None:
    """Have a server import these modules while the caller goes on."""
    with suppress(OSError), closing(Fork(WorkerOptions(imports), checks_files=True)) as fork:  # workers report errors
        fork.send([])


@atexit.register
def stop_servers() -> None:
    """End the servers at once, even in the middle of an import. Later workers get new ones."""
    with _lock:
        for server in _started:
            server.process.kill()
            server.process.wait()
        _forget_servers()


def _forget_servers() -> None:
    for server in (*_started, *_current.values()):
        server.requests.close()
    for server in _started:
        server.process.poll()  # in a fork of the caller, this finds that it is no child to wait for
    _started.clear()
    _current.clear()


def _after_fork() -> None:
    """A fork of the caller gets servers of its own, and must not keep the caller's alive."""
    global _lock
    _lock = threading.Lock()
    _forget_servers()


os.register_at_fork(after_in_child=_after_fork)
