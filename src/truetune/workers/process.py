"""Requests run in processes that can be killed."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain
from typing import Any, TypeVar

from truetune.core.errors import MachineError
from truetune.core.trial import CandidateError
from truetune.core.worker import Retired
from truetune.workers import reserve
from truetune.workers.child import Child
from truetune.workers.pickling import pack
from truetune.workers.server import WorkerOptions
from truetune.workers.wire import Message

T = TypeVar("T")
_Request = tuple[Future[Any], Message, float | None]

# A job that retires a second process may have many picks to check. With a framework, each process may import for
# seconds, so several start at once. Without one, that only delays the next, since they open the GPU in turn.
_MOST_SPARES = 4


class ProcessWorker:
    """Up to `size` processes, started as requests need them and replaced as they die.

    Each process has a thread that sends it requests. With `spare`, that thread keeps a second process ready, which has
    already opened the device, so that a death costs little time.
    """

    def __init__(self, state: Any, size: int = 1, spare: bool = False, launch: WorkerOptions | None = None) -> None:
        self.size = size
        self._state, self._spare, self._launch = pack(state), spare, launch or WorkerOptions()
        self._started = 0  # processes
        self._has_retired = False  # whether a process has ended itself with `Retired`
        self._spares = int(spare)  # how many to keep ready now
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._enders: list[threading.Thread] = []  # each waits for a process that was killed
        self._children: set[Child] = set()
        self._taken_over: Child | None = None  # from another worker, and not yet used
        self._pending = 0  # requests that have no answer yet
        self._serving = 0  # threads that have not been told to end
        self._closed = False
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        future: Future[T] = Future()
        arrays: list[memoryview] = []
        call = pack((function, arguments), lambda array: arrays.append(array.raw()))
        self._requests.put((future, [call, *arrays], limit_s))
        with self._lock:
            self._pending += 1
            if self._serving < min(self._pending, self.size):
                thread = threading.Thread(target=self._serve_requests, name="truetune", daemon=True)
                thread.start()
                self._threads.append(thread)
                self._serving += 1
        return future

    def take_over(self, other: "ProcessWorker") -> bool:
        """Before any request, take the process and state of an idle worker of size 1. Return whether it had one."""
        with other._lock:
            self._children, other._children = other._children, set()
        self._taken_over = next(iter(self._children), None)
        return self._taken_over is not None

    def shrink(self) -> None:
        """End all processes but one. Later requests start others again."""
        with self._lock:
            while self._serving > 1:
                self._serving -= 1
                self._requests.put(None)

    def _serve_requests(self) -> None:
        mine: list[Child] = []  # this thread's process, and then its spares
        try:
            while (request := self._requests.get()) and not self._closed:
                self._answer(mine, *request)
        finally:
            for child in mine:
                self._retire(child)

    def _answer(self, mine: list[Child], future: Future[Any], payload: Message, limit_s: float | None) -> None:
        value, failure = None, None
        try:
            while len(mine) <= self._spares:
                mine.append(self._start())
            value = mine[0].ask(payload, limit_s)
        except Exception as error:
            failure = error
            if mine and (isinstance(error, MachineError) or (isinstance(error, CandidateError) and error.fatal)):
                self._replace(mine, error)
        with self._lock:
            self._pending -= 1
        if failure:
            future.set_exception(failure)
        else:
            future.set_result(value)

    def _replace(self, mine: list[Child], error: Exception) -> None:
        """End the first of a thread's processes, and choose how many spares to keep from now on."""
        is_retired, leaves_room = isinstance(error, Retired), isinstance(error, Retired) and error.leaves_room
        if is_retired and not self._has_retired:
            # Most jobs retire one process, to make their last check in a fresh one. A new spare would delay that.
            self._spares, self._has_retired = 0, True
        elif self._spare:
            self._spares = _MOST_SPARES if leaves_room and self._launch.has_frameworks else 1
        if leaves_room and mine[1:]:
            self._retire_meanwhile(mine.pop(0))
        else:
            self._retire(mine.pop(0))

    def _start(self) -> Child:
        child = self._taken_over or reserve.take(self._state, self._launch)
        self._taken_over = None
        child = child or Child(self._state, self._launch, checks_files=not self._started)
        with self._lock:
            self._started += 1
            self._children.add(child)
            if self._closed:
                child.kill()
        return child

    def _retire(self, child: Child) -> None:
        """End a process, unless another worker has taken it over."""
        with self._lock:
            is_ours = child in self._children
            self._children.discard(child)
        if is_ours:
            child.close()

    def _retire_meanwhile(self, child: Child) -> None:
        """Kill a process, but let its spare go on while the GPU's driver takes a tenth of a second to release it."""
        child.kill()
        thread = threading.Thread(target=self._retire, args=(child,), name="truetune", daemon=True)
        thread.start()
        self._enders.append(thread)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for child in self._children:
                child.kill()
        for _ in self._threads:
            self._requests.put(None)
        for thread in chain(self._threads, self._enders):
            thread.join()
        if self._taken_over:
            self._retire(self._taken_over)
