"""Starting the tests' workers as forks of one process, since their imports would take a third of the suite's time.

A fork runs the same program, with the same arguments, descriptors, folder and environment, in its own session.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from importlib import import_module

_PRELOADED = "workers.serve", "engine.remote", "backends.c.launcher", "backends.c.backend", "backends.function.runner"
_READ_AT_START = "LD_", "PYTHON", "LC_", "LANG", "GLIBC_"  # a fork cannot follow a change to these variables


def _fixed_part(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class Forker:
    """Stands in for the module `subprocess` where workers are started. Any other program starts as usual."""

    def __init__(self, *frameworks):
        self._environment = _fixed_part(os.environ)
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = subprocess.Popen([sys.executable, "-P", __file__, *frameworks], stdin=theirs)

    def __getattr__(self, name):
        return getattr(subprocess, name)

    def Popen(self, command, **options):
        if command[:3] != [sys.executable, "-P", "-c"] or _fixed_part(options["env"]) != self._environment:
            return subprocess.Popen(command, **options)
        (news, theirs), (channel,) = os.pipe(), options["pass_fds"]
        request = json.dumps([command[3:], options["env"], os.getcwd(), channel]).encode()
        socket.send_fds(self._channel, [request], [theirs, options["stdout"].fileno(), channel])
        os.close(theirs)
        return _Fork(news)

    def close(self):
        self._channel.close()
        self._server.wait()


class _Fork:
    """Its pipe brings the process's number, and later its exit status."""

    def __init__(self, news):
        self._news, self._status = open(news, "rb", buffering=0), None  # noqa: SIM115
        self.pid = int(self._news.readline())

    def wait(self, timeout=None):
        if self._status is None:
            if not select.select([self._news], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("a worker", timeout)
            with self._news:
                self._status = int(self._news.readline())
        return self._status


def _work(request, news, output, channel):
    (program, *arguments), environment, folder, number = json.loads(request)
    os.setsid()
    os.write(news, b"%d\n" % os.getpid())
    os.close(news)
    for source, target in (os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2), (channel, number):
        os.dup2(source, target)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["-c", *arguments]
    exec(program, {})


def _serve():
    for name in (*(f"truetune.{each}" for each in _PRELOADED), *sys.argv[1:]):
        import_module(name)
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(requests, 2**18, 3))[0]:
        request, descriptors, *_ = received
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (worker := os.fork()):
                try:
                    _work(request, *descriptors)
                except SystemExit as exit:
                    os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))
                except BaseException:
                    traceback.print_exc()
                os._exit(1)
            news, *others = descriptors
            for each in others:
                os.close(each)
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
            os._exit(0)
        for each in descriptors:
            os.close(each)


if __name__ == "__main__":
    _serve()
