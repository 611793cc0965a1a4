"""Finding work that a timed function has left to other threads, and that the clock would otherwise miss."""

import sys
import threading
import time
from contextlib import suppress
from traceback import walk_stack
from types import FrameType

from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.users_code import is_users

_PAUSE_S = 0.001
_WAITING = "threading.py", "queue.py", "selectors.py", "thread.py"  # a thread whose top frame is in one is idle


def finish_threads() -> float:
    """Pause briefly, and return the CPU time that other threads used meanwhile.

    Raises:
        CandidateError: a thread is still running the user's code.
    """
    if threading.active_count() == 1 == len(sys._current_frames()):
        return 0.0
    before = _processor_times()
    time.sleep(_PAUSE_S)
    for thread, top in sys._current_frames().items():
        if thread != threading.get_ident() and _is_busy(top):
            detail = "it returns while a thread that it started is still at work."
            raise CandidateError(Failure(Status.WRONG, detail), fatal=True)
    after = _processor_times()
    ended = before.keys() - after.keys()  # their time can no longer be read
    return sum(seconds - before.get(thread, 0.0) for thread, seconds in after.items()) + (_PAUSE_S if ended else 0.0)


def _is_busy(top: FrameType) -> bool:
    """Return whether a thread with this top frame is running the user's code."""
    if top.f_code.co_filename.endswith(_WAITING):
        return top.f_code.co_name == "run"  # its target is compiled code, which has no frame
    return any(is_users(frame.f_code.co_filename) for frame, _ in walk_stack(top))


def _processor_times() -> dict[int, float]:
    times = {}
    for thread in threading.enumerate():
        if thread.native_id and thread is not threading.current_thread():
            with suppress(OSError):
                times[thread.native_id] = time.clock_gettime(~thread.native_id << 3 | 6)  # Linux's clock of a thread
    return times
