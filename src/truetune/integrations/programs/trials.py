"""Launches that a tuner makes to time or check its configs. They are no part of a program's work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext


class _Thread(threading.local):
    is_in_a_trial = False


thread = _Thread()
untimed: Callable[[], AbstractContextManager[None]] = nullcontext  # the `ignoring` of this process's clock, if any


@contextmanager
def trials() -> Iterator[None]:
    """Keep the launches that this thread makes inside the block from being saved, counted or timed."""
    was_in_a_trial, thread.is_in_a_trial = thread.is_in_a_trial, True
    try:
        with nullcontext() if was_in_a_trial else untimed():
            yield
    finally:
        thread.is_in_a_trial = was_in_a_trial
