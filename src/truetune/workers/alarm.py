"""A time limit on a launch, which holds even where Python never gets control back."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_killable = False


def allow_alarms() -> None:
    """Mark this process as a worker, so that SIGALRM kills it at a limit. Its parent reports that as a timeout."""
    global _killable
    _killable = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


def is_killable() -> bool:
    """Return whether this process is a worker, and so can crash or be killed without ending the run."""
    return _killable


def reset_alarm(seconds: float) -> None:
    """Make the current `alarm` go off this many seconds from now. Any thread may call this."""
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
