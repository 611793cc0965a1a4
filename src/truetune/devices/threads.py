"""Work that a function leaves to a thread would escape the clock."""

import sys
import threading
import time
from contextlib import suppress
from traceback import walk_stack

from truetune.core.trial import CandidateError, Failure, Status
from truetune.core.users_code import is_users

_TURN_S = 0.001
_WAITING = "threading.py", "queue.py", "selectors.py", "thread.py"  # a thread that stands in one of these is idle


def finish_threads() -> float:
    """Give the other threads a turn, and return the processor time that they take. Refuses any that is still busy."""
    if threading.active_count() == 1 == len(sys._current_frames()):
        return 0.0
    before = _processor_times()
    time.sleep(_TURN_S)
    for thread, top in sys._current_frames().items():
        if thread != threading.get_ident():
            waits = top.f_code.co_filename.endswith(_WAITING)
            in_c = waits and top.f_code.co_name == "run"  # its target is no Python function
            if in_c or (not waits and any(is_users(each.f_code.co_filename) for each, _ in walk_stack(top))):
                detail = "it returns while a thread that it started is still at work."
                raise CandidateError(Failure(Status.WRONG, detail), fatal=True)
    after = _processor_times()
    ended = before.keys() - after.keys()  # their time can no longer be read
    return sum(seconds - before.get(thread, 0.0) for thread, seconds in after.items()) + (_TURN_S if ended else 0.0)


def _processor_times() -> dict[int, float]:
    times = {}
    for thread in threading.enumerate():
        if thread.native_id and thread is not threading.current_thread():
            with suppress(OSError):
                times[thread.native_id] = time.clock_gettime(~thread.native_id << 3 | 6)  # Linux's clock of a thread
    return times
