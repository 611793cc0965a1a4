"""Whether a failure that a worker saw is the config's own, or the machine's."""

import errno
import signal

from truetune.core.faults import fault, require_room, stop_if_printed
from truetune.core.trial import Failure, Status
from truetune.workers.alarm import is_killable

_too_large: list[int] = []  # an entry for each write that went past `ulimit -f` during the current request


def watch_file_size() -> None:
    """Note from now on whether a file reaches the size limit, since a library need not say why a write failed."""
    _too_large.clear()
    signal.signal(signal.SIGXFSZ, lambda number, _: _too_large.append(number))


def stop_if_machines_fault(failure: Failure) -> None:
    """Raise `MachineError` if the failure's text names a fault of the machine, or if the machine has one now."""
    if failure.status is Status.SCREENED:
        return
    stop_if_printed(failure.detail)
    if _too_large:
        raise fault(errno.EFBIG, f"a write in a worker was refused, and then {failure.detail}")
    if is_killable():  # in the caller's own process, nothing goes through the temporary folder
        require_room()
