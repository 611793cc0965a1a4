"""Runs one program, and leaves none of its descendants alive.

This file is a script: `python -I -S supervisor.py DESCRIPTOR LIMIT LC_CTYPE PROGRAM ARGUMENT...`. It answers on the
socket DESCRIPTOR. If that socket closes, the process that started it has died, and it ends the program. It starts for
every run, so it imports little.
"""

import ctypes
import os
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36


def supervise(owner: int, limit_s: float, command: list[str]) -> str:
    """Return `exit CODE SECONDS`, `timeout`, or `error ERRNO` if the program could not be started."""
    if sys.platform == "linux":  # orphans then become our children, even those that left the session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    start = time.perf_counter()
    try:
        # A group of its own lets one signal end it all. Some Pythons, such as conda-forge's, cannot give it a session.
        program = os.posix_spawnp(
            command[0], command, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ]
        )
    except OSError as error:
        return f"error {error.errno}"
    try:
        while select.select([owner, woken], [], [], max(0.0, start + limit_s - time.perf_counter()))[0] == [woken]:
            seconds = time.perf_counter() - start
            os.read(woken, 4096)
            ended, status = os.waitpid(program, os.WNOHANG)
            if ended:
                return f"exit {os.waitstatus_to_exitcode(status)} {seconds!r}"
        return "timeout"
    finally:
        _kill_all(program)


def _kill_all(program: int) -> None:
    """Kill the program's group. Its orphans then become our children, so kill those too, until none is left."""
    doomed = [-program]
    while True:
        for target in doomed:
            try:
                os.kill(target, signal.SIGKILL)
            except OSError:
                continue
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.002)
        doomed = _children()


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):  # it has just ended
            continue
    return found


if __name__ == "__main__":
    descriptor = os.dup(int(sys.argv[1]))  # the copy is not inherited, and its number is low enough for `select`
    os.close(int(sys.argv[1]))
    os.environ["LC_CTYPE"] = sys.argv[3]  # in the C locale, Python has set this variable for itself
    if not sys.argv[3]:
        del os.environ["LC_CTYPE"]
    os.write(descriptor, supervise(descriptor, float(sys.argv[2]), sys.argv[4:]).encode())
    os._exit(0)
