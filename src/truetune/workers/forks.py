"""Copies of this process that fill Triton's cache.

A fifth of a Triton compile holds the interpreter's lock, so threads cannot keep many cores busy, and a fresh process
takes seconds to import torch. A fork never uses the device. If anything goes wrong in a fork, the cache stays unfilled,
and the caller compiles the kernel itself.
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
_ITEM_LIMIT_S = 120  # a fork may hang on a lock that another thread held at the time of the fork


def may_fork() -> bool:
    if sys.platform != "linux" or os.environ.get("TRUETUNE_FORK") == "0":
        return False
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") < _MOST_RESIDENT_BYTES
    return False


class Forks:
    """`count` processes that each call `work` on the items that they are sent.

    Forking a large process is slow, so the caller forks only once, and that fork makes the others.
    """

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
                _run_forks(work, list(theirs))
        finally:
            for channel in theirs:
                channel.close()
        with suppress(OSError):
            os.setpgid(first, first)
        self._group = first
        self._reaper = threading.Thread(target=_reap, args=([first],), name="truetune", daemon=True)
        self._reaper.start()

    def run(self, item: Any) -> None:
        """Return once a fork has worked on the item, or has failed to."""
        channel = self._idle.get()
        try:
            channel.send(item)
            if not channel.poll(_ITEM_LIMIT_S):
                raise TimeoutError
            channel.recv()
        except (OSError, EOFError):
            channel.close()
        finally:
            self._idle.put(channel)

    def close(self, at_once: bool = False) -> None:
        """Tell the forks to end after their current items, or kill them `at_once`. This does not wait for them."""
        if at_once and self._reaper.is_alive():
            with suppress(OSError):
                os.killpg(self._group, signal.SIGKILL)
            return
        for channel in self._channels:
            with suppress(OSError):
                channel.send(None)
                channel.close()


def _run_forks(work: Callable[[Any], object], channels: list[Connection]) -> NoReturn:
    """In the first fork, fork again until each process has one channel, and then serve that channel."""
    children: list[int] = []
    try:
        os.setpgid(0, 0)
        gc.disable()  # it would free the caller's tensors, and copy every page that it walks
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        while len(channels) > 1:
            half = len(channels) // 2
            if child := os.fork():
                channels = channels[:half]
                children.append(child)
            else:
                channels, children = channels[half:], []
        _release_descriptors(but=channels[0].fileno())
        while (item := channels[0].recv()) is not None:
            signal.alarm(_ITEM_LIMIT_S)
            with suppress(Exception):
                work(item)
            signal.alarm(0)
            _flush()
            channels[0].send(None)
    finally:
        with suppress(OSError):
            _release_descriptors(but=1)  # closes the channel, so the caller need not wait for our children too
        _reap(children)
        os._exit(0)


def _release_descriptors(but: int) -> None:
    """Point the inherited descriptors at /dev/null. If they were closed, new files would get their numbers."""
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
