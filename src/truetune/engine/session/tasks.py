"""Coroutines that wait on futures, all in the caller's thread.

asyncio will not do: a notebook already runs its loop in this thread, and in-process launches must stay in it.
"""

import queue
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from types import coroutine
from typing import Any, TypeVar

T = TypeVar("T")
_Task = tuple[Coroutine[Any, Any, Any], Future[Any]]
_IDLE_S = 0.05


@coroutine
def _suspend(until: Future[Any] | Callable[[], object]) -> Generator[Any, None, None]:
    yield until


async def wait(future: Future[T]) -> T:
    if not future.done():
        await _suspend(future)
    return future.result()


async def until(condition: Callable[[], object]) -> None:
    """Wait until a condition holds. It is tested only when no other task can go on."""
    await _suspend(condition)


class Scheduler:
    def __init__(self) -> None:
        self._ready: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._watching: list[tuple[Callable[[], object], _Task]] = []
        self._live: set[Coroutine[Any, Any, Any]] = set()
        self.is_running = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a task. If it raises, so does `run`."""
        future: Future[T] = Future()
        self._live.add(work)
        self._ready.put((work, future))
        return future

    def run(self, main: Coroutine[Any, Any, T], idle: Callable[[], None] = lambda: None) -> T:
        """Run tasks until `main` returns, then drop the rest."""
        outcome, self.is_running = self.spawn(main), True
        try:
            while not outcome.done():
                if self._ready.empty() and not self._wake():
                    idle()
                try:
                    task = self._ready.get(timeout=_IDLE_S)
                except queue.Empty:
                    continue
                self._step(task)
        finally:
            self.is_running = False
            while self._live:
                self._live.pop().close()
        return outcome.result()

    def _wake(self) -> bool:
        for index, (condition, task) in enumerate(self._watching):
            if condition():
                del self._watching[index]
                self._ready.put(task)
                return True
        return False

    def _step(self, task: _Task) -> None:
        work, future = task
        try:
            awaited = work.send(None)
        except StopIteration as stop:
            self._live.discard(work)
            future.set_result(stop.value)
            return
        if isinstance(awaited, Future):
            awaited.add_done_callback(lambda _: self._ready.put(task))
        else:
            self._watching.append((awaited, task))
