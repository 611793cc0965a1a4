"""Copies of this process that fill Triton's cache.

A fifth of a Triton compile holds the interpreter's lock, so threads cannot fill many cores, and a fresh process takes
seconds to import torch. A fork never uses the device. Whatever goes wrong in it, the caller compiles by itself.
"""

import gc
import os
import queue
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

_MOST_RESIDENT_BYTES = 16 << 30  # a larger process takes too long to fork
_PATIENCE_S = 120  # a fork may have inherited a lock that another thread held


def may_fork() -> bool:
    if sys.platform != "linux" or os.environ.get("TRUETUNE_FORK") == "0":
        return False
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") < _MOST_RESIDENT_BYTES
    return False


class Forks:
    """`count` processes that each call `work` on what they are sent. This process forks only once."""

    def __init__(self, work: Callable[[Any], object], count: int) -> None:
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._channels, theirs = zip(*(Pipe() for _ in range(count)), strict=True)
        for channel in self._channels:
            self._idle.put(channel)
        try:
            _flush()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*fork\(\)")
                first = os.fork()
            if not first:
                _live(work, list(theirs))
        finally:
            for channel in theirs:
                channel.close()
        with suppress(OSError):
            os.setpgid(first, first)
        self._group, self._reaper = first, threading.Thread(target=_reap, args=([first],), name="truetune", daemon=True)
        self._reaper.start()

    def run(self, item: Any) -> None:
        """Return once a fork has worked on the item, or has failed to."""
        channel = self._idle.get()
        try:
            channel.send(item)
            if not channel.poll(_PATIENCE_S):
                raise TimeoutError
            channel.recv()
        except (OSError, EOFError):
            channel.close()
        finally:
            self._idle.put(channel)

    def close(self, at_once: bool = False) -> None:
        """Let the forks end, without waiting for them. `at_once`, they do not finish their work."""
        if at_once and self._reaper.is_alive():
            with suppress(OSError):
                os.killpg(self._group, signal.SIGKILL)
            return
        for channel in self._channels:
            with suppress(OSError):
                channel.send(None)
                channel.close()


def _live(work: Callable[[Any], object], channels: list[Connection]) -> NoReturn:
    children: list[int] = []
    try:
        os.setpgid(0, 0)
        gc.disable()  # it would free the caller's tensors, and copy every page that it walks
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        while half := len(channels) // 2:
            child = os.fork()
            channels, children = (channels[:half], [*children, child]) if child else (channels[half:], [])
        _let_go_of_files(but=channels[0].fileno())
        while (item := channels[0].recv()) is not None:
            signal.alarm(_PATIENCE_S)
            with suppress(Exception):
                work(item)
            signal.alarm(0)
            _flush()
            channels[0].send(None)
    finally:
        with suppress(OSError):
            _let_go_of_files(but=1)  # whoever waits for an answer must not wait for our children too
        _reap(children)
        os._exit(0)


def _let_go_of_files(but: int) -> None:
    """Point the caller's descriptors at nothing. Closed, their numbers would be given out again."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, but, nothing}:
        os.dup2(nothing, descriptor)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _reap(children: list[int]) -> None:
    for child in children:
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
