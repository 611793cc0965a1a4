"""A time limit on a launch, which holds even where Python never gets control back."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_killable = False


def allow_alarms() -> None:
    """Declare this process a worker, which may die at a limit. Its parent reads that death as a timeout."""
    global _killable
    _killable = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


def is_killable() -> bool:
    return _killable


def reset_alarm(seconds: float) -> None:
    """Move the end of the `alarm` in force. Any thread may."""
    if _killable:
        signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), 1e8))


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """End the worker if the block takes longer. Outside a worker, do nothing."""
    reset_alarm(seconds)
    try:
        yield
    finally:
        if _killable:
            signal.setitimer(signal.ITIMER_REAL, 0)
