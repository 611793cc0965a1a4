"""Workers inside the caller's process. They cannot be killed, so they ignore limits."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class InlineWorker:
    """Runs each request at once, in the caller's thread."""

    def __init__(self, state: Any, size: int = 1) -> None:
        self._state, self.size = state, size

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(function(self._state, *arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        if hasattr(self._state, "close"):
            self._state.close()


class ThreadWorker:
    """Runs requests on threads that share one state.

    `waiting` adds threads for requests that are blocked. The state itself must then let only `size` work at a time.
    """

    def __init__(self, state: Any, size: int, waiting: int = 0) -> None:
        self._state, self.size = state, size
        self._threads = ThreadPoolExecutor(size + waiting, thread_name_prefix="truetune")

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        return self._threads.submit(function, self._state, *arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
