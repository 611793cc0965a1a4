"""Keeping a file that is already at a command's output out of the way of a run, and safe from it."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised

# A shell that puts the file back if it is still set aside, as after a kill. Its `read` ends once the worker and the
# program have both closed the pipe.
_RESTORER = 'read -r _; if [ -e "$0" ] || [ -L "$0" ]; then mv -f -- "$0" "$1"; fi'


class Cleared(NamedTuple):
    old: Path | None  # where the file that was there now is
    holding: list[int]  # descriptors that must stay open while the program may write


@contextmanager
def cleared(file: Path) -> Iterator[Cleared]:
    """Inside the block, there is no file at the path. Afterwards it is as before, even if this process is killed."""
    if file.exists() and not file.is_file():  # a device or a folder is never moved
        yield Cleared(None, [])
        return
    with ExitStack() as stack:
        lock = stack.enter_context(_folder_locked(file.parent))
        _recover(file)
        target, old, holding = Path(os.path.realpath(file)), None, [*lock]
        _recover(target)
        if target.is_file():
            holding.append(stack.enter_context(_set_aside(target, lock)))
            old = _hidden(target)
        elif not os.path.lexists(target):
            stack.callback(_remove, target)
        if file.is_symlink():  # the program may write through it, or replace it
            holding.append(stack.enter_context(_set_aside(file, lock)))
            file.symlink_to(os.readlink(_hidden(file)))
        yield Cleared(old, holding)


def _hidden(file: Path) -> Path:
    return file.with_name(f".{file.name}.truetune-kept")


@contextmanager
def _folder_locked(folder: Path) -> Iterator[list[int]]:
    """Wait for any other tuner whose output is in this folder. Gives the lock's descriptor, if there can be one."""
    descriptors = []
    with suppress(OSError):  # the program may make the folder, and not every file system has locks
        descriptors.append(os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptors[0], fcntl.LOCK_EX)
    try:
        yield descriptors
    finally:
        for each in descriptors:
            os.close(each)


def _recover(file: Path) -> None:
    """Put back a file that was still set aside when the machine went down."""
    if not os.path.lexists(hidden := _hidden(file)):
        return
    if os.path.lexists(file):
        raise InputError(
            f"a run was cut off while {file} was set aside as {hidden.name}. "
            "Move that back, or remove it if you want to keep the present file."
        )
    hidden.rename(file)


@contextmanager
def _set_aside(file: Path, lock: list[int]) -> Iterator[int]:
    """Hide a file during the block. Gives a descriptor: after a kill, the file is put back once no process holds it."""
    hidden, quiet = _hidden(file), subprocess.DEVNULL
    command = ["/bin/sh", "-c", _RESTORER, str(hidden), str(file)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, pass_fds=lock, start_new_session=True
    ) as restorer:
        assert restorer.stdin
        try:
            file.rename(hidden)
        except OSError as error:
            stop_if_raised(error)
            raise InputError(
                f"{file} is there before the command runs, and cannot be moved out of its way: {error.strerror}. "
                "Have the command write into {scratch}."
            ) from None
        try:
            yield restorer.stdin.fileno()
        finally:
            if file.is_dir() and not file.is_symlink():  # the program made it
                shutil.rmtree(file)
            hidden.replace(file)
            restorer.stdin.write(b"\n")


def _remove(file: Path) -> None:
    with suppress(OSError):  # it was not written
        file.unlink()
