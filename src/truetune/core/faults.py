"""Recognising a fault of the machine, such as a full disk. It stops the run, so that no config is blamed for it.

There are three kinds of evidence: an exception, a system error message in a program's output, and a trial write.
"""

import errno
import os
import re
import resource
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from truetune.core.errors import MachineError

_FAULTS = {  # each with its cause and the way out
    errno.ENOSPC: ("a disk is full", "Free some space"),
    errno.EDQUOT: ("a disk quota is used up", "Free some space"),
    errno.EROFS: ("a folder is read-only", "Choose one that can be written"),
    errno.EFBIG: ("a file reached the size limit", "Raise `ulimit -f`"),
    errno.EMFILE: ("too many files are open", "Raise `ulimit -n`"),
    errno.ENFILE: ("too many files are open on the machine", "Close other programs"),
    errno.ENOMEM: ("the machine is out of memory", "Free some"),
    errno.EAGAIN: ("no further process or thread can start", "Raise `ulimit -u` or lower --jobs"),
}
_OF_DISKS = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG
_STARTING = r"(fork|spawn|exec\w*)\b.*"  # starting a process; any other lack of memory may be the config's own fault
_WORDS = {
    errno.ENOSPC: r"No space left on device|\d+ requested and \d+ written",  # the second is NumPy's
    errno.EDQUOT: r"Dis[ck] quota exceeded|Quota exceeded$",
    errno.EROFS: r"Read-only file system|Permission denied: '[^']*(cache|\.triton)",
    errno.EFBIG: r"File too large|File size limit exceeded|SIGXFSZ",
    errno.ENFILE: r"Too many open files in system",
    errno.EMFILE: r"Too many open files|shared object file: Error 24\b",
    errno.ENOMEM: rf"({_STARTING}|\[Errno \d+\] )Cannot allocate memory",
    errno.EAGAIN: rf"({_STARTING}|\[Errno \d+\] )Resource temporarily unavailable|Cannot fork",
}
_QUOTED_SOURCE = re.compile(r"^\s*\d* \| |#\s*(error|warning)|static.assert")
_LAST_LINES = 200  # of a log; a program that meets such a fault soon ends
_LEAST_ROOM = 2**20  # bytes


def fault(number: int, evidence: str) -> MachineError:
    """Return the error for an `errno`. The evidence names the place, where that is known."""
    cause, advice = _FAULTS[number]
    said = f"{cause} ({' '.join(evidence.split())[-400:].rstrip('.')}). {advice}, and run again."
    if number in _OF_DISKS:
        said += f" Temporary files go to {_users_temporary_folder()}, which TMPDIR chooses."
    return MachineError(said)


def _users_temporary_folder() -> str:
    return re.sub(r"(/truetune-[\w-]{12})+$", "", _temporary_folder())  # without the folder that a worker has in it


def _temporary_folder() -> str:
    return tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"  # `gettempdir` would pass over one that is full


def stop_if_printed(log: str, place: object = "") -> None:
    """Raise `MachineError` if the end of a failed program's output shows a fault of the machine.

    >>> stop_if_printed("k.c:1:2: error: #error No space left on device")
    >>> stop_if_printed("open: Too many open files", "./bench")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    truetune.core.errors.MachineError: too many files are open (./bench: open: Too many open files). Raise ...
    """
    for line in log.splitlines()[-_LAST_LINES:]:
        for number, words in _WORDS.items():
            if re.search(words, line[-1000:]) and not _QUOTED_SOURCE.search(line):
                raise fault(number, f"{place}: {line[-300:]}" if place else line)


def stop_if_raised(error: BaseException, place: object = "") -> None:
    """Raise `MachineError` if an exception, or one that led to it, is a fault of the machine."""
    link: BaseException | None = error
    seen = set()
    while link and id(link) not in seen:
        seen.add(id(link))
        evidence = f"{place}: {link}" if place else str(link)
        if isinstance(link, MachineError):
            raise link
        if isinstance(link, OSError) and link.errno in _FAULTS:
            raise fault(link.errno, evidence) from None
        if isinstance(link, RuntimeError) and link.args == ("can't start new thread",):
            raise fault(errno.EAGAIN, evidence) from None
        link = link.__cause__ or link.__context__


def lacks_memory(error: BaseException) -> bool:
    """Return whether an exception, or its cause, is any library's way of saying that an allocation failed."""
    links = [each for each in (error, error.__cause__) if each]
    return any("MemoryError" in type(each).__name__ or "RESOURCE_EXHAUSTED" in str(each) for each in links)


@contextmanager
def faults_explained(place: object = "") -> Iterator[None]:
    """Turn an exception that is a fault of the machine into `MachineError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        stop_if_raised(error, place)
        raise


def require_executable(folder: str | os.PathLike[str]) -> None:
    """Raise `MachineError` if no code may run from a folder."""
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise MachineError(f"{folder} is on a disk that is mounted noexec. For built code, set TMPDIR to another.")


def require_whole(file: Path) -> None:
    """Raise `MachineError` if a program's file may have been cut short, which the program need not notice."""
    require_room(file.parent, 1)
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if file.is_file() and file.stat().st_size == limit:
        raise fault(errno.EFBIG, f"{file} has {limit:,} bytes")


def require_room(folder: str | os.PathLike[str] | None = None, size: int = _LEAST_ROOM) -> None:
    """Raise `MachineError` if a folder, by default the temporary one, has no room. Many programs fail silently then.

    A limit on the size of files does not count, since the system sends a signal to whoever reaches it.
    """
    folder = folder or _temporary_folder()
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(size if limit == resource.RLIM_INFINITY else min(size, limit)))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise fault(error.errno, f"{os.fspath(folder)}: {error.strerror}") from None
