"""Launches that a tuner makes to time or check its configs. They are no part of a program's work."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext


class _Thread(threading.local):
    is_in_a_trial = False


thread = _Thread()
untimed: Callable[[], AbstractContextManager[None]] = nullcontext  # set while a clock times all that the device does


@contextmanager
def trials() -> Iterator[None]:
    """Have the launches of a block neither saved, counted nor timed."""
    was_in_a_trial, thread.is_in_a_trial = thread.is_in_a_trial, True
    try:
        with nullcontext() if was_in_a_trial else untimed():
            yield
    finally:
        thread.is_in_a_trial = was_in_a_trial
