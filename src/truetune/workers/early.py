"""Worker processes that import a framework while the caller does the same."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from truetune.workers.child import Child

_waiting: list[Child] = []
_lock = threading.Lock()


@contextmanager
def started_early(imports: Sequence[str], settings: Iterable[tuple[Mapping[str, str], int]]) -> Iterator[None]:
    """Start a process for each environment and niceness. Workers that start inside the block take them over."""
    try:
        with suppress(OSError, RuntimeError):  # a worker that is really needed reports it
            for environment, niceness in settings:
                _waiting.append(Child(environment, niceness, imports))
        yield
    finally:
        with _lock:
            while _waiting:
                _waiting.pop().close()


def claim(environment: Mapping[str, str], niceness: int) -> Child | None:
    with _lock:
        found = next((each for each in _waiting if each.settings == (environment, niceness)), None)
        if found:
            _waiting.remove(found)
        return found
